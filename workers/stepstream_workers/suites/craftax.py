"""Craftax without auto-reset. Its `done` includes the time limit, so it runs with a limit one step later."""

from __future__ import annotations

import fcntl
import importlib
from typing import Any

from craftax.craftax_env import make_craftax_env_from_name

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
    return [f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")]


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes the fields of the game's EnvParams and StaticEnvParams."""
    id = check_name("craftax", name, names())
    limit = pop_limit(id, kwargs, "max_timesteps")
    env = make_craftax_env_from_name(name, auto_reset=False)
    check_kwargs(
        id, kwargs, ["max_steps", *field_names(env.default_params), *field_names(env.static_env_params)]
    )
    env = type(env)(with_fields(id, env.static_env_params, kwargs))
    params = with_fields(id, env.default_params, kwargs)
    if "Pixels" in name:
        _load_textures("craftax_classic" if "Classic" in name else "craftax")

    def reset(key: Any, params: Any, config: SuiteConfig) -> Any:
        return env.reset_env(key, params)

    def step(key: Any, state: Any, action: Any, params: Any, config: Any) -> StepResult:
        params = params.replace(max_timesteps=config.max_steps + 1)
        obs, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return obs, state, reward, terminated, {}

    config = SuiteConfig(limit or params.max_timesteps)
    return adapt(config, params.replace(max_timesteps=None), Discrete(env.num_actions), reset, step)


def _load_textures(game: str) -> None:
    """Craftax writes a cache on first use, which a second worker must not read half-written."""
    constants = importlib.import_module(f"craftax.{game}.constants")
    with open(str(constants.__file__), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        constants.load_all_textures()
