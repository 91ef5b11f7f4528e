"""`Environment.merge_reset`, with a state that has a buffer for all lanes, as a simulator's may."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import batching

import stepstream
from stepstream import pure
from stepstream.envs import Discrete, Environment, make_frame_stack_env
from stepstream_workers.keys import Purpose, lane_keys

LANES, UNROLL, SEED = 4, 8, 1
SIZES = {"count": 1, "envs": LANES, "unroll": UNROLL, "gpus": 0}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    left: Any
    """The steps to the episode's end."""
    clock: Any
    """`int32[3]` for all lanes: multiples of the steps since the run began. `vmap` leaves it alone."""
    shape = property(lambda self: self.left.shape)


batching.register_vmappable(
    State,
    int,
    int,
    lambda to_element, _, state, axis: State(to_element(state.left, axis), state.clock),
    lambda from_element, size, state, axis: State(from_element(size, state.left, axis), state.clock),
    None,
)


def observe(state):
    return jnp.float32(jnp.stack([state.left, state.clock[2]]))


def reset(key, params, config):
    state = State(jax.random.randint(key, (), 2, 6), jnp.zeros(3, np.int32))
    return observe(state), state


def step(key, state, action, params, config):
    state = State(state.left - 1, state.clock + np.arange(3, dtype=np.int32))
    return observe(state), state, jnp.float32(1), state.left == 0, {}


def merge_reset(done, fresh, state):
    return State(jnp.where(done, fresh.left, state.left), state.clock)


def make():
    return Environment(
        None, None, lambda _: Discrete(2), lambda _: (2,), reset, step, merge_reset=merge_reset
    )


def counting(env):
    """A wrapper with a state of its own, whose reward is the episode's length so far."""

    def reset(*arguments):
        obs, state = env.reset(*arguments)
        return obs, {"inner": state, "count": jnp.float32(0)}

    def step(key, state, *arguments):
        obs, inner, _, done, info = env.step(key, state["inner"], *arguments)
        return obs, {"inner": inner, "count": state["count"] + 1}, state["count"] + 1, done, info

    return Environment(*env[:4], reset, step)


def assert_merged(rollouts, seed=SEED):
    """Each end is followed by a fresh draw, and no reset stops the shared clock."""
    steps = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(each.transitions for each in rollouts))
    left, length = np.zeros(LANES), np.zeros(LANES)
    for t, next_obs in enumerate(steps.next_obs):
        keys = lane_keys(seed, 0, t, LANES, Purpose.RESET)
        drawn = jax.vmap(lambda key: jax.random.randint(key, (), 2, 6))(keys)
        left, length = np.where(left == 0, drawn, left) - 1, np.where(left == 0, 0, length) + 1
        np.testing.assert_array_equal(next_obs[:, -2:], np.stack([left, np.full(LANES, 2 * t + 2)], axis=1))
        np.testing.assert_array_equal(steps.is_terminated[t], left == 0)
        np.testing.assert_array_equal(steps.reward[t], length)


CONFIG = {"seed": SEED, "env": {"id": make, "wrappers": [counting]}, "workers": SIZES, "frame_stack": 2}


@pytest.mark.parametrize("mode", ["ended", "all"])
def test_a_service_merges_resets_through_wrappers_and_across_a_checkpoint(mode, tmp_path):
    lock_step = {"replay.mode": "queue", "workers.max_policy_lag": 0, "workers.reset": mode}
    rollouts = []
    for _ in range(2):
        with stepstream.start(
            CONFIG, lock_step | {"backend": "inline", "checkpoint": tmp_path}, resume=True
        ) as run:
            rollouts += itertools.islice(run.rollouts(), 1)
            run.publish(run.params())
            run.checkpoint()
    assert_merged(rollouts)


def test_pure_workers_merge_resets_under_a_vmap_of_seeds():
    workers = pure.Workers(CONFIG)
    both = jax.vmap(lambda seed: workers.rollout(workers.init(seed), None)[1])(np.arange(2))
    for seed in range(2):
        assert_merged([jax.tree.map(lambda leaf, seed=seed: leaf[seed], both)], seed)
    score = workers.evaluate(None)
    np.testing.assert_array_equal(score.returns, score.lengths * (score.lengths + 1) / 2)


def test_check_passes_it_under_a_stack_of_its_own():
    config = {"env": lambda: make_frame_stack_env(make(), 2), "backend": "inline"}
    assert stepstream.check(config, measure=False).findings == []


def test_what_cannot_work_is_refused_by_name():
    def refused(env, message, **settings):
        with pytest.raises(ValueError, match=message):
            pure.Workers({"env": {"id": lambda: env} | settings, "workers": SIZES}).evaluate(None)

    refused(make()._replace(merge_reset=None), r"lanes share its state\.clock, so it needs a merge_reset")
    refused(make()._replace(merge_reset=lambda *_: 0.0), "from env.merge_reset; they must agree")

    def twice(env):
        return env._replace(reset=lambda *arguments: (reset(*arguments)[0], [reset(*arguments)[1]] * 2))

    refused(make(), "a merge_reset of its own", wrappers=[twice])
