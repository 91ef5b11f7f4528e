"""An Equinox module's Python numbers stay traced, and so can be published, unless it needs their values."""

from typing import Any

import jax.numpy as jnp
import pytest

from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.envs import make_env
from stepstream_workers.loading.job import Job
from stepstream_workers.policy import Policy

eqx = pytest.importorskip("equinox")


class Numbers(eqx.Module):
    level: int = 1
    epsilon: float = 0.1
    inner: Any = None


@pytest.mark.parametrize(
    ("use", "static"),
    [
        (lambda net, obs: obs * net.level * net.epsilon, {}),
        (lambda net, obs: obs[: net.level] * net.epsilon, {"level": "1"}),
        (lambda net, obs: obs if net.epsilon else -obs, {"level": "1", "epsilon": "0.1"}),
    ],
)
def test_only_what_cannot_be_traced_is_static(use, static):
    policy = Policy(lambda net, key, obs, state, ctx: (jnp.argmax(use(net, obs)), state, {}), Numbers())
    assert LaneRules(Job(policy=lambda env, key: policy)).static_weights() == static


def test_an_environments_are_always_traced():
    inner = make_env()
    env = inner._replace(
        params=Numbers(inner=inner.params),
        step=lambda key, state, action, params, config: inner.step(key, state, action, params.inner, config),
    )
    assert LaneRules(Job(lambda: env)).static_env_params() == {}
