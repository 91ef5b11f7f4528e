"""gymnax, through `reset_env` and `step_env`, which never reset by themselves."""

from __future__ import annotations

import importlib.util
import inspect
from typing import Any

import gymnax
from gymnax.environments.environment import Environment as GymnaxEnvironment
from gymnax.registration import _registry

from stepstream_workers.envs.environment import Environment
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.arguments import check_name, field_names, pop_limit, with_fields
from stepstream_workers.suites.figures import figure_pixels
from stepstream_workers.suites.gymnax_like import GymnaxLikeAdapter

REFUSED = {"MNISTBandit-bsuite": "it downloads MNIST"}

_CLASSIC_CONTROL = "Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"
_MINATAR_INCHES = 3.2


def names() -> list[str]:
    return [name for name in gymnax.registered_envs if name not in REFUSED]


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes the constructor's arguments and the fields of the environment's EnvParams."""
    id = check_name("gymnax", name, names(), REFUSED)
    limit = pop_limit(id, kwargs, "max_steps_in_episode")
    arguments = list(inspect.signature(_registry[name]).parameters)
    env, params = gymnax.make(name, **{key: kwargs.pop(key) for key in arguments if key in kwargs})
    check_kwargs(id, kwargs, ["max_steps", *arguments, *field_names(params)])
    return GymnaxAdapter(env, with_fields(id, params, kwargs)).environment(limit)


def adapt(env: Any, params: Any) -> Environment:
    return GymnaxAdapter(env, params).environment()


class GymnaxAdapter(GymnaxLikeAdapter):
    suite, limit_field = "gymnax", "max_steps_in_episode"

    def _step_env(self, env: Any, key: Any, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
        obs, state, reward, terminated, info = env.step_env(key, state, action, params)
        truncated = self._is_truncated(state, params)
        info = {**info, "terminated": terminated, "truncated": truncated, "final_observation": obs}
        return obs, state, reward, terminated, truncated, info

    def _flags(self, state: Any, params: Any) -> tuple[Any, Any]:
        try:
            return self.bare.is_terminal(state, params), self._is_truncated(state, params)
        except NotImplementedError:
            raise JobError(
                "a wrapper returns one `done`, and drops the `terminated` and `truncated` in `info` that "
                "tell which kind of end it is; pass `info` on"
            ) from None

    def _is_truncated(self, state: Any, params: Any) -> Any:
        """Without wrappers to tell, or a rule of the environment's own, the adapter's count is enough."""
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

    def _can_render(self) -> bool:
        name = getattr(self.bare, "name", "")
        return hasattr(self.bare, "render") or name in _CLASSIC_CONTROL or name.endswith("-MinAtar")

    def _render(self, state: Any, params: Any, config: Any) -> Any:
        from gymnax.visualize import vis_gym, vis_minatar
        from matplotlib import figure, pyplot

        params = self._limited(params, config)
        env, state = self.bare, self._bare_state(state, params)
        if hasattr(env, "render"):
            drawn = env.render(state, params)
            if not isinstance(drawn, tuple):
                return drawn
            pyplot.close(drawn[0])
            return figure_pixels(drawn[0])
        if env.name in _CLASSIC_CONTROL:
            if importlib.util.find_spec("pygame") is None:
                raise JobError(f"gymnax draws {env.name} with pygame; run: pip install pygame")
            return vis_gym.render_gym_frame(env.name, state, params)
        square = figure.Figure((_MINATAR_INCHES, _MINATAR_INCHES))
        vis_minatar.init_minatar(square.add_axes((0, 0, 1, 1)), env, state, params)
        return figure_pixels(square)
