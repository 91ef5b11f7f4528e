"""The examples for host environments, each cut short. docs/examples.md has their whole runs."""

import importlib.util

import pytest
from test_example_learners import EXAMPLES, learn

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_the_dqn_script_learns_acrobot_from_a_config(tmp_path):
    script = [EXAMPLES / "dqn.py", "--config", EXAMPLES / "acrobot.yaml"]
    curve, _ = learn(tmp_path, script, "--target", "-200", "--updates", "15000", "--score-every", "5000")
    assert curve[0]["return"] < -400
    assert curve[-1]["return"] >= -200
    assert curve[-1]["steps"] < 8 * curve[-1]["updates"] + 3000, "the budget of updates is one of steps too"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch: pip install torch")
def test_a_host_policy_acts_with_what_pytorch_learns(tmp_path):
    script = [EXAMPLES / "pytorch/host_ppo.py"]
    curve, done = learn(tmp_path, script, "--target", "200", "--updates", "1600")
    assert curve[0]["return"] < 100
    assert curve[-1]["return"] >= 200
    assert "UserWarning" not in done.stderr


@pytest.mark.long
def test_atari_takes_its_updates_and_scores_whole_games(tmp_path):
    curve, _ = learn(tmp_path, [EXAMPLES / "atari.py"], "--updates", "25", "--score-every", "25", status=1)
    assert [row["updates"] for row in curve] == [0, 25]
    assert all(-21 <= row["return"] <= -15 for row in curve), "an untrained player loses nearly every point"
    assert 1000 <= curve[-1]["steps"] <= 2000, "the worker waits for the learner"
