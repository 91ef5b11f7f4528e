"""The code in docs/suites.md that needs a suite of its own; tests/docs runs the first block."""

import re
from pathlib import Path

import pytest

import stepstream

pytestmark = pytest.mark.suite


def test_the_manuals_game_of_jaxmarl_has_the_shapes_that_it_says(monkeypatch):
    pytest.importorskip("jaxmarl")
    start, small = stepstream.start, {"backend": "inline", "workers": {"count": 1, "envs": 8, "unroll": 32}}
    monkeypatch.setattr(stepstream, "start", lambda config: start(config, small))
    page, names = (Path(__file__).parents[2] / "docs/suites.md").read_text(), {"stepstream": stepstream}
    (code,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "jaxmarl/" in code)
    exec(code, names)
    batch = names["batch"]
    assert {name: leaf.shape for name, leaf in batch.obs.items()} == {
        "observation": (256, 3, 75),
        "action_mask": (256, 3, 8),
        "world_state": (256, 72),
    }
    assert batch.act.shape == batch.reward.shape == (256, 3)
