"""Brax, without its training wrappers, which would restart every episode from one cached state."""

from __future__ import annotations

import inspect
from typing import Any

import jax.numpy as jnp
from brax import envs, fluid

from stepstream_proto.spaces import Box
from stepstream_workers.envs.environment import Environment, StepResult
from stepstream_workers.ids import check_kwargs
from stepstream_workers.suites.adapter import SuiteConfig, adapt, check_name, pop_limit

DEFAULT_MAX_STEPS = 1000  # that of brax.envs.create

REFUSED: dict[str, str] = {}
if "a_min=" in inspect.getsource(fluid) and "a_min" not in inspect.signature(jnp.clip).parameters:
    REFUSED["swimmer"] = "Brax's fluid model calls jnp.clip(a_min=...), which this JAX no longer takes"


def names() -> list[str]:
    return [name for name in envs._envs if name not in REFUSED]


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes the constructor's arguments, such as `backend`."""
    id = check_name("brax", name, names(), REFUSED)
    limit = pop_limit(id, kwargs, "episode_length")
    parameters = inspect.signature(envs._envs[name]).parameters.values()
    arguments = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
    check_kwargs(id, kwargs, ["max_steps", "backend", "n_frames", "debug", *arguments])
    env = envs.get_environment(name, **kwargs)

    def reset(key: Any, params: None, config: SuiteConfig) -> tuple[Any, Any]:
        state = env.reset(key)
        return state.obs, state

    def step(key: Any, state: Any, action: Any, params: None, config: SuiteConfig) -> StepResult:
        state = env.step(state, action)
        return state.obs, state, state.reward, state.done, {}

    return adapt(SuiteConfig(limit or DEFAULT_MAX_STEPS), None, Box(-1, 1, (env.action_size,)), reset, step)
