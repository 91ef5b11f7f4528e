"""Helpers for the tests of `adapt`."""

from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from stepstream_workers.loading.pytree_pickling import dumps

KEY = jax.random.PRNGKey(3)


class Steps(NamedTuple):
    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any


def step_keys(n):
    return jax.random.split(KEY, n)


def run(env, actions, params=None):
    """One reset, and a step for each action with no further reset."""
    params = env.params if params is None else params

    def step(state, given):
        obs, state, reward, _, info = env.step(given[0], state, given[1], params, env.config)
        return state, Steps(obs, reward, info.pop("terminated"), info.pop("truncated"), info)

    def episode():
        inputs = step_keys(len(actions)), np.asarray(actions)
        return jax.lax.scan(step, env.reset(KEY, params, env.config)[1], inputs)[1]

    return jax.tree.map(np.asarray, jax.jit(episode)())


def traced_info(env, action=0):
    def first_step():
        state = env.reset(KEY, env.params, env.config)[1]
        return env.step(KEY, state, action, env.params, env.config)[4]

    return set(jax.eval_shape(first_step)) - {"terminated", "truncated"}


def sent(env):
    """As a worker would receive it."""
    return cloudpickle.loads(dumps(env, cloudpickle.Pickler))


def ends(flags):
    """The step, counted from 1, at which a flag is first set."""
    return int(np.argmax(flags)) + 1 if flags.any() else None
