"""The extras that are no JAX suite, each where nothing else is installed."""

import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import stepstream

pytestmark = pytest.mark.suite
EXAMPLES = Path(__file__).parents[2] / "examples"
NEEDS_MORE = {"data_parallel.py", "alphazero.py"}  # Ray Train; mctx


def test_the_examples_extra_has_all_that_they_import():
    """The imports run in one process, with those inside functions, and those of the extra's own packages."""
    sources = [path.read_text() for path in EXAMPLES.glob("*.py") if path.name not in NEEDS_MORE]
    modules = set(
        re.findall(r"^ *(?:import|from) ([\w.]+)(?: import .*| as \w+)?$", "\n".join(sources), re.M)
    )
    extra = [line for line in metadata.requires("stepstream") if re.search("extra == .examples.", line)]
    modules |= {re.match(r"\w+", line)[0].replace("tensorboardx", "tensorboardX") for line in extra}
    assert {"optax", "flax"} <= modules
    subprocess.run([sys.executable, "-c", f"import {', '.join(sorted(modules))}"], cwd=EXAMPLES, check=True)


def test_the_minari_extra_exports_a_dataset(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    config = {"env": "catch-pixels", "workers": {"count": 1, "envs": 2, "unroll": 10, "gpus": 0}}
    stepstream.collect(config, 20, tmp_path / "data")
    export = ["export", tmp_path / "data", "--minari", "catch-v0"]
    subprocess.run([sys.executable, "-m", "stepstream", *export], check=True)
    import minari

    assert minari.load_dataset("catch-v0")[0].observations.shape == (6, 84, 84)


@pytest.mark.parametrize("id", ["gymnasium/LunarLander-v3", "ale/pong", "envpool/CartPole-v1"])
def test_a_host_extra_plays_and_draws(id, tmp_path):
    (config := tmp_path / "config.yaml").write_text(f"env: {id}")
    play = ["play", config, "--max-steps", "5", "--out", tmp_path / "out.gif", "--json"]
    result = subprocess.run([sys.executable, "-m", "stepstream", *play], check=True, stdout=subprocess.PIPE)
    assert json.loads(result.stdout)["frames"] == 6
