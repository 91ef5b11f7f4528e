"""Myriad, whose protocol is ours. Its one `done` is taken apart by stepping under a later time limit."""

from __future__ import annotations

import dataclasses
from typing import Any

import myriad.envs

from stepstream_workers.envs.environment import Environment, StepResult
from stepstream_workers.envs.settings import with_max_steps
from stepstream_workers.ids import check_kwargs
from stepstream_workers.suites.adapter import adapt, check_name, field_names, pop_limit


def names() -> list[str]:
    return list(myriad.envs.list_envs())


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes what Myriad's `make_env` takes, but refuses the unknown kwargs that it would ignore."""
    id = check_name("myriad", name, names())
    limit = pop_limit(id, kwargs)
    env = myriad.envs.make_env(name, **kwargs)
    check_kwargs(id, kwargs, ["config", "params", *_settings(env.config), *_settings(env.params)])

    def step(key: Any, state: Any, action: Any, params: Any, config: Any) -> StepResult:
        result: StepResult = env.step(
            key, state, action, params, with_max_steps(config, config.max_steps + 1)
        )
        return result

    config = env.config if limit is None else with_max_steps(env.config, limit)
    adapted = adapt(config, env.params, env.get_action_space(config), env.reset, step)
    return adapted._replace(
        get_obs_shape=env.get_obs_shape, sample_params_fn=getattr(env, "sample_params_fn", None)
    )


def _settings(record: Any) -> list[str]:
    """The names of the innermost fields of nested dataclasses."""
    found = []
    for name in field_names(record) if dataclasses.is_dataclass(record) else ():
        value = getattr(record, name)
        found += _settings(value) if dataclasses.is_dataclass(value) else [name]
    return found
