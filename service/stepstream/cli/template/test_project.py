"""Run these with `pytest`."""

import stepstream
from train import CONFIG, train


def test_the_environment_and_the_policy_have_no_fault():
    assert not stepstream.check(CONFIG, measure=False).warnings


def test_the_learner_reaches_most_goals():
    with stepstream.start(CONFIG, {"backend": "inline"}) as run:  # in this process, so it repeats exactly
        train(run)
        assert run.stats().mean_info["success"] > 0.8  # over the latest episode of each copy
