"""`init`, `schema`, `--version` and shell completion."""

import ast
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from stepstream import load_config, load_params
from stepstream.cli import main
from stepstream.config.json_schema import json_schema

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        monkeypatch.setattr(sys, "argv", ["stepstream", *args])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == code, printed.err
        return printed.err if code else printed.out

    return run


def test_the_version_is_the_packages(command):
    assert command("--version") == f"stepstream {PROJECT['version']}\n"


def test_schema_prints_json(command):
    assert json.loads(command("schema")) == json.loads(json.dumps(json_schema()))


@pytest.mark.parametrize(("typed", "offered"), [("sch", "schema"), ("serve run.yaml --res", "--resume")])
def test_a_shell_gets_completions(command, monkeypatch, typed, offered):
    monkeypatch.setenv("_STEPSTREAM_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"stepstream {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert command().split() == [offered]


@pytest.mark.parametrize("name", ["new/deep", "my $(project); é", "-p"])
def test_init_makes_the_folder_and_says_how_to_get_there(command, name):
    (line,) = re.findall("cd .*", command("init", "--", name))
    folder = shlex.split(line)[1]
    assert Path(folder).samefile(name) and not folder.startswith("-")
    assert load_config(Path(name, "config.yaml")).name == "reach"


def test_the_project_imports_only_what_stepstream_brings(command, tmp_path):
    command("init")
    nodes = [node for path in tmp_path.glob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    assert imported == {"jax", "numpy", "stepstream", "policy", "train"}


def test_the_projects_environment_draws_itself(command):
    command("init")
    module = runpy.run_path("environment.py")
    env = module["make"]()
    picture = env.render(module["State"](np.zeros(2), np.ones(2)), env.params, env.config)
    assert picture.dtype == np.uint8 and len(np.unique(picture.reshape(-1, 3), axis=0)) == 3


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("absent")])
def test_init_writes_nothing_if_a_name_is_taken(command, tmp_path, make):
    make(tmp_path / "train.py")
    assert "has train.py already" in command("init", code=1)
    assert os.listdir() == ["train.py"]


def test_init_refuses_a_file_as_its_folder(command, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "notes is not a folder" in command("init", "notes", code=1)


def test_a_submitted_project_refuses_to_save_its_weights_where_ray_deletes_them(command):
    command("init")
    variables = os.environ | {"STEPSTREAM_SUBMITTED": "1"}
    done = subprocess.run([sys.executable, "train.py"], env=variables, capture_output=True, text=True)
    assert done.returncode == 2 and "give --out an absolute path" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inline", "ray"])
def test_the_project_passes_its_tests_and_trains(command, tmp_path, backend):
    def python(*args):
        done = subprocess.run([sys.executable, *args], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    command("init")
    if backend == "inline":
        Path("config.yaml").write_text(
            Path("config.yaml").read_text().replace("backend: ray", "backend: inline")
        )
        assert "2 passed" in python("-m", "pytest", "-q")
    assert load_config("config.yaml").backend == backend
    assert "250 updates" in python("train.py", "--updates=250")
    assert load_params("weights.bin")[0]["w"].shape == (4, 64)
