"""What gymnax and Craftax share: `reset_env` and `step_env`, and wrappers of `reset` and `step`."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stepstream_proto.pytrees import Action, EnvParams, EnvState, Observation
from stepstream_proto.spaces import Space
from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.settings import time_limit
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep, bare_state
from stepstream_workers.suites.layers import Layer, Proxy, put_together

_PUBLIC, _RAW = ("reset", "step"), ("reset_env", "step_env")
_RESTARTING = "the wrappers, around a core that resets"
_RESET_STREAM = 0x5EED
"""Folded into a step's key for a reset. It is far from the numbers that `split` would use."""


class GymnaxLike(Protocol):
    """What is used of an environment of gymnax's or Craftax's."""

    default_params: EnvParams
    action_space: Callable[[EnvParams], Space]
    reset: Callable[[jax.Array, EnvParams], tuple[Observation, EnvState]]
    reset_env: Callable[[jax.Array, EnvParams], tuple[Observation, EnvState]]
    step: Callable[[jax.Array, EnvState, Action, EnvParams], tuple[Tree, ...]]
    step_env: Callable[[jax.Array, EnvState, Action, EnvParams], tuple[Tree, ...]]
    is_terminal: Callable[[EnvState, EnvParams], jax.Array]


@dataclass(eq=False)
class _Core(Proxy):
    """A bare environment with another `step`: `(env, key, state, action, params) -> the suite's result`."""

    _own_step: Callable[..., tuple[Tree, ...]]

    def reset(self, key: jax.Array, params: EnvParams = None) -> Tree:
        return self.reset_env(key, self.default_params if params is None else params)

    def step(
        self, key: jax.Array, state: EnvState, action: Action, params: EnvParams = None
    ) -> tuple[Tree, ...]:
        return self._own_step(
            self._target, key, state, action, self.default_params if params is None else params
        )


class GymnaxLikeAdapter(Adapter[GymnaxLike]):
    """The adapter of either suite. Its params are the suite's own, less the time limit, which is static."""

    n_arguments = 2, 4
    limit_field: ClassVar[str]
    """The field of the suite's params that holds the time limit."""
    _changes_flags = False
    """Whether some wrapper returns other flags than it is given."""

    def __init__(self, env: GymnaxLike, params: EnvParams = None) -> None:
        super().__init__(env, params)
        self._refuse_overrides(*_PUBLIC, instead="`reset_env` and `step_env`")
        self._fold_raw_wrappers()
        own = self.env.default_params if params is None else params
        if self.limit_field not in getattr(own, "__dataclass_fields__", ()):
            raise JobError(
                f"params is a {type(own).__name__}, not {self.suite}'s EnvParams; "
                "pass env.default_params, changed with .replace(...)"
            )
        limit = np.asarray(getattr(own, self.limit_field)).item()
        self.config = SuiteConfig(time_limit(type(self.bare).__name__, limit))
        self.params = own.replace(**{self.limit_field: None})
        self.action_space = self.env.action_space(own)

    @abc.abstractmethod
    def _step_env(
        self, env: GymnaxLike, key: jax.Array, state: EnvState, action: Action, params: EnvParams
    ) -> tuple[Tree, ...]:
        """What the suite's `step` returns, but with no reset, and with both flags in the info."""

    @abc.abstractmethod
    def _flags(self, state: EnvState, params: EnvParams) -> tuple[ArrayLike, ArrayLike]:
        """Whether a bare state is terminal, and whether it is at the time limit."""

    def _resets_itself(self) -> bool:
        """Whether the bare environment's own `step` resets at an end."""
        return True

    @property
    def env(self) -> GymnaxLike:
        return put_together(self.bare, self._raw_layers + self.layers)

    def _core(self, max_steps: int | None) -> GymnaxLike:
        return self._core_with(self._step_env)

    def _core_with(self, step: Callable[..., tuple[Tree, ...]]) -> GymnaxLike:
        return cast(GymnaxLike, _Core(put_together(self.bare, self._raw_layers), step))

    def _reset(
        self, env: GymnaxLike, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, EnvState]:
        return env.reset(key, self._limited(params, config))

    def _step(
        self,
        env: GymnaxLike,
        key: jax.Array,
        state: EnvState,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        params = self._limited(params, config)
        return self._read(env.step(key, state, action, params), params)

    def _advance(
        self, key: jax.Array, state: EnvState, action: Action, params: EnvParams, config: SuiteConfig
    ) -> SuiteStep:
        """One step. A wrapper that hides an end plays on from a reset, as it would in the suite."""
        out = super()._advance(key, state, action, params, config)
        if not (self._changes_flags and self._resets_itself()):
            return out
        if _RESTARTING not in self._built:
            self._built[_RESTARTING] = put_together(self._core_with(self._step_or_reset), self.layers)
        onward = self._step(self._built[_RESTARTING], key, state, action, params, config)
        done = jnp.logical_or(out.terminated, out.truncated)
        obs, state, reward = jax.tree.map(functools.partial(jnp.where, done), out[:3], onward[:3])
        return out._replace(obs=obs, state=state, reward=reward)

    def _read(self, result: tuple[Tree, ...], params: EnvParams) -> SuiteStep:
        """What `step` returned, whether five values with one `done`, or six with both flags."""
        obs, state, reward, *flags, info = result
        if len(flags) == 2:
            return SuiteStep(obs, state, reward, flags[0], info, flags[1])
        if "terminated" in info and "truncated" in info:
            ended, cut = info["terminated"], info["truncated"]
        else:  # a wrapper has dropped them
            ended, cut = self._flags(self._bare_state(state, params), params)
        done, ended, cut = (jnp.asarray(flag, bool) for flag in (*flags, ended, cut))
        return SuiteStep(obs, state, reward, done & (ended | ~cut), info, done & cut)

    def _limited(self, params: EnvParams, config: SuiteConfig) -> EnvParams:
        return params.replace(**{self.limit_field: config.max_steps})

    def _bare_state(self, state: EnvState, params: EnvParams) -> EnvState:
        if not self.layers and not self._raw_layers:
            return state
        return bare_state(state, lambda key: self.bare.reset_env(key, params)[1])

    def _step_or_reset(
        self, env: GymnaxLike, key: jax.Array, state: EnvState, action: Action, params: EnvParams
    ) -> tuple[Tree, ...]:
        """A step that resets at an end, as the suite's own does."""
        obs, state, *rest, info = self._step_env(env, key, state, action, params)
        done = jnp.logical_or(info["terminated"], info["truncated"])
        fresh = env.reset_env(jax.random.fold_in(key, _RESET_STREAM), params)
        return *jax.tree.map(functools.partial(jnp.where, done), fresh, (obs, state)), *rest, info

    def _compare_results(self, given: tuple[Tree, ...], returned: tuple[Tree, ...]) -> None:
        """Notes whether the wrapper changes the flags. One that it only passes on is the same object."""
        self._changes_flags |= list(map(id, given[3:-1])) != list(map(id, returned[3:-1]))

    def _fold_raw_wrappers(self) -> None:
        """Moves the wrappers that override only `reset_env` or `step_env` inside the core."""
        raw = [_defines(layer, _RAW) and not _defines(layer, _PUBLIC) for layer in self.layers]
        count = max((index + 1 for index, is_raw in enumerate(raw) if is_raw), default=0)
        self._raw_layers, self.layers = self.layers[:count], self.layers[count:]
        for layer in self._raw_layers:
            if _defines(layer, _PUBLIC):
                raise JobError(
                    f"the wrapper {self._raw_layers[-1].name} overrides `reset_env` or `step_env`, which "
                    f"skip the {layer.name} inside it; put it innermost, or override `reset` and `step`"
                )


def _defines(layer: Layer, methods: tuple[str, ...]) -> bool:
    return any(hasattr(layer.cls, method) for method in methods)
