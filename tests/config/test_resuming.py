"""Which checkpoint a resume takes, when only some have the learner's state."""

import logging

import pytest

import probe
import stepstream
from stepstream.checkpoints.folder import Checkpoints


@pytest.fixture
def start(tmp_path):
    settings = {
        "backend": "inline",
        "env": "probe:make_env",
        "policy": "probe:make_policy",
        "workers": {"count": 1, "envs": 4, "unroll": 8},
        "replay": {"capacity": 256},
        "checkpoint": {"dir": tmp_path, "keep": 1},
    }
    return lambda *overrides: stepstream.start(settings, overrides, resume=True)


@pytest.fixture
def ahead(start):
    """A checkpoint with weights 1 and the learner's state, and then one with weights 2 and none."""
    with start() as run:
        run.publish(probe.weights(1))
        run.checkpoint(extra={"round": 1})
        run.publish(probe.weights(2))


def test_a_learner_that_no_longer_keeps_its_state_does_not_lose_each_run(start, ahead):
    for before, version in (1, 3), (3, 4), (4, 5):
        with start() as run:
            assert run.params() == probe.weights(before)
            run.publish(probe.weights(version))


def test_nor_does_one_that_once_asked_for_a_state_and_saved_none(start):
    with start() as run:
        assert run.restored() is None
    with start() as run:
        run.publish(probe.weights(3))
    with start() as run:
        assert run.params() == probe.weights(3)


def test_a_learner_that_asks_for_its_state_comes_back_to_it_however_often_it_is_stopped(start, ahead):
    start().close()  # Before it could ask.
    for _ in range(2):
        with start() as run:
            assert (run.params(), run.restored()) == (probe.weights(1), {"round": 1})
            run.publish(probe.weights(3))


def test_what_a_resume_passed_over_stays_until_the_learner_has_saved_again(start, ahead, tmp_path):
    with start() as run:
        run.checkpoint()
        assert stepstream.load_params(Checkpoints(tmp_path).path(2)) == probe.weights(2)
        run.checkpoint(extra={"round": 2})
        assert Checkpoints(tmp_path).finished() == [4]


def test_a_recording_with_no_checkpoint_is_carried_on_with_new_steps(start, tmp_path):
    def first_frames():
        with start(
            "checkpoint.dir=null", f"record.dir={tmp_path}", "env=cartpole-control", "policy=random"
        ) as run:
            return next(run.steps()).step.obs.tobytes()

    assert len({first_frames() for _ in range(3)}) == 3


def test_checkpoints_that_ray_would_delete_with_its_job_are_refused(tmp_path):
    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/saved"
    with pytest.raises(stepstream.ConfigError, match="the job's own folder, which Ray deletes"):
        stepstream.start({"backend": "inline", "checkpoint": folder})


def test_a_plain_resume_warns_of_nothing(start, caplog):
    caplog.set_level(logging.INFO, "stepstream")
    for _ in range(2):
        start().close()
    assert "resuming from" in caplog.text
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []
