"""XLand-MiniGrid, without its auto-reset wrappers."""

from __future__ import annotations

from typing import Any

import xminigrid

from stepstream_proto.spaces import Discrete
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


def names() -> list[str]:
    return list(xminigrid.registered_environments())


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes the fields of the environment's EnvParams, such as `view_size` or `ruleset`."""
    id = check_name("xminigrid", name, names())
    limit = pop_limit(id, kwargs)
    env, params = xminigrid.make(name)
    check_kwargs(id, kwargs, field_names(params))
    params = with_fields(id, params, kwargs)

    def reset(key: Any, params: Any, config: SuiteConfig) -> tuple[Any, Any]:
        timestep = env.reset(params.replace(max_steps=config.max_steps), key)
        return timestep.observation, timestep.replace(observation=None)

    def step(key: Any, timestep: Any, action: Any, params: Any, config: SuiteConfig) -> StepResult:
        timestep = env.step(params.replace(max_steps=config.max_steps), timestep, action)
        terminated = timestep.discount == 0
        return timestep.observation, timestep.replace(observation=None), timestep.reward, terminated, {}

    config = SuiteConfig(limit or params.max_steps)
    return adapt(config, params.replace(max_steps=None), Discrete(env.num_actions(params)), reset, step)
