"""`check` on an environment's `merge_reset`, whose arguments are easily swapped."""

import jax
import jax.numpy as jnp
import pytest

import stepstream
import stepstream.pure
from stepstream.checking.report import CheckError
from stepstream.envs import Discrete, Environment


def reset(key, params, config):
    return jax.random.uniform(key, (1,)), {"t": 0}


def step(key, state, action, params, config):
    return jax.random.uniform(key, (1,)), {"t": state["t"] + 1}, 1.0, state["t"] == 3, {}


def check(merge):
    def merge_reset(done, fresh, state):
        return {"t": merge(done, fresh["t"], state["t"])}

    env = Environment(None, None, lambda _: Discrete(2), lambda _: (1,), reset, step, merge_reset=merge_reset)
    return stepstream.check({"env": lambda: env, "backend": "inline"}, steps=10, measure=False)


def test_a_merge_that_changes_a_running_episode_is_an_error():
    assert not check(jnp.where).errors
    with pytest.raises(CheckError, match=r"\[merge-reset\].*changes state\['t'\] where done is"):
        check(lambda done, fresh, state: jnp.where(done, state, fresh))


def test_a_merge_of_other_arguments_is_refused_by_name():
    env = Environment(None, None, lambda _: Discrete(2), lambda _: (1,), reset, step, merge_reset=lambda s: s)
    with pytest.raises(ValueError, match=r"merge_reset must take \(done, fresh, state\)"):
        stepstream.pure.Workers({"env": lambda: env})
