"""What gymnax and Craftax share: `reset_env` and `step_env`, and wrappers of `reset` and `step`."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_workers.envs.settings import time_limit
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep, bare_state, own_copy
from stepstream_workers.suites.layers import Layer, Proxy, package_of, put_together

_PUBLIC, _RAW = ("reset", "step"), ("reset_env", "step_env")
_RESET_STREAM = 0x5EED
"""Folded into a step's key for a reset. It is far from the numbers that `split` would use."""


class Core(Proxy):
    """A bare environment with another `step`: `(env, key, state, action, params) -> the suite's result`."""

    def __init__(self, env: Any, step: Callable[..., tuple[Any, ...]]) -> None:
        super().__init__(env)
        self._own_step = step

    def reset(self, key: Any, params: Any = None) -> Any:
        return self.reset_env(key, self.default_params if params is None else params)

    def step(self, key: Any, state: Any, action: Any, params: Any = None) -> tuple[Any, ...]:
        return self._own_step(
            self._target, key, state, action, self.default_params if params is None else params
        )


class GymnaxLikeAdapter(Adapter):
    """Its params are the suite's own, less the time limit, which is static here."""

    n_arguments = 2, 4
    limit_field: ClassVar[str]

    def __init__(self, env: Any, params: Any = None) -> None:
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
    def _step_env(self, env: Any, key: Any, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
        """What the suite's `step` returns, but with no reset, and with both flags in the info."""

    @abc.abstractmethod
    def _flags(self, state: Any, params: Any) -> tuple[Any, Any]:
        """Whether a bare state is terminal, and whether it is at the time limit."""

    def _resets_itself(self) -> bool:
        return True

    @property
    def env(self) -> Any:
        return put_together(self.bare, self._raw_layers + self.layers)

    def _core(self, max_steps: int | None) -> Core:
        return Core(put_together(self.bare, self._raw_layers), self._step_env)

    def _reset(self, env: Any, key: Any, params: Any, config: Any) -> tuple[Any, Any]:
        obs, state = env.reset(key, self._limited(params, config))
        return obs, state

    def _step(self, env: Any, key: Any, state: Any, action: Any, params: Any, config: Any) -> SuiteStep:
        """A wrapper may hide an end, and play on from the suite's own reset. Then it gets that reset."""
        params = self._limited(params, config)
        out = self._read(env.step(key, own_copy(state), action, params), params)
        if env is not self._running(params, config) or not self._may_hide_ends:
            return out
        onward = self._read(self._restarting.step(key, state, action, params), params)
        done = jnp.logical_or(out.terminated, out.truncated)
        obs, state, reward = jax.tree.map(functools.partial(jnp.where, done), out[:3], onward[:3])
        return out._replace(obs=obs, state=state, reward=reward)

    def _read(self, result: tuple[Any, ...], params: Any) -> SuiteStep:
        """Takes five values with one `done`, or six with both flags."""
        obs, state, reward, *flags, info = result
        if len(flags) == 2:
            return SuiteStep(obs, state, reward, flags[0], info, flags[1])
        if "terminated" in info and "truncated" in info:
            ended, cut = info["terminated"], info["truncated"]
        else:  # a wrapper has dropped them
            ended, cut = self._flags(self._bare_state(state, params), params)
        done, ended, cut = (jnp.asarray(flag, bool) for flag in (*flags, ended, cut))
        return SuiteStep(obs, state, reward, done & (ended | ~cut), info, done & cut)

    def _limited(self, params: Any, config: Any) -> Any:
        return params.replace(**{self.limit_field: config.max_steps})

    def _bare_state(self, state: Any, params: Any) -> Any:
        if not self.layers and not self._raw_layers:
            return state
        return bare_state(state, lambda key: self.bare.reset_env(key, params)[1])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_restarting"}

    @functools.cached_property
    def _restarting(self) -> Any:
        """The wrappers around a core that resets, as the suite's own `step` does."""

        def step(env: Any, key: Any, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
            obs, state, *rest, info = self._step_env(env, key, state, action, params)
            done = jnp.logical_or(info["terminated"], info["truncated"])
            fresh = env.reset_env(jax.random.fold_in(key, _RESET_STREAM), params)
            return *jax.tree.map(functools.partial(jnp.where, done), fresh, (obs, state)), *rest, info

        return put_together(Core(put_together(self.bare, self._raw_layers), step), self.layers)

    @functools.cached_property
    def _may_hide_ends(self) -> bool:
        """Whether some wrapper returns other flags than it is given."""
        foreign = [index for index, layer in enumerate(self.layers) if package_of(layer.cls) != self.suite]
        return self._resets_itself() and not all(map(self._passes_flags_on, foreign))

    def _passes_flags_on(self, index: int) -> bool:
        inside = put_together(self._core(None), self.layers[:index])
        given: list[Any] = []
        passed: list[Any] = []
        params = self._limited(self.params, self.config)

        def step(env: Any, *args: Any) -> tuple[Any, ...]:
            with jax.disable_jit(False):
                result: tuple[Any, ...] = env.step(*args)
            given[:] = result[3:-1]
            return result

        def first_step(key: Any) -> None:
            state = self.layers[index].around(inside).reset(key, params)[1]
            with jax.disable_jit():  # so that a flag which is only passed on stays the same object
                wrapper = self.layers[index].around(Core(inside, step))
                passed[:] = wrapper.step(key, state, self.action_space.sample(key), params)[3:-1]

        jax.eval_shape(first_step, jax.ShapeDtypeStruct((2,), np.uint32))
        return list(map(id, given)) == list(map(id, passed))

    def _fold_raw_wrappers(self) -> None:
        """Wrappers that override only `reset_env` or `step_env` go inside the core, which calls those."""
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
