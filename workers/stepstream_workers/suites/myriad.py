"""Myriad, whose protocol is ours. Its one `done` is taken apart by stepping under a later time limit."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax
import myriad.envs
import numpy as np
from myriad.envs.environment import Environment as MyriadEnvironment

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, EnvState, Observation
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.versions import package_of
from stepstream_workers.protocol.environment import Environment, find_state
from stepstream_workers.protocol.settings import field_names, with_max_steps
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep, one_step_later
from stepstream_workers.suites.arguments import check_name, pop_limit


def names() -> list[str]:
    return list(myriad.envs.list_envs())


def make(name: str, /, **kwargs: object) -> Environment:
    """The environment of that name. It takes what Myriad's `make_env` does, and refuses what that ignores."""
    id = check_name("myriad", name, names())
    limit = pop_limit(id, kwargs)
    env = myriad.envs.make_env(name, **kwargs)
    check_kwargs(id, kwargs, ["config", "params", *_settings(env.config), *_settings(env.params)])
    return MyriadAdapter(env).environment(limit)


class MyriadAdapter(Adapter[MyriadEnvironment]):
    """Myriad's adapter, with Myriad's own config. Its wrappers are functions, so there are no layers."""

    suite, n_arguments = "myriad", (3, 5)

    def __init__(self, env: MyriadEnvironment, params: EnvParams = None) -> None:
        super().__init__(env, params)
        self.config, self.params = env.config, env.params if params is None else params

    def environment(self, max_steps: int | None = None) -> Environment:
        if max_steps is not None:
            self.config = with_max_steps(self.config, max_steps)
        self.can_render = self._rendering() is not None
        self.action_space = self.bare.get_action_space(self.config)
        sample = getattr(self.bare, "sample_params_fn", None)
        return super().environment()._replace(get_obs_shape=self.bare.get_obs_shape, sample_params_fn=sample)

    def _reset(
        self, env: MyriadEnvironment, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, EnvState]:
        obs, state = env.reset(key, params, config)
        return obs, state

    def _step(
        self,
        env: MyriadEnvironment,
        key: jax.Array,
        state: EnvState,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        return SuiteStep(*env.step(key, state, action, params, one_step_later(config)))

    def _offer(self, info: Mapping[str, Tree]) -> dict[str, Tree]:
        """The whole info, which is all stored, as for any environment of this protocol."""
        return dict(info)

    def _render(self, state: EnvState, params: EnvParams, config: SuiteConfig) -> Array:
        rendering = self._rendering()
        return np.asarray(rendering.render_frame(find_state(state, rendering.ControlTaskState), config))

    def _rendering(self) -> Any:
        """The module that draws this task's states. What Myriad registers takes an observation."""
        for info in map(myriad.envs.get_env_info, myriad.envs.list_envs()):
            if info.config_cls is type(self.config) and package_of(info.render_frame_fn) == "myriad":
                return sys.modules[info.render_frame_fn.__module__]
        return None


def _settings(record: object) -> list[str]:
    """The names of the innermost fields of nested dataclasses."""
    found = []
    for name in field_names(record):
        value = getattr(record, name)
        found += _settings(value) if dataclasses.is_dataclass(value) else [name]
    return found
