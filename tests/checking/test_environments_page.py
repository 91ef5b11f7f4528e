"""The code in docs/environments.md, as it is printed there."""

import re
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "environments.md"


@pytest.fixture
def blocks(tmp_path, monkeypatch):
    """Saves the page's two files in the working directory, and gives its two scripts."""
    module, config, learner, test = re.findall(r"^```\w+\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    (tmp_path / "corridor.py").write_text(module)
    (tmp_path / "corridor.yaml").write_text(config)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield {"learner": learner, "test": test}
    sys.modules.pop("corridor", None)


def test_the_pages_test_passes_and_can_fail(blocks):
    names = {}
    exec(blocks["test"], names)
    names["test_corridor"]()
    Path("corridor.py").write_text(
        Path("corridor.py").read_text().replace("return x, x  #", "return x[0], x  #")
    )
    with pytest.raises(ValueError, match="obs has shape"):
        names["test_corridor"]()


@pytest.mark.slow
def test_the_pages_learner_runs_and_its_curriculum_reaches_the_workers(blocks, cluster):
    afterwards = """
    assert abs(run.env_params()["stride"] - 0.05) < 1e-6
    for _, steps in zip(range(10_000), run.steps(timeout=60)):
        moved = steps.transitions()
        strides = abs(moved.next_obs - moved.obs)[..., -1]
        if strides.max() < 0.076:
            break
    """
    names = {}
    exec(blocks["learner"] + afterwards, names)
    batch, strides = names["batch"], names["strides"]
    assert batch.obs.shape == (256, 4) and batch.extras["log_prob"] == pytest.approx(-0.6931, abs=1e-3)
    assert set(names["moved"].reward.flat) <= {0, 10} and abs(batch.next_obs - batch.obs)[:, -1].min() > 0.099
    assert 0.024 < strides.min() < 0.03 and 0.07 < strides.max() < 0.076
