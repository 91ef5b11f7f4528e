"""An episode's length and return stay right however long it runs, and across a resume."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stepstream.replay.store.memory import Memory
from stepstream.replay.store.ring import Ring
from stepstream_proto.spaces import Discrete
from stepstream_workers.compiled import totals
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs import Environment
from stepstream_workers.loading.job import Job
from stepstream_workers.policy import Policy

OBS = np.zeros(1, np.float32)


@jax.jit
def summed(rewards):
    def add(carry, reward):
        length = totals.count_step(carry[2])
        return (*totals.add_reward(carry[0], carry[1], reward, length), length), None

    return jax.lax.scan(add, (jnp.float32(0), jnp.float32(0), jnp.int32(0)), rewards)[0]


def test_a_return_does_not_stick_or_drift():
    assert summed(np.ones(2**24 + 1000, np.float32))[0] == 2**24 + 1000
    assert summed(np.full(10**6, 0.1, np.float32))[0] == pytest.approx(1e5, rel=1e-6)
    assert summed(np.float32([2**24, 1, -(2**24), 1]))[0] == 2
    assert summed(np.float32([1, np.inf, 1]))[0] == np.inf


def test_an_ordinary_return_is_the_plain_sum_that_stored_states_hold():
    rewards = np.random.default_rng(0).normal(size=totals.PLAIN_STEPS).astype(np.float32)
    total, error, _ = summed(rewards)
    assert (total, error) == (np.cumsum(rewards)[-1], 0)


def jackpot(share=1, **changes):
    """The first reward is 2**24 and the others 1, times `share`, in episodes of 11 steps."""

    def step(key, t, action, params, config):
        return OBS, t + 1, jnp.where(t == 0, 2.0**24, 1.0) * share, t == 10, {}

    def act(params, key, obs, state, ctx):
        return 0, state, {"is_first": ctx.is_first}

    env = Environment(
        SimpleNamespace(), None, lambda _: Discrete(2), lambda _: (1,), lambda *_: (OBS, 0), step
    )
    return Job(env=lambda: env, policy=lambda *_: Policy(act), envs=2, **changes)


@pytest.mark.parametrize(
    ("packed", "share"), [(False, np.float32(1)), (True, np.float32(1)), (True, np.float32([1, -1, 0]))]
)
def test_the_rounding_error_goes_through_the_ring_and_a_resume(packed, share):
    unroll = Unroll(jackpot(share, unroll=1), packed=packed)
    ring, sizes = Ring(unroll.layout, unroll.state_bytes, {0: 2}, lambda size: Memory.create(size, None)), []
    for _ in range(11):
        ring.write(chunk := unroll.fetch(unroll.dispatch()))
        sizes.append(len(ring.state(0).data) - unroll.state_bytes)
        unroll.start()
        unroll.resume(ring.state(0))
    assert (
        unroll.layout.ends.read(chunk.sections).episode_return.tolist()
        == [((2**24 + 10) * share).tolist()] * 2
    )
    assert sizes == [0, 2 * share.nbytes] * 5 + [0]


@pytest.mark.parametrize(("limit", "last"), [(None, 10), (totals.MAX_LENGTH, 1)])
def test_a_length_stops_and_never_looks_like_a_start(limit, last):
    unroll = Unroll(jackpot(unroll=11, max_episode_steps=limit))
    unroll.start()
    lengths = jnp.array([totals.MAX_LENGTH - 2, -2], np.int32)  # the second has overflowed in a stored state
    unroll._lanes = unroll._lanes._replace(agent=unroll._lanes.agent._replace(length=lengths))
    sections = unroll.fetch(unroll.dispatch()).sections
    assert unroll.layout.ends.read(sections).length.tolist() == [totals.MAX_LENGTH] * 2
    is_first = unroll.layout.steps.read(sections).extras["is_first"][:, :11]
    assert not is_first[0, : last + 1].any() and is_first[0].sum() == bool(limit)
    assert is_first[1].sum() == bool(limit)
