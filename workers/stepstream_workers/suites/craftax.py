"""Craftax without auto-reset. Its `done` includes the time limit, so it runs with none, and we count."""

from __future__ import annotations

import fcntl
import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import jax
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base.environment_bases import EnvironmentAutoReset
from jax.typing import ArrayLike

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, EnvState
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.protocol.environment import Environment
from stepstream_workers.protocol.settings import field_names
from stepstream_workers.suites.adapter import SuiteConfig
from stepstream_workers.suites.arguments import check_name, pop_limit, with_fields
from stepstream_workers.suites.gymnax_like import GymnaxLike, GymnaxLikeAdapter

_NO_LIMIT = 2**31 - 1
_SCORERS = {"craftax": "log_achievements_to_info", "craftax_classic": "compute_score"}


def names() -> list[str]:
    return [f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")]


def make(name: str, /, **kwargs: object) -> Environment:
    """The environment of that name. It takes the fields of the game's EnvParams and StaticEnvParams."""
    id = check_name("craftax", name, names())
    limit = pop_limit(id, kwargs, "max_timesteps")
    if "Pixels" in name:
        _load_textures("craftax_classic" if "Classic" in name else "craftax")
    env = make_craftax_env_from_name(name, auto_reset=False)
    check_kwargs(
        id, kwargs, ["max_steps", *field_names(env.default_params), *field_names(env.static_env_params)]
    )
    env = type(env)(with_fields(id, env.static_env_params, kwargs))
    return CraftaxAdapter(env, with_fields(id, env.default_params, kwargs)).environment(limit)


class CraftaxAdapter(GymnaxLikeAdapter):
    """Craftax's adapter. Its achievements are those so far, where Craftax's are 0 until its `done`."""

    suite, limit_field = "craftax", "max_timesteps"

    def __init__(self, env: GymnaxLike, params: EnvParams = None) -> None:
        super().__init__(env, params)
        modules = [cls.__module__.split(".") for cls in type(self.bare).__mro__]
        games = [path for path in modules if path[0] == "craftax" and path[1] in _SCORERS]
        self._game = games[0][1] if games else None  # None for another game on Craftax's base class
        self.can_render = bool(games)
        if games and "pixels" in games[0][-1]:
            _load_textures(games[0][1])

    def _step_env(
        self, env: GymnaxLike, key: jax.Array, state: EnvState, action: Action, params: EnvParams
    ) -> tuple[Tree, ...]:
        unlimited = params.replace(max_timesteps=_NO_LIMIT)
        obs, state, reward, terminated, info = env.step_env(key, state, action, unlimited)
        bare = self._bare_state(state, params) if self._raw_layers else state
        truncated = bare.timestep >= params.max_timesteps
        if self._game is not None:
            common = importlib.import_module(f"craftax.{self._game}.envs.common")
            info = info | getattr(common, _SCORERS[self._game])(bare, True)
        return (
            obs,
            state,
            reward,
            terminated | truncated,
            info | {"terminated": terminated, "truncated": truncated},
        )

    def _flags(self, state: EnvState, params: EnvParams) -> tuple[ArrayLike, ArrayLike]:
        terminated = self.bare.is_terminal(state, params.replace(max_timesteps=_NO_LIMIT))
        return terminated, state.timestep >= params.max_timesteps

    def _resets_itself(self) -> bool:
        return isinstance(self.bare, EnvironmentAutoReset)

    def _render(self, state: EnvState, params: EnvParams, config: SuiteConfig) -> Array:
        pixels = _renderer(self._game)(self._bare_state(state, self._limited(params, config)))
        return np.asarray(pixels).clip(0, 255).astype(np.uint8)


@functools.cache
def _renderer(game: str) -> Callable[[EnvState], jax.Array]:
    size = _load_textures(game).BLOCK_PIXEL_SIZE_IMG
    return jax.jit(importlib.import_module(f"craftax.{game}.renderer").make_craftax_pixel_renderer(size))


def _load_textures(game: str) -> ModuleType:
    """The game's constants, with textures loaded. A lock keeps workers from a half-written cache of them."""
    constants = importlib.import_module(f"craftax.{game}.constants")
    with open(str(constants.__file__), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        constants.load_all_textures()
    return constants
