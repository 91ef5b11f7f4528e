"""A researcher's experiment on a live service: its own script, its warnings, and its resume."""

import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from service_rig import config, kill, output_of, python, slow_on_ray, wait_until

import probe
import stepstream

HERE = Path(__file__).parent


@pytest.mark.slow
def test_a_one_file_script_runs_as_written():
    assert output_of(python(HERE / "one_file.py")).endswith("it ran as written\n")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    learner = python(HERE / "resuming_ppo.py", tmp_path_factory.mktemp("alone"), 60, "publish-first")
    return output_of(learner).splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["publish-first", pytest.param("save-first", marks=pytest.mark.long)])
def test_ppo_that_is_killed_and_interrupted_at_random_ends_with_the_same_weights(
    undisturbed, tmp_path, order
):
    rng, command = random.Random(order), (HERE / "resuming_ppo.py", tmp_path, 60, order)
    # The first comes before the learner has saved anything.
    faults = [
        (2, signal.SIGINT),
        (rng.choice((13, 20)), signal.SIGKILL),
        (rng.randrange(25, 35), signal.SIGINT),
    ]
    for at, number in faults:
        with python(*command) as learner:
            assert f"round {at}\n" in learner.stdout, learner.stderr.read()
            time.sleep(rng.uniform(0, 0.01))
            learner.send_signal(number)
            assert "weights" not in learner.communicate(timeout=200)[0]
    first, *_, last = output_of(python(*command)).splitlines()
    assert int(first.split()[1]) >= 21 and last == undisturbed


@slow_on_ray
def test_a_learners_state_outlasts_later_checkpoints_and_a_dead_coordinator(backend, tmp_path, caplog):
    settings = config(
        backend=backend,
        workers={"count": 1},
        checkpoint={"dir": str(tmp_path), "keep": 1},
        eval={"workers": 1},
    )
    with stepstream.start(settings, resume=True) as run:
        assert run.restored() is None
        run.publish(probe.weights(1))
        if backend == "ray":
            kill(run.stats().coordinator_pid)
        saved = run.checkpoint(extra={"updates": 2**40, "moments": np.arange(3.0)})
        assert run.restored()["updates"] == 2**40
        assert (run.evaluate(params=probe.weights(9)).info["action"] == 9).all()
        with pytest.raises(ValueError, match="the weights to evaluate differ at version"):
            run.evaluate(params={"version": np.zeros(2)})
        assert (run.evaluate().info["action"] == 1).all()
        run.publish(probe.weights(2))
    assert stepstream.load_params(saved) == probe.weights(1)
    assert stepstream.load_params(tmp_path) == probe.weights(2)
    with stepstream.start(settings, resume=True) as run:
        other = stepstream.connect(run.name) if backend == "ray" else run
        assert run.params() == probe.weights(1) and "saved without the learner's state" in caplog.text
        for state in run.restored(), other.restored():
            assert (state["updates"], state["moments"].tolist()) == (2**40, [0, 1, 2])
        probe.Oracle.of(run.config).check(run.sample(64))
        other.close()


@slow_on_ray
def test_the_first_nan_gives_one_warning_when_serving_and_when_collecting(backend, tmp_path, caplog):
    def warnings(text):
        return [record.getMessage() for record in caplog.records if text in record.getMessage()]

    def nan_policy(env, key):
        return stepstream.Policy(lambda w, key, obs, state, ctx: (w["torque"], state, {}), {"torque": 0.0})

    settings = {
        "backend": backend,
        "env": "pendulum-control",
        "policy": nan_policy,
        "workers": {"envs": 2, "unroll": 4},
    }
    with stepstream.start(settings, {"replay.capacity": 64}) as run:
        for _ in range(2):
            run.publish({"torque": np.nan})
        wait_until(
            lambda: (
                run.sample(16)
                and warnings("is NaN")
                and all(w.policy_version == 2 for w in run.stats().workers)
            )
        )
    assert warnings("have a NaN") == [
        "the published weights have a NaN at torque, in version 1; later NaNs get no warning"
    ]
    assert len(warnings("the reward is NaN at step")) == 1

    caplog.clear()
    stepstream.save_params(tmp_path / "w", {"torque": np.nan})
    stepstream.collect(
        settings, 16, tmp_path / "a", overrides={"policy.weights": tmp_path / "w"}, progress=False
    )
    assert warnings("NaN") == ["the weight at torque is NaN in policy version 0; later NaNs get no warning"]
    caplog.clear()
    stepstream.collect(settings, 16, tmp_path / "b", overrides={"env.kwargs.mass": 0}, progress=False)
    (warning,) = warnings("NaN")
    assert " is NaN at step 1 of lane " in warning
