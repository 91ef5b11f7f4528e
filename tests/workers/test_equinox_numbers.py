"""An Equinox module's Python ints and bools are compiled in. Its floats are traced, and can be published."""

from typing import Any

import jax.numpy as jnp
import pytest

from stepstream_proto.params import encode_params
from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs import make_env
from stepstream_workers.loading.job import Job
from stepstream_workers.policy import Policy
from stepstream_workers.stepping import take_step

eqx = pytest.importorskip("equinox")


class Numbers(eqx.Module):
    level: int = 1
    epsilon: float = 0.1
    inner: Any = None


def job(**changes):
    def act(net, key, obs, state, ctx):
        return jnp.argmax(obs[: net.level]), state, {"epsilon": net.epsilon}

    return Job(policy=lambda env, key: Policy(act, Numbers()), envs=1, unroll=1, **changes)


def test_an_int_may_be_a_size_and_a_float_may_be_published():
    unroll = Unroll(job())
    assert unroll.rules.static_weights() == {"level": "1"}
    unroll.set_weights(encode_params(Numbers(epsilon=0.5)), 1)
    assert take_step(unroll).extras["epsilon"] == 0.5


def test_a_file_of_weights_with_another_int_is_refused():
    assert LaneRules(job(weights=encode_params(Numbers(epsilon=0.5)).tobytes())).weights.epsilon == 0.5
    with pytest.raises(ValueError, match=r"policy\.weights differ at level, which is static: got 2"):
        LaneRules(job(weights=encode_params(Numbers(level=2)).tobytes()))


def test_an_environments_are_always_traced():
    inner = make_env()
    env = inner._replace(
        params=Numbers(inner=inner.params),
        step=lambda key, state, action, params, config: inner.step(key, state, action, params.inner, config),
    )
    assert LaneRules(Job(lambda: env)).static_env_params() == {}
