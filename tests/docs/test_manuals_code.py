"""The manual's code runs as it is printed. A fragment is given the names that it leans on."""

import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepstream
from stepstream.envs import Discrete, Environment

ROOT = Path(__file__).parents[2]
BLOCKS = {
    # Run here:
    "README.md": 1,
    "backends.md": 1,
    "clusters.md": 1,
    "faults.md": 1,
    "host.md": 1,
    "learners.md": 2,
    "pure.md": 3,
    "purejaxrl.md": 2,
    "replay.md": 2,
    "scaling.md": 1,
    "writing.md": 2,
    # Run with their subjects, which need other files or packages:
    "datasets.md": 3,  # tests/examples/test_loader_snippets.py
    "offline.md": 6,  # the same
    "environments.md": 3,  # tests/checking/test_environments_page.py
    "evaluation.md": 3,  # tests/service/test_evaluation_and_curricula.py
    "suites.md": 2,  # tests/suites/test_suites_page.py
}


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_example(page, index=0, **names):
    """Gives the names that it was given or defined."""
    exec(blocks(page)[index], names)
    return names


def test_no_block_of_python_is_without_a_test():
    counts = {page.name: len(blocks(page)) for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    assert {name: count for name, count in counts.items() if count} == BLOCKS


@pytest.fixture
def inline(tmp_path, monkeypatch):
    """Pages that leave the backend at its default run without Ray too, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in "start", "collect":
        call = functools.partial(getattr(stepstream, name), overrides={"backend": "inline"})
        monkeypatch.setattr(stepstream, name, call)


def test_the_readmes_learner(inline, capsys):
    assert run_example("README.md")["batch"].obs.shape == (256, 16)
    assert int(capsys.readouterr().out) > 0


def test_inline_prints_the_same_on_every_run(capsys):
    for _ in range(2):
        run_example("docs/backends.md")
    first, second = capsys.readouterr().out.splitlines()
    assert first == second


def test_a_learner(inline, capsys):
    assert run_example("docs/learners.md")["update"] == 99
    assert float(capsys.readouterr().out) > 0


def test_both_modes_of_replay(inline):
    names = run_example("docs/replay.md")
    assert names["batch"].weight.min() < 1
    assert (names["rollout"].transitions.policy_version == 2).all()


def test_compressed_frames(inline, capsys):
    assert run_example("docs/replay.md", 1, stepstream=stepstream)["batch"].obs.shape[0] == 32
    assert 0 < int(capsys.readouterr().out) < 20_000 * 84 * 84 / 10


class Observation(NamedTuple):
    position: object
    image: object


class Model(NamedTuple):
    w: object


def test_your_own_classes(inline):
    obs = Observation(jnp.zeros(2), jnp.zeros((3, 3)))
    env = Environment(
        config=(),
        params={},
        get_action_space=lambda config: Discrete(2),
        get_obs_shape=lambda config: Observation((2,), (3, 3)),
        reset=lambda key, params, config: (obs, 0),
        step=lambda key, state, action, params, config: (obs, state, 0.0, False, {}),
    )
    model = Model(np.ones(2, np.float32))
    policy = stepstream.Policy(lambda params, key, obs, state, ctx: (0, state, {}), model)
    config = {"env": lambda: env, "policy": lambda env, key: policy, "workers": {"count": 1, "envs": 4}}
    with stepstream.start(config) as run:
        names = run_example("docs/learners.md", 1, run=run, model=model, Observation=Observation)
        assert type(names["model"]) is Model and type(next(names["batches"]).obs) is Observation


def test_an_episode_is_added(inline):
    assert run_example("docs/writing.md")["is_added"].sum() == 64


def test_states_are_refreshed(inline):
    def update(params, batch):
        return params, np.full((16, 4), 7, np.float32)

    policy = stepstream.Policy(lambda params, key, obs, state, ctx: (0, state, {}), {}, jnp.zeros(()))
    config = {"policy": lambda env, key: policy, "replay": {"sequence": {"length": 4}}}
    with stepstream.start(config | {"workers": {"count": 1, "envs": 4}}) as run:
        names = run_example("docs/writing.md", 1, run=run, update=update, params={})
    assert set(names["batch"].first_state) == {0, 7}


@pytest.mark.slow
def test_a_sweep_over_seeds_then_a_curriculum():
    names = run_example("docs/pure.md")
    assert names["curves"].shape == (8, 10)
    assert len(set(np.asarray(names["curves"][:, -1]))) == 8 and (names["curves"][:, -1] > 7).all()
    workers = names["workers"]
    levels = jax.tree.map(lambda leaf: np.stack([leaf] * 64), workers.env_params)
    given = {"workers": workers, "params": workers.init_params(0), "levels": levels}
    steps = run_example("docs/pure.md", 1, seed=0, is_due=True, **given)["rollout"].transitions
    assert steps.is_truncated[0].all()


@pytest.mark.slow
def test_replay_on_the_device():
    names = run_example("docs/pure.md", 2)
    assert 6_000 < names["replay"].size(names["buffer"]) <= 100 * 16 * 4


def test_purejaxrls_loop(inline):
    steps = run_example("docs/purejaxrl.md")["rollout"].transitions
    assert steps.extras["log_prob"].shape == (128, 64)
    given = {"jnp": jnp, "gae_lambda": 0.5, "value": lambda obs: 1.0}
    names = run_example("docs/purejaxrl.md", 1, steps=steps._replace(extras={"value": 0.0}), **given)
    assert (names["errors"] == steps.reward + steps.discount).all()
    assert ((names["carries"] == 0) == (steps.is_terminated | steps.is_truncated)).all()


def test_a_suites_object(inline):
    pytest.importorskip("gymnax")
    assert run_example("docs/suites.md")["batch"].obs.shape == (256, 400)


def test_a_host_policy(inline, capsys):
    run_example("docs/host.md")
    assert capsys.readouterr().out == "(256,)\n"


def test_a_dataset_is_collected_and_read(inline):
    run_example("docs/datasets.md")
    names = run_example("docs/offline.md")
    assert len(names["data"]) >= 200_000
    assert names["mean"].shape == (4,) and names["batch"].obs.shape[1:] == (16,)


def test_an_experiment_carries_on_where_it_was(inline):
    first, second = run_example("docs/faults.md"), run_example("docs/faults.md")
    assert first["state"]["round"] == second["state"]["round"] == 20
    assert "rollout" in first and "rollout" not in second


@pytest.mark.slow
def test_scaling(cluster, capsys):
    run_example("docs/scaling.md")
    assert capsys.readouterr().out.endswith("2\n")


def shell(line, cwd):
    """Runs the line as if this virtual environment were active."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    words = shlex.split(line, comments=True)
    subprocess.run(words, cwd=cwd, env=os.environ | {"PATH": path}, check=True, timeout=600)


@pytest.mark.slow
@pytest.mark.long
def test_a_clusters_learner_runs_on_one_machine(tmp_path):
    (tmp_path / "train.py").write_text(blocks("docs/clusters.md")[0])
    (tmp_path / "run.yaml").write_text(blocks("docs/clusters.md", "yaml")[0])
    shell("stepstream serve run.yaml --set checkpoint.dir=saved -- python train.py", cwd=tmp_path)
    assert list((tmp_path / "saved").iterdir())


@pytest.mark.slow
@pytest.mark.long
def test_the_first_commands(tmp_path):
    first, later = (block.splitlines() for block in blocks("docs/start.md", "sh"))
    shell(first[0].partition(" && ")[0], cwd=tmp_path)
    for line in first[1], *later[:3]:
        shell(line, cwd=tmp_path / "reach")
    shell(f"{later[3].partition('#')[0]} -- {later[4]}", cwd=tmp_path / "reach")
    assert (tmp_path / "reach/reach.gif").exists()
    assert len(stepstream.open_dataset(tmp_path / "reach/data")) >= 1_000_000
