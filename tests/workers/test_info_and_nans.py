"""What a worker keeps of `info`, and what it says of the first NaN."""

import dataclasses
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from stepstream.replay.store.episodes import EpisodeCursor, EpisodeLog
from stepstream_proto.params import encode_params
from stepstream_proto.spaces import Discrete
from stepstream_proto.stacks import step_batch
from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs import Environment
from stepstream_workers.evaluation import evaluate
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.policy import Policy


def make():
    """The action is the lane's number, and its episodes last one more step than that, or else 3."""

    def reset(key, params, config):
        return {"x": jnp.float32(0), "n": jnp.int32(-1), "half": jnp.zeros(2, jnp.bfloat16)}, jnp.int32(0)

    def step(key, t, lane, params, config):
        def value(name):
            return jnp.where((params[name] == t) & (lane > 1), jnp.nan, 1.0)

        obs = {"x": value("x"), "n": jnp.int32(-1), "half": jnp.array([0, value("half")], jnp.bfloat16)}
        info = {"t": t, "won/a": lane == 1, "won/b": 10.0 * lane + t, "map": jnp.zeros((20, 20)), "text": "?"}
        return obs, t + 1, value("reward"), t == lane, info

    params = dict.fromkeys(("x", "half", "reward"), -1)
    fields = SimpleNamespace(max_steps=3), params, lambda _: Discrete(9), lambda _: (), reset, step
    return Environment(*fields, optional_info={"won/a", "won/b", "text"})


JOB = Job(make, policy=lambda env, key: Policy(lambda p, k, o, s, ctx: (ctx.lane, s, {})), envs=4, unroll=5)


@pytest.mark.parametrize(
    ("changes", "with_steps", "with_ends"),
    [
        ({}, "map t", "won/a won/b"),
        ({"keeps_end_info": False}, "map t", ""),
        ({"info": ()}, "", "t won/a won/b"),
        ({"info": ("won/*", "t")}, "t won/a won/b", ""),
    ],
)
def test_env_info_chooses_what_is_stored_with_each_step(changes, with_steps, with_ends):
    spec = LaneRules(dataclasses.replace(JOB, **changes)).spec
    assert (sorted(spec.info), sorted(spec.end_info or ())) == (with_steps.split(), with_ends.split())


def test_a_resumed_job_goes_on_storing_an_optional_entry_that_its_checkpoint_has():
    stored = LaneRules(dataclasses.replace(JOB, info=("map", "t", "won/a"))).spec
    assert LaneRules(dataclasses.replace(JOB, resumed_spec=stored.to_data())).spec == stored


def test_an_unknown_entry_is_refused():
    with pytest.raises(JobError, match="info has no 'mop'; did you mean 'map'"):
        LaneRules(dataclasses.replace(JOB, info=("mop",)))


@pytest.fixture(scope="module", params=["ended", "all"])
def unroll(request):
    return Unroll(dataclasses.replace(JOB, reset=request.param, n_frames=2), packed=request.param == "all")


def test_each_episode_has_its_last_info_wherever_that_was_stored(unroll):
    log = EpisodeLog(unroll.layout, [0])
    assert log.since(EpisodeCursor())[1].info["won/a"].shape == (0,)
    unroll.start()
    for _ in range(2):
        log.add(chunk := unroll.fetch(unroll.dispatch()))
    episodes = log.since(EpisodeCursor())[1]
    assert list(step_batch(chunk, unroll.layout).step.info) == ["map", "t"]
    assert list(episodes.info) == ["t", "won/a", "won/b"] and len(episodes.lanes) == 10 + 5 + 3 + 3
    assert (episodes.info["t"] == episodes.lengths - 1).all()
    assert (episodes.info["won/b"] == 10 * episodes.lanes + episodes.lengths - 1).all()
    assert log.info_totals() == {"t": (5, 4), "won/a": (1, 4), "won/b": (65, 4)}
    assert unroll.first_nan is None


def test_an_evaluation_has_the_last_info_even_of_an_episode_that_it_cuts():
    score = evaluate(Unroll(dataclasses.replace(JOB, is_eval=True, unroll=1)), max_steps=2)
    assert score.info["won/b"].tolist() == [0, 11, 21, 31] and "map" not in score.info


@pytest.mark.parametrize(
    ("params", "where"),
    [
        ({"reward": 1, "x": 2}, "the reward is NaN at step 1 of lane 2"),
        ({"x": 0, "reward": 1}, "obs.x is NaN at step 1 of lane 2"),
        ({"half": 2}, "the final obs.half is NaN at step 2 of lane 2"),
    ],
)
def test_the_first_nan_is_placed(unroll, params, where):
    unroll.first_nan = None
    unroll.set_env_params(encode_params(make().params | params))
    unroll.start()
    for _ in range(2):
        unroll.fetch(unroll.dispatch())
    assert unroll.first_nan == f"{where} (worker 0, policy version 0)"
