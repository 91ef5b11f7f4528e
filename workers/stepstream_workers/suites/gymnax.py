"""gymnax, through `reset_env` and `step_env`, which never reset by themselves."""

from __future__ import annotations

import importlib.util
import inspect

import gymnax
import jax
import numpy as np
from gymnax.environments.environment import Environment as GymnaxEnvironment
from gymnax.registration import _registry
from jax.typing import ArrayLike

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, EnvState
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.environment import Environment
from stepstream_workers.protocol.settings import field_names
from stepstream_workers.suites.adapter import SuiteConfig
from stepstream_workers.suites.arguments import check_name, pop_limit, with_fields
from stepstream_workers.suites.figures import figure_pixels
from stepstream_workers.suites.gymnax_like import GymnaxLike, GymnaxLikeAdapter

REFUSED = {"MNISTBandit-bsuite": "it downloads MNIST"}

_CLASSIC_CONTROL = "Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"


def names() -> list[str]:
    return [name for name in _registry if name not in REFUSED]


def make(name: str, /, **kwargs: object) -> Environment:
    """The environment of that name. It takes the constructor's arguments, and the fields of its EnvParams."""
    id = check_name("gymnax", name, names(), REFUSED)
    limit = pop_limit(id, kwargs, "max_steps_in_episode")
    arguments = list(inspect.signature(_registry[name]).parameters)
    env, params = gymnax.make(name, **{key: kwargs.pop(key) for key in arguments if key in kwargs})
    check_kwargs(id, kwargs, ["max_steps", *arguments, *field_names(params)])
    return GymnaxAdapter(env, with_fields(id, params, kwargs)).environment(limit)


class GymnaxAdapter(GymnaxLikeAdapter):
    """gymnax's adapter."""

    bare: GymnaxEnvironment
    suite, limit_field = "gymnax", "max_steps_in_episode"

    def _step_env(
        self, env: GymnaxLike, key: jax.Array, state: EnvState, action: Action, params: EnvParams
    ) -> tuple[Tree, ...]:
        obs, state, reward, terminated, info = env.step_env(key, state, action, params)
        truncated = self._is_truncated(state, params)
        info = {**info, "terminated": terminated, "truncated": truncated, "final_observation": obs}
        return obs, state, reward, terminated, truncated, info

    def _flags(self, state: EnvState, params: EnvParams) -> tuple[ArrayLike, ArrayLike]:
        try:
            return self.bare.is_terminal(state, params), self._is_truncated(state, params)
        except NotImplementedError:
            raise JobError(
                "a wrapper returns one `done`, and drops the `terminated` and `truncated` in `info` that "
                "tell which kind of end it is; pass `info` on"
            ) from None

    def _is_truncated(self, state: EnvState, params: EnvParams) -> Tree:
        """Whether gymnax truncates here. With no wrapper or rule of its own, our count is enough."""
        rule = getattr(type(self.bare), "is_truncated", GymnaxEnvironment.is_truncated)
        if not self.layers and rule is GymnaxEnvironment.is_truncated:
            return False
        return rule(self.bare, self._bare_state(state, params) if self._raw_layers else state, params)

    def _hint(self, error: Exception) -> str:
        if "values to unpack" in str(error):
            return (
                "gymnax's `step` returns (obs, state, reward, terminated, truncated, info). For a wrapper "
                "that expects one `done`, put gymnax.wrappers.LegacyStepAPIWrapper inside it."
            )
        return super()._hint(error)

    @property
    def can_render(self) -> bool:  # type: ignore[override]
        name = getattr(self.bare, "name", "")
        return hasattr(self.bare, "render") or name in _CLASSIC_CONTROL or name.endswith("-MinAtar")

    def _render(self, state: EnvState, params: EnvParams, config: SuiteConfig) -> Array:
        from gymnax.visualize import vis_gym, vis_minatar
        from matplotlib import figure

        params = self._limited(params, config)
        env, state = self.bare, self._bare_state(state, params)
        if hasattr(env, "render"):
            drawn = env.render(state, params)
            return figure_pixels(drawn[0], close=True) if isinstance(drawn, tuple) else np.asarray(drawn)
        if env.name in _CLASSIC_CONTROL:
            if importlib.util.find_spec("pygame") is None:
                raise JobError(f"gymnax draws {env.name} with pygame; run: pip install pygame")
            return np.asarray(vis_gym.render_gym_frame(env.name, state, params))
        square = figure.Figure(figsize=(3.2, 3.2))
        vis_minatar.init_minatar(square.add_axes((0, 0, 1, 1)), env, state, params)
        return figure_pixels(square)
