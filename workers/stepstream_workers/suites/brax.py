"""Brax, without its auto-reset wrapper, which would restart every episode from one cached state."""

from __future__ import annotations

import functools
import inspect
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from brax import base, envs, fluid
from brax.envs.wrappers import training

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import EnvParams, EnvState
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.protocol.environment import Environment, find_state
from stepstream_workers.protocol.settings import scaled
from stepstream_workers.suites import brax_physics
from stepstream_workers.suites.adapter import SuiteConfig
from stepstream_workers.suites.arguments import check_name, pop_limit
from stepstream_workers.suites.brax_physics import BraxParams
from stepstream_workers.suites.layers import copy_with
from stepstream_workers.suites.mujoco_pictures import draw
from stepstream_workers.suites.physics import PhysicsAdapter

REFUSED: dict[str, str] = {}
if "a_min=" in inspect.getsource(fluid) and "a_min" not in inspect.signature(jnp.clip).parameters:
    REFUSED["swimmer"] = "Brax's fluid model calls jnp.clip(a_min=...), which this JAX no longer takes"


def names() -> list[str]:
    return [name for name in envs._envs if name not in REFUSED]


def make(name: str, /, **kwargs: object) -> Environment:
    """The environment of that name. It takes the constructor's arguments, such as `backend`."""
    id = check_name("brax", name, names(), REFUSED)
    limit = pop_limit(id, kwargs, "episode_length")
    parameters = inspect.signature(envs._envs[name]).parameters.values()
    arguments = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
    check_kwargs(id, kwargs, ["max_steps", "backend", "n_frames", "debug", *arguments])
    return BraxAdapter(envs.get_environment(name, **kwargs)).environment(limit)


class BraxAdapter(PhysicsAdapter):
    """Brax's adapter. Its params are a BraxParams."""

    suite, resetting = "brax", (training.AutoResetWrapper,)
    refused: ClassVar = {
        "DomainRandomizationVmapWrapper": "set env.randomize to true, or a function (key, params) -> params"
    }

    def __init__(self, env: envs.Env, params: EnvParams = None) -> None:
        super().__init__(env, params)
        has_system = isinstance(getattr(self.bare, "sys", None), base.System)
        self._physics = brax_physics.params_of(self.bare.sys) if has_system else None
        render = getattr(type(self.bare), "render", None)
        self.can_render = has_system if render is envs.PipelineEnv.render else render is not None
        if self._physics is None:
            self._refuse_params()
        elif params is not None:
            self.params = brax_physics.with_changes(self._physics, params, self.bare.backend)

    def environment(self, max_steps: int | None = None) -> Environment:
        env = super().environment(max_steps)
        if self._physics is None:
            return env
        return env._replace(
            sample_params_fn=functools.partial(scaled, names=("mass", "friction", "gear")),
            optional_params=self._physics,
        )

    def _with_params(self, params: EnvParams) -> envs.Env | None:
        if not isinstance(params, BraxParams):
            return None
        return copy_with(self.bare, sys=brax_physics.system_with(self.bare.sys, params, self.bare.backend))

    def _render(self, state: EnvState, params: EnvParams, config: SuiteConfig) -> Array:
        pose = jax.device_get(find_state(state, envs.State).pipeline_state)
        if type(self.bare).render is not envs.PipelineEnv.render:
            return np.asarray(self.bare.render([pose])[0])
        return draw(self.bare.sys.mj_model, pose.q, pose.qd, pose)
