"""What `submit` works out before the job starts. test_multi_node.py runs it for real."""

import concurrent.futures
import http.server
import importlib.metadata
import json
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import probe
from stepstream import ClusterError, ConfigError, load_params
from stepstream.cli.submit import job_arguments
from stepstream.config import load_config
from stepstream.runtime.submit import requirements
from stepstream.runtime.submit.api import dashboard_url
from stepstream.runtime.submit.bundle import write_bundle
from stepstream.runtime.submit.job import JobEnvironment, exit_code, submit_job


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "envs/maze.py": "import json, numpy, walls\nfrom tiles.floor import KIND",
        "envs/walls.py": "def later():\n    import bricks",
        "envs/bricks.py": "import maze",
        "envs/tiles/__init__.py": "",
        "envs/tiles/floor.py": "KIND = 1",
        "envs/tiles/level.txt": "#.#",
        "envs/tiles/.env": "private",
        "envs/unrelated.py": "",
        "random.py": "# the user's policy",
        "wrapping.py": "",
        "saved.params": "weights",
    }
    for name, text in files.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def shipped_config(config, folder):
    write_bundle(config, folder)
    return load_config(folder / "stepstream_job/config.yaml")


def test_the_bundle_holds_the_users_code_and_what_it_imports(project, tmp_path):
    config = load_config(
        {
            "env": {"id": "envs/maze.py:make", "wrappers": ["wrapping:clip", "numpy:clip"]},
            "policy": {"id": "random.py:make", "weights": "saved.params"},
        }
    )
    job = tmp_path / "job"
    shipped = shipped_config(config, job)
    theirs = {
        str(p.relative_to(job)) for p in job.rglob("*.*") if "stepstream" not in str(p.relative_to(job))
    }
    assert theirs == {"maze.py", "walls.py", "bricks.py", "wrapping.py"} | {
        f"tiles/{name}" for name in ("__init__.py", "floor.py", "level.txt")
    }
    assert shipped.env.id == f"{job}/maze.py:make"
    assert [wrapper.id for wrapper in shipped.env.wrappers] == ["wrapping:clip", "numpy:clip"]
    assert shipped.policy.id.startswith(f"{job}/stepstream_job/")  # Where it cannot hide Python's `random`.
    assert (job / shipped.policy.weights).read_text() == "weights"
    assert (job / "stepstream_proto/codec.py").exists()


def test_of_a_checkpoint_only_the_weights_are_shipped(tmp_path):
    checkpoint = Path(probe.__file__).with_name("service") / "checkpoint-v1"
    shipped = shipped_config(load_config({"policy.weights": checkpoint}), tmp_path)
    assert load_params(shipped.policy.weights) == probe.weights(1) and not list(tmp_path.rglob("shard-*"))


def test_the_shipped_config_means_the_same(tmp_path):
    kwargs = {"a": "1e3", "b": 1e-7, "c": float("inf"), "d": "None", "e": {1: [None, True]}, "f": "no"}
    settings = {"name": "a: 'b' #c é", "env": {"kwargs": kwargs}, "workers": 16, "replay": {"sequence": 4}}
    config = load_config(settings)
    assert shipped_config(config, tmp_path) == config


def test_a_file_in_the_working_dir_stays_beside_its_data(project, tmp_path):
    config = load_config({"env": "envs/maze.py:make", "runtime_env": {"working_dir": "."}})
    shipped = shipped_config(config, tmp_path / "job")
    assert (shipped.env.id, shipped.runtime_env) == (f"{project}/envs/maze.py:make", {})


def test_two_modules_of_one_name_are_refused(project):
    (project / "walls.py").touch()
    with pytest.raises(ConfigError, match=r"would both be walls\.py"):
        write_bundle(load_config({"env": "envs/maze.py:make", "policy": "walls:make"}), project / "job")


def inventory(version=(3, 12, 1), gpu_nodes=(), **changes):
    here = {each.name: each.version for each in importlib.metadata.distributions() if "cuda" not in each.name}
    here |= changes
    return requirements.Inventory(
        "python", version, {name: found for name, found in here.items() if found}, gpu_nodes
    )


JAX = "jax!=0.10.2,!=0.11.0,>=0.7.2"


def test_only_what_the_cluster_lacks_is_installed():
    def missing(settings, **cluster):
        return requirements.missing_packages(load_config(settings, suites=False), inventory(**cluster))

    assert missing({}, stepstream=None, pytest=None, gpu_nodes=[["jax-cuda12-plugin"]]) == []
    assert missing({}, numpy="1.26.4", jax=None) == [JAX, "numpy>=2"]
    assert [line[:6] for line in missing({}, jaxlib="0.10.2")] == ["jaxlib"]  # whose sums are wrong
    assert "jax[cuda12]" in missing({}, jax=None, gpu_nodes=[[]])
    assert "jax[cuda12]" not in missing({"workers": {"gpus": 0}}, jax=None, gpu_nodes=[[]])
    assert [line[:5] for line in missing({"env": "navix/Navix-Empty-5x5-v0"}, navix=None)] == ["navix"]
    with pytest.raises(ClusterError, match=r"runs Python 3\.10\.9, and stepstream needs Python>=3\.11"):
        missing({}, version=(3, 10, 9))


@pytest.mark.parametrize(
    ("gpus", "cluster", "expected"),
    [
        ("auto", {"gpu_nodes": [["jax", "jaxlib"]]}, ["jax[cuda12]"]),
        ("auto", {"gpu_nodes": [["jax_cuda13_plugin"], ["jax"]]}, ["jax[cuda13]"]),
        ("auto", {"gpu_nodes": [["jax-cuda13-plugin"]]}, []),  # The head needs none.
        ("auto", {"gpu_nodes": [["jax-cuda12-plugin"]], "jax": "0.4.1"}, [JAX, "jax[cuda12]"]),
        ("auto", {}, []),
        (1, {}, ["jax[cuda12]"]),  # For the nodes that an autoscaler is to add.
        (1, {"jax-cuda12-plugin": "0.7.2"}, []),
    ],
)
def test_gpu_nodes_need_the_plugin_and_not_only_jax(gpus, cluster, expected):
    assert (
        requirements.missing_packages(load_config({"workers": {"gpus": gpus}}), inventory(**cluster))
        == expected
    )


@pytest.mark.parametrize(("theirs", "added"), [("jax==0.8.0", ["jax[cuda12]"]), ("jax[cuda13]==0.8.0", [])])
def test_a_pinned_jax_gets_a_plugin_unless_it_names_one(theirs, added):
    runtime_env = requirements.with_packages({"pip": {"packages": [theirs]}}, ["jax[cuda12]"])
    assert runtime_env["pip"]["packages"] == [theirs, *added]


def test_the_users_own_pin_is_kept():
    runtime_env = {"uv": {"packages": ["JAX==0.8.0", "--pre"], "uv_check": True}}
    assert requirements.with_packages(runtime_env, ["jax>=0.7.2", "numba"]) == {
        "uv": {"packages": ["JAX==0.8.0", "--pre", "numba"], "uv_check": True}
    }
    assert requirements.with_packages({}, ["numba"]) == {"pip": {"packages": ["numba"]}}


def test_the_jobs_arguments():
    assert job_arguments(2.5, None, None, True) == ["serve", "--resume", "--seconds=2.5"]
    assert job_arguments(None, "1M", "/data/a b", False) == ["collect", "--steps=1000000", "--out=/data/a b"]


@pytest.mark.parametrize(
    ("seconds", "steps", "out", "message"),
    [
        (None, "5", None, "give both"),
        (1, "5", "/data", "no --seconds"),
        (None, "5", "data", "--out=data is relative"),
        (None, "many", "/data", "--steps=many must be a whole number"),
        (-1, None, None, "must be above 0"),
    ],
)
def test_bad_arguments(seconds, steps, out, message):
    with pytest.raises(ValueError, match=message):
        job_arguments(seconds, steps, out, False)


def test_addresses():
    assert dashboard_url("head:8265/") == "http://head:8265"
    assert dashboard_url("https://head/ray") == "https://head/ray"
    for address in ("auto", "ray://head:10001", "head:port"):
        with pytest.raises(ValueError, match="give the URL of the Ray dashboard"):
            dashboard_url(address)


def test_a_ray_newer_than_embedded_ray_allows_can_take_a_job():
    requirements.check_ray("2.99.0")
    with pytest.raises(ClusterError, match=r"runs Ray 2\.52\.1"):
        requirements.check_ray("2.52.1")


def test_of_two_jobs_submitted_at_once_under_one_name_one_is_refused(monkeypatch):
    from ray.job_submission import JobStatus

    both_found_it_free, known = threading.Barrier(2, timeout=30), {}

    def start(job, *_, metadata, **options):  # As Ray does, it takes each id once.
        both_found_it_free.wait()
        new = SimpleNamespace(
            submission_id=job, job_id=None, start_time=0, status=JobStatus.PENDING, metadata=metadata
        )
        if known.setdefault(job, new) is not new:
            raise ClusterError("already exists")

    jobs = SimpleNamespace(
        ray_version="2.61.0", start=start, all=lambda: [*known.values()], live=lambda *_, **__: []
    )
    monkeypatch.setattr(
        "stepstream.runtime.submit.job.prepare_environment", lambda *_: JobEnvironment("python", {})
    )
    config = load_config({"name": "a"})
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        both = [pool.submit(submit_job, jobs, config, ["serve"], print) for _ in range(2)]
    (refusal,) = filter(None, (each.exception() for each in both))
    assert f"name=a is in use on this cluster by the job {next(iter(known))}" in str(refusal)

    next(iter(known.values())).status, both_found_it_free = JobStatus.FAILED, threading.Barrier(1)
    assert submit_job(jobs, config, ["serve"], print) == list(known)[1]


def test_exit_codes():
    def ended(status, code):
        return SimpleNamespace(status=status, driver_exit_code=code, submission_id="j", message="pip failed")

    cases = [("SUCCEEDED", 0), ("STOPPED", None), ("FAILED", 3), ("FAILED", -9)]
    assert [exit_code(ended(*case)) for case in cases] == [0, 0, 3, 137]
    with pytest.raises(ClusterError, match="pip failed"):
        exit_code(ended("FAILED", None))


def test_a_cluster_with_an_old_ray_and_no_token_is_explained(tmp_path):
    class OldDashboard(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401 if "Authorization" in self.headers else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"version": "4", "ray_version": "2.40.0"}).encode())

    (tmp_path / "run.yaml").touch()
    with http.server.HTTPServer(("127.0.0.1", 0), OldDashboard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"--address=127.0.0.1:{server.server_port}"
        command = [sys.executable, "-m", "stepstream", "submit", tmp_path / "run.yaml", address]
        variables = {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": "unwanted"}
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 1
    assert result.stderr.startswith("error: the cluster runs Ray 2.40.0, and stepstream needs ray")
