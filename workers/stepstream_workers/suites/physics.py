"""What Brax and MuJoCo Playground share: their states, Brax's EpisodeWrapper, and physical params."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from brax import envs
from brax.envs.wrappers import training

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, Observation
from stepstream_proto.spaces import Box
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.settings import time_limit
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep
from stepstream_workers.suites.layers import Layer, put_together

DEFAULT_EPISODE_LENGTH = 1000
"""That of `brax.envs.create` and of `wrap_for_brax_training`."""
_EPISODE_BOOKKEEPING = "steps", "truncation", "episode_done"


class PhysicsAdapter(Adapter[envs.Env]):
    """The adapter of a simulator. It has params only on request, since constants compile to other code."""

    n_arguments, batching = (1, 2), (training.VmapWrapper,)

    def __init__(self, env: envs.Env, params: EnvParams = None) -> None:
        super().__init__(env, params)
        timers = [layer.attributes for layer in self.layers if _is_timer(layer)]
        if len(timers) > 1:
            raise JobError(
                "there are two EpisodeWrappers (brax.envs.create and wrap_for_brax_training each add one); "
                "leave one out"
            )
        self._has_timer = bool(timers)
        settings = timers[0] if timers else self._settings()
        self._repeat = self._count(settings, "action_repeat", 1)
        length = self._count(settings, "episode_length", DEFAULT_EPISODE_LENGTH)
        self.config = SuiteConfig(time_limit(type(self.bare).__name__, math.ceil(length / self._repeat)))
        self.action_space = Box(-1, 1, (self.env.action_size,))

    @abc.abstractmethod
    def _with_params(self, params: EnvParams) -> envs.Env | None:
        """A copy of the bare environment with that physics. None for no params, or for a wrapper's."""

    def _settings(self) -> Mapping[str, float]:
        """Those of the bare environment, which count where there is no EpisodeWrapper."""
        return {}

    def _count(self, settings: Mapping[str, float], name: str, default: int) -> int:
        value = settings.get(name, default)
        if not value >= 1 or value % 1:
            task = type(self.bare).__name__
            raise JobError(f"{task}: {name}={value!r} is no count; give a whole number, 1 or more")
        return int(value)

    def _layers(self, max_steps: int | None) -> list[Layer]:
        limit = {"episode_length": max_steps * self._repeat} if max_steps else {}
        return [
            one._replace(attributes=one.attributes | limit) if _is_timer(one) else one for one in self.layers
        ]

    def _running(self, params: EnvParams, config: SuiteConfig) -> envs.Env:
        if (bare := self._with_params(params)) is None:
            return super()._running(params, config)
        return put_together(bare, self._layers(config.max_steps))

    def _reset(
        self, env: envs.Env, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, envs.State]:
        state = env.reset(key)
        return state.obs, state

    def _step(
        self,
        env: envs.Env,
        key: jax.Array,
        state: envs.State,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        """One step. Its info is the metrics, and the scalars in `state.info`."""
        state = self._stepped(env, state, action)
        numbers = {name: value for name, value in state.info.items() if getattr(value, "shape", None) == ()}
        info = {name: numbers[name] for name in numbers if name not in _EPISODE_BOOKKEEPING} | state.metrics
        truncated = jnp.asarray(self._has_timer and state.info.get("truncation", False), bool)
        return SuiteStep(state.obs, state, state.reward, (state.done != 0) & ~truncated, info, truncated)

    def _stepped(self, env: envs.Env, state: envs.State, action: Action) -> envs.State:
        return env.step(state, action)


def filled(suite: str, fields: Mapping[str, Array], changes: Mapping[str, object]) -> dict[str, Array]:
    """A user's `changes`, in the shapes and dtypes of the model's `fields`. A number fills a whole field."""
    check_kwargs(f"{suite}'s params", changes, fields)
    arrays = {}
    for name, value in changes.items():
        own = fields[name]
        try:
            arrays[name] = np.broadcast_to(np.asarray(value, own.dtype), own.shape)
        except (TypeError, ValueError):
            raise JobError(
                f"{suite}'s {name} is {value!r}; give one number, or an array of shape {own.shape}"
            ) from None
    return arrays


def _is_timer(layer: Layer) -> bool:
    return issubclass(layer.cls, training.EpisodeWrapper)
