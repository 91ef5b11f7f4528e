"""gymnax, through `reset_env` and `step_env`, which never reset by themselves."""

from __future__ import annotations

import inspect
from typing import Any

import gymnax
from gymnax.registration import _registry

from stepstream_workers.envs.environment import Environment, StepResult
from stepstream_workers.ids import check_kwargs
from stepstream_workers.suites.adapter import (
    SuiteConfig,
    adapt,
    check_name,
    field_names,
    pop_limit,
    with_fields,
)

REFUSED = {"MNISTBandit-bsuite": "it downloads MNIST"}


def names() -> list[str]:
    return [name for name in gymnax.registered_envs if name not in REFUSED]


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes the constructor's arguments and the fields of the environment's EnvParams."""
    id = check_name("gymnax", name, names(), REFUSED)
    limit = pop_limit(id, kwargs, "max_steps_in_episode")
    arguments = list(inspect.signature(_registry[name]).parameters)
    env, params = gymnax.make(name, **{key: kwargs.pop(key) for key in arguments if key in kwargs})
    check_kwargs(id, kwargs, ["max_steps", *arguments, *field_names(params)])
    params = with_fields(id, params, kwargs)

    def reset(key: Any, params: Any, config: SuiteConfig) -> Any:
        return env.reset_env(key, params.replace(max_steps_in_episode=config.max_steps))

    def step(key: Any, state: Any, action: Any, params: Any, config: SuiteConfig) -> StepResult:
        params = params.replace(max_steps_in_episode=config.max_steps)
        obs, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return obs, state, reward, terminated, {}

    config = SuiteConfig(limit or int(params.max_steps_in_episode))
    return adapt(config, params.replace(max_steps_in_episode=None), env.action_space(params), reset, step)
