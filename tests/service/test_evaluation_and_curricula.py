"""What a learner controls: the environment and levels that it is scored on, and each lane's level."""

import contextlib
import re
import shutil
from pathlib import Path

import dial
import numpy as np
import pytest
from service_rig import kill, slow_on_ray, wait_until

import stepstream
from stepstream.control.coordinator.env_params import Delivery
from stepstream.control.coordinator.requests import ScoreRequest
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import ENV, POLICY, Blob
from stepstream.control.producer import EvalSettings
from stepstream.control.worker.evaluator import Evaluator
from stepstream.replay.store.episodes import EpisodeCursor, EpisodeLog
from stepstream.runtime.jobs import job_of
from stepstream.support.waiting import Deadline
from stepstream_proto.params import encode_params
from stepstream_workers.building import source_of

LANES, UNROLL = 6, 4


def config(backend, **sections):
    base = {
        "env": {"id": dial.ENV},
        "policy": {"id": dial.POLICY},
        "workers": {"count": 2, "envs": 3, "unroll": UNROLL, "gpus": 0, "max_policy_lag": 0},
        "replay": {"mode": "queue", "capacity": 96},
    }
    merged = {key: base.get(key, {}) | sections.get(key, {}) for key in base | sections}
    return merged | {"backend": backend}


def level(*values):
    return {"level": np.array(values, np.float32).squeeze()}


def assert_same(one, other):
    np.testing.assert_equal(tuple(one)[1:], tuple(other)[1:])


class TestEvaluation:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, backend):
        evaluation = {"workers": 1, "envs": 5, "every": 0, "env": {"kwargs": {"first": 9}, "wrappers": []}}
        env = {"kwargs": {"first": 2, "steps": 3}, "wrappers": [dial.NEGATED]}
        with stepstream.start(config(backend, env=env, eval=evaluation)) as run:
            yield run

    def test_it_has_its_own_environment_whatever_training_publishes(self, run):
        assert (next(run.rollouts()).transitions.reward == -2).all()
        run.publish_env_params(level(5))
        version = run.publish(dial.weights(1))
        score = run.evaluate()
        assert (score.policy_version, score.returns.tolist()) == (version, [3 * (9 + 1)] * 5)
        assert [each.policy_version for each in run.evaluations()] == [version]
        assert (run.env_params(), run.env_params(evaluation=True)) == (level(5), level(9))

    def test_it_scores_any_weights_on_any_levels_and_changes_nothing(self, run):
        before = run.evaluate()
        run.evaluations()
        score = run.evaluate(dial.weights(100), {"level": 4})
        assert (score.policy_version, score.returns.tolist()) == (-1, [3 * 104] * 5)
        score = run.evaluate(dial.weights(0), level(1, 2, 3, 4, 5), per_lane=True)
        assert score.returns.tolist() == [3, 6, 9, 12, 15]
        assert run.evaluate(env_params=level(4)).policy_version == before.policy_version
        assert run.evaluations() == []
        assert_same(run.evaluate(run.params()), before)

    def test_a_seed_picks_the_episodes(self, run):
        one, other, again = (run.evaluate(seed=seed) for seed in (1, 2, 1))
        assert_same(one, again)
        assert (one.info["noise"] != other.info["noise"]).all()
        assert_same(run.evaluate(seed=run.config.seed), run.evaluate())

    def test_extras_are_those_of_each_last_step(self, run):
        score = run.evaluate()
        np.testing.assert_equal(score.extras, {"lane": np.arange(5), "t": np.full(5, 2)})
        next(run.rollouts())
        episodes = run.episodes()
        assert len(episodes.lanes) >= LANES
        np.testing.assert_equal(episodes.extras, {"lane": episodes.lanes, "t": episodes.lengths - 1})

    def test_bad_arguments_are_refused_and_the_service_goes_on(self, run):
        for arguments, message in [
            ({"env_params": {"other": 1.0}}, "evaluate on differ at level: got nothing"),
            ({"env_params": level(1, 2)}, r"level: got float32\[2\]"),
            ({"env_params": level(1, 2), "per_lane": True}, "length of 2 at level, but there are 5 lanes"),
            ({"per_lane": True}, "needs env_params"),
            ({"seed": -1}, "seed=-1"),
            ({"params": 60}, "the weights to evaluate"),
        ]:
            with pytest.raises(ValueError, match=message):
                run.evaluate(**arguments)
        assert len(run.evaluate(seed=3).returns) == 5

    def test_a_service_without_workers_gives_the_same_score(self, run):
        with stepstream.start(run.config, {"workers.count": 0, "name": None, "backend": "inline"}) as alone:
            assert_same(alone.evaluate(dial.weights(3), seed=7), run.evaluate(dial.weights(3), seed=7))

    def test_pure_gives_the_same_score(self, run):
        from stepstream import pure

        assert_same(
            pure.Workers(run.config).evaluate(dial.weights(3), 7), run.evaluate(dial.weights(3), seed=7)
        )


@pytest.mark.slow
def test_workers_that_only_evaluate_agree_and_log_each_version_once(cluster):
    with stepstream.start(config("ray", workers={"count": 0}, eval={"workers": 2, "envs": 5})) as run:
        run.publish(dial.weights(1))
        for _ in range(6):
            assert_same(run.evaluate(seed=0), run.evaluate())
        assert [score.policy_version for score in run.evaluations()].count(1) == 1
        for version in 2, 3:  # one for each worker
            run.publish(dial.weights(version))
            assert [
                score.policy_version for score in wait_until(run.evaluations) if score.policy_version
            ] == [version]


def test_evaluators_take_the_versions_that_are_due_in_turn():
    source = source_of(job_of(stepstream.load_config(config("inline"))).for_evaluation(5))
    weights, scored = encode_params(dial.weights(0)), []
    (channels := Channels()).keep({POLICY: Blob(0, weights)})
    evaluators = [Evaluator(source, channels, EvalSettings(5, 2, 100), turn, 2) for turn in range(2)]
    for version in 0, 1, 2, 3, 5, 8, 10:
        channels.keep({POLICY: Blob(version, weights)})
        for turn, evaluator in enumerate(evaluators):
            if evaluator.is_due(version):
                scored.append((evaluator.score(ScoreRequest()).policy_version, turn))
    assert scored == [(0, 0), (2, 1), (5, 0), (8, 0), (10, 1)]


def test_a_sweep_over_levels_and_seeds_compiles_nothing(monkeypatch):
    import jax

    with stepstream.start(config("inline", eval={"workers": 1, "envs": 5})) as run:
        monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_, **__: pytest.fail("it compiled"))
        scores = [run.evaluate(env_params=level(n), seed=n).mean_return for n in range(4)]
    assert scores == [0, 10, 20, 30]


@slow_on_ray
def test_a_host_environment_is_scored_by_seed_in_its_own_settings(backend):
    evaluation = {"workers": 1, "envs": 4, "every": 0, "env": {"max_episode_steps": 30}}
    sections = {"env": {"id": "gymnasium/CartPole-v1"}, "policy": {"id": dial.HOST_POLICY}}
    with stepstream.start(config(backend, eval=evaluation, **sections)) as run:
        one, other, again = (run.evaluate(seed=seed) for seed in (1, 2, 1))
        assert_same(one, again)
        assert one.lengths.tolist() != other.lengths.tolist() and max(*one.lengths, *other.lengths) <= 30
        np.testing.assert_equal(one.extras, {"t": one.lengths - 1})
        with pytest.raises(ValueError, match="host environment"):
            run.publish_env_params(None, per_lane=True)
        rollouts = run.rollouts()
        next(rollouts)
        run.publish_env_params(None, reset=True)
        assert next_steps(run, rollouts).is_truncated[0].all()


@slow_on_ray
def test_an_evaluation_whose_policy_has_other_weights_is_refused(backend):
    settings = config(backend, eval={"workers": 1, "env": {"kwargs": {"width": 3}}})
    with pytest.raises(stepstream.ConfigError, match=r"under eval\.env.*unused"):
        stepstream.start(settings)


def next_steps(run, rollouts):
    run.publish(run.params())
    return next(rollouts).transitions


def assert_switches(steps, old, new):
    """Step 0 ends the old levels' episodes with their own last frame, and the rest are the new levels'."""
    assert steps.is_truncated[0].all() and not steps.is_truncated[1:].any()
    np.testing.assert_equal(steps.next_obs[0, :, 0], np.broadcast_to(old, LANES))
    np.testing.assert_equal(steps.next_obs[0, :, 1], steps.obs[0, :, 1] + 1)
    np.testing.assert_equal(steps.reward, [np.broadcast_to(old, LANES), *[new] * (UNROLL - 1)])
    np.testing.assert_equal(steps.obs[1], np.stack([new, np.zeros(LANES)], axis=1))


def assert_goes_on(steps, levels):
    assert not steps.is_truncated.any()
    np.testing.assert_equal(steps.reward, [levels] * UNROLL)


LONG = {"kwargs": {"steps": 1000}}
FIRST, SECOND = np.arange(10, 16), np.arange(20, 26)


@slow_on_ray
def test_each_lane_gets_its_level(backend):
    with stepstream.start(config(backend, env=LONG)) as run:
        next(rollouts := run.rollouts())
        for tree, message in (
            (level(*range(5)), "length of 5 at level, but there are 6"),
            (level(1), "no axis"),
        ):
            with pytest.raises(ValueError, match=message):
                run.publish_env_params(tree, per_lane=True, reset=True)
        assert run.publish_env_params(level(*FIRST), per_lane=True, reset=True) == 1
        np.testing.assert_equal(run.env_params(), level(*FIRST))
        assert_switches(next_steps(run, rollouts), 1, FIRST)
        assert run.episodes().lengths.tolist() == [UNROLL + 1] * LANES
        assert_goes_on(next_steps(run, rollouts), FIRST)

        run.publish_env_params(level(3), reset=True)
        run.publish_env_params(level(*SECOND), per_lane=True)  # which keeps the reset that was asked for
        assert_switches(next_steps(run, rollouts), FIRST, SECOND)

        with pytest.raises(ValueError, match=r"level: got float32\[6\], expected float32\[\]"):
            run.publish_env_params(level(*FIRST))
        run.publish_env_params({"level": 7})
        assert_goes_on(next_steps(run, rollouts), [7] * LANES)


@slow_on_ray
def test_a_resume_resets_once_whichever_side_of_the_chunk_it_falls(backend, tmp_path):
    settings = config(backend, env=LONG, checkpoint={"dir": tmp_path})
    with stepstream.start(settings) as run:
        next(rollouts := run.rollouts())
        run.publish_env_params(level(*FIRST), per_lane=True, reset=True)
        next_steps(run, rollouts)
        run.publish_env_params(level(*SECOND), per_lane=True, reset=True)
    with stepstream.start(settings, resume=True) as run:
        assert_switches(next_steps(run, run.rollouts()), FIRST, SECOND)
    with stepstream.start(settings, resume=True) as run:
        assert_goes_on(next_steps(run, run.rollouts()), SECOND)


def test_a_reset_outlasts_a_publish_that_overlaps_it(backend, monkeypatch):
    added_to = Delivery.added_to

    def after_a_rivals_reset(delivery, data):
        """It is called once the count of resets has been read, and before the new params are sent."""
        monkeypatch.undo()
        rival.publish_env_params(level(*SECOND), per_lane=True, reset=True)
        return added_to(delivery, data)

    with stepstream.start(config(backend, env=LONG)) as run, contextlib.ExitStack() as others:
        rival = (
            run if backend == "inline" else others.enter_context(stepstream.connect(run.name, run.address))
        )
        next(rollouts := run.rollouts())
        run.publish_env_params(level(*FIRST), per_lane=True, reset=True)
        next_steps(run, rollouts)
        monkeypatch.setattr(Delivery, "added_to", after_a_rivals_reset)
        assert run.publish_env_params(level(*SECOND), per_lane=True) == 3
        assert Delivery.of(run._backend.fetch(ENV, Deadline(60, "")).data).resets == 2
        assert_switches(next_steps(run, rollouts), FIRST, SECOND)


def test_a_stored_checkpoint_with_levels_and_a_reset_to_come_opens_whole(tmp_path):
    """It was saved in format version 2, with FIRST in use and SECOND published. It is never regenerated."""
    shutil.copytree(Path(__file__).with_name("checkpoint-v2-levels"), tmp_path / "ckpt-00000001")
    ids = {"env": LONG | {"id": "dial:make_env"}, "policy": {"id": "dial:make_policy"}}
    with stepstream.start(config("inline", checkpoint={"dir": tmp_path}, **ids), resume=True) as run:
        np.testing.assert_equal(run.env_params(), level(*SECOND))
        assert_switches(next_steps(run, run.rollouts()), FIRST, SECOND)


@pytest.mark.slow
def test_a_killed_worker_or_coordinator_resets_once(cluster):
    with stepstream.start(config("ray", env=LONG)) as run:
        next(rollouts := run.rollouts())
        run.publish_env_params(level(*FIRST), per_lane=True, reset=True)
        next_steps(run, rollouts)
        run.publish_env_params(level(*SECOND), per_lane=True, reset=True)
        kill(run.stats().workers[0].pid)
        assert_switches(next_steps(run, rollouts), FIRST, SECOND)
        stats = run.stats()
        kill(stats.workers[1].pid, stats.coordinator_pid)
        assert_goes_on(next_steps(run, rollouts), SECOND)
        run.publish_env_params(level(*FIRST), per_lane=True, reset=True)
        assert_switches(next_steps(run, rollouts), SECOND, FIRST)


@pytest.mark.slow
def test_lanes_that_scale_adds_take_the_levels_in_turn(cluster):
    workers = {"count": 1, "max_count": 2, "max_policy_lag": None}
    with stepstream.start(config("ray", env=LONG, workers=workers)) as run:
        run.publish_env_params(level(10, 11, 12), per_lane=True, reset=True)
        run.scale(2)
        added = next(batch for batch in run.steps() if batch.worker == 1)
        assert added.step.reward.tolist() == [[10, 11, 12]] * UNROLL
        with pytest.raises(ValueError, match="length of 3 at level, but there are 6 lanes"):
            run.publish_env_params(level(10, 11, 12), per_lane=True)


def test_the_manuals_examples_run_and_score_each_member(monkeypatch, capsys):
    start = stepstream.start
    monkeypatch.setattr(stepstream, "start", lambda config: start(config, {"backend": "inline"}))
    page, names = (Path(__file__).parents[2] / "docs/evaluation.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert len({line.split()[1] for line in capsys.readouterr().out.splitlines()}) == 3
    steps = names["rollout"].transitions
    assert (steps.is_truncated | steps.is_terminated)[0].all()
    balances, falls, drifts, wobbles = names["scores"]
    assert balances > 200 > wobbles > 20 > max(falls, drifts)


def test_episodes_of_a_checkpoint_from_before_extras_have_blank_ones():
    source = source_of(job_of(stepstream.load_config(config("inline", env={"kwargs": {"steps": 4}}))))
    log, resumed = (EpisodeLog(source.layout, [0]) for _ in range(2))
    log.add(source.fetch(source.dispatch()))
    resumed.restore([list(part)[:-1] for part in log.save()])
    resumed.add(source.fetch(source.dispatch()))
    assert resumed.since(EpisodeCursor())[1].extras["t"].tolist() == [0, 0, 0, 3, 3, 3]


def test_large_extras_crowd_out_no_episodes_and_are_still_in_a_score(monkeypatch):
    def policy(env, key):
        return stepstream.Policy(
            lambda _, key, obs, state, ctx: (0, state, {"a": np.ones(257), "lane": ctx.lane})
        )

    monkeypatch.setattr("stepstream.replay.store.episodes._KEPT_BYTES", 1024)
    settings = config("inline", env={"kwargs": {"steps": UNROLL}}, policy={"id": policy}, eval={"workers": 1})
    with stepstream.start(settings) as run:
        assert list(run.episodes().extras) == ["lane"]
        next(run.rollouts())
        np.testing.assert_equal(run.episodes().extras, {"lane": np.arange(LANES)})
        assert run.evaluate().extras["a"].shape == (32, 257)


def test_a_queue_without_workers_resumes_with_or_without_them(tmp_path, caplog):
    settings = config("inline", checkpoint={"dir": tmp_path})
    for version, count in enumerate((0, 0, 2), start=1):
        with stepstream.start(settings, {"workers.count": count}, resume=True) as run:
            assert run.publish(dial.weights(version)) == version
    assert "cannot be used" not in caplog.text
