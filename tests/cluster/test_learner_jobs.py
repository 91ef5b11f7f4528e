"""What `submit` works out about a learner, and what a laptop makes of a dashboard's lists.

test_multi_node.py runs both for real.
"""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from stepstream import ConfigError, start
from stepstream.cli import main
from stepstream.cli.dashboard import dashboard_address
from stepstream.config import load_config
from stepstream.control.plan import SEPARATOR
from stepstream.runtime.ray import registry
from stepstream.runtime.submit.bundle import write_bundle
from stepstream.runtime.submit.job import entrypoint
from stepstream.runtime.submit.learner import plan_learner
from stepstream.runtime.submit.listing import NAME_KEY, PYTHON_KEY, match


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "project/run.yaml": "env: envs/maze.py:make",
        "project/envs/maze.py": "",
        "project/scripts/train.py": "import numpy, nets, tqdm",
        "project/scripts/nets.py": "import layers",
        "project/scripts/layers.py": "",
        "project/scripts/tqdm.py": "# hides an installed one",
        "project/scripts/unrelated.py": "",
        "project/agent/__init__.py": "",
        "project/agent/train.py": "import stepstream as ss\nss.start('run.yaml')",
        "project/hyper.yaml": "",
        "project/private.txt": "",
        "outside.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delitem(sys.modules, "tqdm", raising=False)
    return tmp_path / "project"


def plan(*command, overrides=None, **options):
    return plan_learner(command, load_config("run.yaml", overrides), "run.yaml", **options)


def shipped(learner, folder):
    write_bundle(load_config("run.yaml"), folder, learner)
    names = (str(path.relative_to(folder)) for path in folder.rglob("*.*"))
    return {name for name in names if not name.startswith("stepstream")} - {"maze.py"}


def test_the_script_goes_with_its_imports_and_the_files_that_its_arguments_name(project, tmp_path):
    learner = plan(
        "python", "-u", "scripts/train.py", "--hyper=hyper.yaml", "envs", "../outside.py", "x" * 5000
    )
    expected = {"scripts/train.py", "nets.py", "layers.py", "tqdm.py", "hyper.yaml"}
    assert shipped(learner, tmp_path / "job") == expected
    assert not learner.starts_service


def test_a_learner_that_starts_the_service_finds_the_config_and_its_files_in_place(project, tmp_path):
    learner = plan("python", "-m", "agent.train", serve=False)
    assert learner.starts_service and not plan("python", "-m", "agent.train").starts_service
    expected = {"agent/__init__.py", "agent/train.py", "run.yaml", "envs/maze.py"}
    assert shipped(learner, tmp_path / "job") == expected


def test_a_learner_that_was_given_a_service_may_not_start_another(monkeypatch):
    monkeypatch.setenv("STEPSTREAM_SUBMITTED", "1")
    monkeypatch.setenv("STEPSTREAM_NAME", "first")
    with pytest.raises(ConfigError, match=r"already runs the service 'first'.* --no-serve"):
        start("a config that was not shipped.yaml")


def test_the_script_is_named_as_the_job_will_find_it(project):
    def script(given, **options):
        learner = plan(sys.executable, str(given), **options)
        assert learner.runs_python
        return learner.command[1], list(learner.files)

    assert script(project / "scripts/train.py") == ("./scripts/train.py", ["scripts/train.py"])
    assert script("../outside.py") == ("stepstream_learner/outside.py", ["stepstream_learner/outside.py"])
    assert script("/on/the/cluster.py") == ("/on/the/cluster.py", [])
    assert script("train.py", overrides={"runtime_env": {"working_dir": "scripts"}}) == ("train.py", [])
    assert plan("./scripts/train.py").command == ("python", "./scripts/train.py")
    assert not plan("/opt/cluster/bin/python", "scripts/train.py").runs_python


@pytest.mark.parametrize("program", ["python", "echo-arguments"])
def test_a_shell_gives_the_learner_its_arguments_as_text_and_no_gpu(project, program):
    texts = ["a b", "$HOME; `id` 'x' \"y\"", "", "*", "--", "é\n"]
    code = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['CUDA_VISIBLE_DEVICES']]))"
    (folder := project / "a venv").mkdir()
    for name in ("python", "echo-arguments"):  # Only the job's own PATH has the second.
        (folder / name).write_text(f"#!{sys.executable} -S\n{code}")
        (folder / name).chmod(0o755)
    line = entrypoint(f"'{folder}/python'", ["serve"], plan(program, *texts, serve=False))
    printed = subprocess.check_output(line, shell=True, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert json.loads(printed) == [texts, ""]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("submit run.yaml -- python absent.py", "absent.py is not in"),
        ("submit run.yaml workers.count=4", "'workers.count=4' is not expected here"),
        ("submit run.yaml --learner-gpus=1", "need a learner"),
        ("submit run.yaml --learner-gpus=1.5 -- true", "must be a whole number, or a share"),
        ("submit run.yaml --learner-gpus=-1 -- true", "must be a whole number, or a share"),
        ("submit run.yaml --steps=1 --out=/data -- true", "has no learner"),
        ("submit run.yaml --resume -- true", "--resume needs checkpoint.dir"),
        ("submit run.yaml --resume --no-serve -- python -m agent.train", "--resume cannot reach"),
        ("submit run.yaml --no-wait --set checkpoint=saved", "checkpoint.dir=saved is relative"),
        ("submit run.yaml --set runtime_env.working_dir=envs -- python ../agent/train.py", "must be inside"),
        ("submit run.yaml --set backend=inline", "backend=inline runs everything inside the learner's; add"),
        ("submit run.yaml --set backend=inline --steps=1 --out=/data", "`stepstream submit` needs other"),
        ("serve run.yaml --set backend=inline", "`stepstream serve` needs other processes"),
        ("serve run.yaml -- no-such-program", "'no-such-program' is missing"),
        ("scale a", "give one number of workers"),
        ("scale a 2 --workers=3", "give one number of workers"),
        ("scale a 0", "--workers=0 must be a whole number of at least 1"),
        ("list --all --address=local", "only a dashboard knows"),
        ("logs a --address=local", "no Ray cluster runs on this machine"),
    ],
)
def test_a_mistake_is_refused_before_any_cluster_is_asked(project, monkeypatch, capsys, arguments, message):
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "argv", ["stepstream", *arguments.split()])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("key", ["checkpoint.dir", "record.dir", "replay.prefill", "replay.offline.data"])
def test_a_relative_folder_is_refused_with_its_line(project, key):
    (project / "run.yaml").write_text(f"seed: 1\n{key}: ~/saved")
    with pytest.raises(ConfigError, match=f"run.yaml, line 2: {key}=~/saved is relative"):
        load_config("run.yaml", relative=False)
    load_config("run.yaml", [f"{key}={'s3://bucket' if 'replay' in key else ''}/saved"], relative=False)


def test_which_addresses_are_a_dashboards(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSTREAM_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "http://comes-second:8265")
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "https://head/ray")
    assert [dashboard_address(each) for each in ("head:8265", "head:6379", "auto", None)] == [
        *("head:8265", None, None, "https://head/ray")
    ]
    with registry.announced(registry.ServiceRecord("here", "127.0.0.1:1", "token", 1)):
        assert (dashboard_address(None, "here"), dashboard_address(None, "there")) == (
            None,
            "https://head/ray",
        )


def test_services_are_paired_with_their_jobs():
    class Status(SimpleNamespace):
        def is_terminal(self):
            return self.value not in ("PENDING", "RUNNING")

    def job(id, status, began, driver=None, name=None, is_ours=True):
        metadata = {PYTHON_KEY: "python"} | ({NAME_KEY: name} if name else {}) if is_ours else None
        fields = {"submission_id": id, "start_time": began, "job_id": driver, "metadata": metadata}
        return SimpleNamespace(status=Status(value=status), **fields)

    drivers = {"a": "01", f"a{SEPARATOR}shard": "01", "": "01", "plain": "03", "by-hand": "04"}
    actors = [SimpleNamespace(name=name, job_id=driver) for name, driver in drivers.items()]
    jobs = [
        job("a-1", "FAILED", 1, name="a"),
        job("a-2", "RUNNING", 2, driver="02", name="a"),  # Ray gives its learner's.
        job("p", "RUNNING", 3, driver="03", is_ours=False),
        job("theirs", "RUNNING", 4, is_ours=False),
        job("b-1", "PENDING", 5, name="b"),
        job("collects", "RUNNING", 6),
    ]
    assert [(each.name, each.state, each.job_id) for each in match(actors, jobs)] == [
        ("a", "running", "a-2"),
        ("by-hand", "starting", None),
        ("plain", "starting", "p"),
        ("collects", "running", "collects"),
        ("b", "pending", "b-1"),
        ("a", "failed", "a-1"),
    ]
