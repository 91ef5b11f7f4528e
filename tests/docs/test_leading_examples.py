"""The Python that each task's page leads with runs as it is printed.

tests/checking/test_environments_page.py runs that of environments.md, which has files to save first.
"""

import functools
import re
from pathlib import Path

import pytest

import stepstream

ROOT = Path(__file__).parents[2]


def run_example(page):
    """Gives the names that it defined."""
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    return names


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


def test_purejaxrls_loop(inline):
    assert run_example("docs/purejaxrl.md")["rollout"].transitions.extras["log_prob"].shape == (128, 64)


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
