"""Myriad, whose protocol is ours. Its one `done` is taken apart by stepping under a later time limit."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import myriad.envs

from stepstream_workers.envs.drawing import find_state
from stepstream_workers.envs.environment import Environment
from stepstream_workers.envs.settings import with_max_steps
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.suites.adapter import Adapter, SuiteStep
from stepstream_workers.suites.arguments import check_name, field_names, pop_limit
from stepstream_workers.suites.layers import package_of


def names() -> list[str]:
    return list(myriad.envs.list_envs())


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes what Myriad's `make_env` takes, but refuses the unknown kwargs that it would ignore."""
    id = check_name("myriad", name, names())
    limit = pop_limit(id, kwargs)
    env = myriad.envs.make_env(name, **kwargs)
    check_kwargs(id, kwargs, ["config", "params", *_settings(env.config), *_settings(env.params)])
    return MyriadAdapter(env).environment(limit)


def adapt(env: Any, params: Any) -> Environment:
    return MyriadAdapter(env, params).environment()


class MyriadAdapter(Adapter):
    """Myriad's wrappers are functions that return another of its environments, so there are no layers."""

    suite, n_arguments = "myriad", (3, 5)

    def __init__(self, env: Any, params: Any = None) -> None:
        super().__init__(env, params)
        self.config, self.params = env.config, env.params if params is None else params

    def environment(self, max_steps: int | None = None) -> Environment:
        if max_steps is not None:
            self.config = with_max_steps(self.config, max_steps)
        self.action_space = self.bare.get_action_space(self.config)
        sample = getattr(self.bare, "sample_params_fn", None)
        return super().environment()._replace(get_obs_shape=self.bare.get_obs_shape, sample_params_fn=sample)

    def _reset(self, env: Any, key: Any, params: Any, config: Any) -> tuple[Any, Any]:
        obs, state = env.reset(key, params, config)
        return obs, state

    def _step(self, env: Any, key: Any, state: Any, action: Any, params: Any, config: Any) -> SuiteStep:
        return SuiteStep(*env.step(key, state, action, params, with_max_steps(config, config.max_steps + 1)))

    def _offer(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """All of it is stored, as for any environment of this protocol."""
        return dict(info)

    def _can_render(self) -> bool:
        return self._rendering() is not None

    def _render(self, state: Any, params: Any, config: Any) -> Any:
        rendering = self._rendering()
        return rendering.render_frame(find_state(state, rendering.ControlTaskState), config)

    def _rendering(self) -> Any:
        """The module that draws this task's states. What Myriad registers takes an observation."""
        for info in map(myriad.envs.get_env_info, myriad.envs.list_envs()):
            if info.config_cls is type(self.config) and package_of(info.render_frame_fn) == "myriad":
                return sys.modules[info.render_frame_fn.__module__]
        return None


def _settings(record: Any) -> list[str]:
    """The names of the innermost fields of nested dataclasses."""
    found = []
    for name in field_names(record) if dataclasses.is_dataclass(record) else ():
        value = getattr(record, name)
        found += _settings(value) if dataclasses.is_dataclass(value) else [name]
    return found
