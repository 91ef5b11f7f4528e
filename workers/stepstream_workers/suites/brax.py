"""Brax, without its auto-reset wrapper, which would restart every episode from one cached state."""

from __future__ import annotations

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from brax import base, envs, fluid
from brax.envs.wrappers import training

from stepstream_proto.spaces import Box
from stepstream_workers.envs.drawing import find_state
from stepstream_workers.envs.environment import Environment
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites import brax_physics
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep
from stepstream_workers.suites.arguments import check_name, pop_limit
from stepstream_workers.suites.brax_episodes import episode_limit, step_of, with_episode_limit
from stepstream_workers.suites.brax_physics import BraxParams
from stepstream_workers.suites.layers import Layer, copy_with, put_together
from stepstream_workers.suites.mujoco_pictures import draw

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
    return BraxAdapter(envs.get_environment(name, **kwargs)).environment(limit)


def adapt(env: Any, params: Any) -> Environment:
    return BraxAdapter(env, params).environment()


class BraxAdapter(Adapter):
    """It has params only where they are asked for, since a system of constants compiles to other code."""

    suite, n_arguments = "brax", (1, 2)
    resetting, batching = (training.AutoResetWrapper,), (training.VmapWrapper,)

    def __init__(self, env: Any, params: Any = None) -> None:
        super().__init__(env, params)
        if any(issubclass(layer.cls, training.DomainRandomizationVmapWrapper) for layer in self.layers):
            raise JobError(
                "the wrapper DomainRandomizationVmapWrapper batches the environment; leave it out, "
                "and set env.randomize to true, or to a function (key, params) -> params"
            )
        limit = episode_limit(self.layers)
        self._has_timer = limit is not None
        self.config = SuiteConfig(limit or DEFAULT_MAX_STEPS)
        self.action_space = Box(-1, 1, (self.env.action_size,))
        has_system = isinstance(getattr(self.bare, "sys", None), base.System)
        self._physics = brax_physics.params_of(self.bare.sys) if has_system else None
        if self._physics is None:
            self._refuse_params()
        elif params is not None:
            self.params = brax_physics.with_changes(self._physics, params)

    def environment(self, max_steps: int | None = None) -> Environment:
        env = super().environment(max_steps)
        if self._physics is None:
            return env
        return env._replace(sample_params_fn=brax_physics.sample_params, optional_params=self._physics)

    def _layers(self, max_steps: Any) -> list[Layer]:
        return with_episode_limit(self.layers, max_steps)

    def _running(self, params: Any, config: Any) -> Any:
        if not isinstance(params, BraxParams):  # None, or the params of a wrapper that passes them on
            return super()._running(params, config)
        system = brax_physics.system_with(self.bare.sys, params, self.bare.backend)
        return put_together(copy_with(self.bare, sys=system), self._layers(config.max_steps))

    def _reset(self, env: Any, key: Any, params: Any, config: Any) -> tuple[Any, Any]:
        state = env.reset(key)
        return state.obs, state

    def _step(self, env: Any, key: Any, state: Any, action: Any, params: Any, config: Any) -> SuiteStep:
        return step_of(env.step(state, action), self._has_timer)

    def _can_render(self) -> bool:
        render = getattr(type(self.bare), "render", None)
        return self._physics is not None if render is envs.PipelineEnv.render else render is not None

    def _render(self, state: Any, params: Any, config: Any) -> Any:
        pose = jax.device_get(find_state(state, envs.State).pipeline_state)
        if type(self.bare).render is not envs.PipelineEnv.render:
            return self.bare.render([pose])[0]
        return draw(self.bare.sys.mj_model, pose.q, pose.qd, pose)
