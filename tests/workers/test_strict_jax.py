"""A user's strict JAX settings, which must not trip over stepstream's own arithmetic."""

import jax
import numpy as np
import pytest

from stepstream import pure
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.loading.job import Job


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.mark.parametrize(("env", "reset"), [("cartpole-control", "ended"), ("catch-pixels", "all")])
def test_a_worker_promotes_no_rank(env, reset):
    source = Unroll(
        Job(env, envs=3, unroll=8, n_frames=2, max_episode_steps=4, reset=reset), packed=reset == "all"
    )
    assert source.fetch(source.dispatch()).sections["ends_before"][-1] == 6


def test_pure_workers_promote_no_rank():
    env = {"id": "pendulum-control", "randomize": True, "max_episode_steps": 4}
    workers = pure.Workers({"env": env, "workers": {"count": 2, "envs": 3, "unroll": 8}, "eval": {"envs": 2}})

    def everything(seed):
        state, _ = workers.unroll(workers.init(seed), None, reset=True)
        return workers.episodes(workers.rollout(state, None)[0]).lengths, workers.evaluate(None, seed).lengths

    assert [each.shape for each in jax.eval_shape(everything, np.int32(0))] == [(6,), (2,)]
