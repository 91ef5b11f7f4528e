"""What all adapters share: the time limit, fixed dtypes, the suite's info, and the rules for its wrappers."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.spaces import as_space, map_actions
from stepstream_workers.envs.drawing import find_state
from stepstream_workers.envs.environment import Environment, StepResult, with_true_obs_shape
from stepstream_workers.info import note_offer
from stepstream_workers.leaves import is_key, raw, zero_action
from stepstream_workers.loading.job import JobError, as_job_error
from stepstream_workers.suites.layers import Layer, Proxy, package_of, put_together, take_apart, takes
from stepstream_workers.suites.versions import package_name

_BOOKKEEPING = "terminated", "truncated", "discount", "final_observation"
"""Entries of a suite's info that repeat what a step already holds."""
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class SuiteConfig(NamedTuple):
    max_steps: int | None  # None where every episode ends by itself


class SuiteState(NamedTuple):
    inner: Any  # the suite's own state
    t: jax.Array  # steps so far in this episode


class SuiteStep(NamedTuple):
    """One step of a suite's environment, with no reset."""

    obs: Any
    state: Any
    reward: Any
    """One number, or a vector with one for each agent."""
    terminated: Any
    info: Mapping[str, Any]
    truncated: Any = False
    """Whether the environment or a wrapper cut the episode short. The adapter adds the time limit."""


class Adapter(abc.ABC):
    """A suite's own object behind the protocol. It truncates at `config.max_steps`, and keeps its types.

    A subclass sets `config`, `params` and `action_space` as it is constructed. Keys are passed to the suite
    as plain arrays, since suites keep them in their state.
    """

    suite: ClassVar[str]
    n_arguments: ClassVar[tuple[int, int]]
    """How many the suite's `reset` and `step` take."""
    resetting: ClassVar[tuple[type, ...]] = ()
    """The suite's wrappers that only reset. Workers do that, so these are taken off."""
    batching: ClassVar[tuple[type, ...]] = ()
    """Likewise, those that only batch."""
    limit_shapes_reward: ClassVar[bool] = False
    borrows_from: ClassVar[tuple[str, ...]] = ()
    """Other suites whose wrappers this one uses as its own."""

    config: Any
    params: Any = None
    action_space: Any

    def __init__(self, env: Any, params: Any = None) -> None:
        self.bare, layers = take_apart(env)
        self.layers = self._kept(layers)
        self.given_params = params
        self.optional_info: set[str] = set()
        self._by_limit: dict[int | None, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_limit": {}}

    @property
    def env(self) -> Any:
        """The suite's object, less the wrappers that were taken off."""
        return put_together(self.bare, self.layers)

    def is_own(self, definition: Any) -> bool:
        """Whether a class or function comes with the suite."""
        return package_of(definition) in map(package_name, (self.suite, *self.borrows_from))

    def rewrapped(self, env: Any) -> Self:
        """The adapter of `env`, which is a wrapper around `self.env`."""
        return type(self)(env, self.given_params)

    def environment(self, max_steps: int | None = None) -> Environment:
        """`max_steps` replaces the suite's own time limit."""
        with as_job_error():
            space = self.action_space = as_space(self.action_space)
        for index, layer in enumerate(self.layers):
            if not self.is_own(layer.cls):
                self._check_wrapper(index)
        env = Environment(
            self.config if max_steps is None else SuiteConfig(max_steps),
            self.params,
            lambda _: space,
            lambda _: (),
            self.reset,
            self.step,
            render=self.render if self._can_render() else None,
            optional_info=self.optional_info,
        )
        return with_true_obs_shape(env)

    def reset(self, key: Any, params: Any, config: Any) -> tuple[Any, SuiteState]:
        begun = self._reset(self._running(params, config), raw(key), params, config)
        obs, inner = jax.tree.map(_strong, begun)
        return obs, SuiteState(inner, jnp.int32(0))

    def step(self, key: Any, state: SuiteState, action: Any, params: Any, config: Any) -> StepResult:
        action = map_actions(lambda part, own: jnp.asarray(own, part.dtype), self.action_space, action)
        out = self._advance(raw(key), state.inner, action, params, config)
        state = SuiteState(jax.tree.map(_strong, out.state), state.t + 1)
        terminated, truncated = as_flag(out.terminated), as_flag(out.truncated)
        if config.max_steps is not None:
            truncated |= state.t >= config.max_steps
        # Copies, so that a wrapper that takes the same value from the state has still replaced it.
        note_offer(state.t, offered := jax.tree.map(jnp.copy, self._offer(out.info)))
        info = offered | {"terminated": terminated, "truncated": truncated}
        reward = jnp.asarray(out.reward, jnp.float32)
        reward = reward.reshape(()) if reward.size == 1 else reward
        return jax.tree.map(_strong, out.obs), state, reward, terminated | truncated, info

    def render(self, state: Any, params: Any, config: Any) -> Any:
        return self._render(find_state(state, SuiteState).inner, params, config)

    @abc.abstractmethod
    def _reset(self, env: Any, key: Any, params: Any, config: Any) -> tuple[Any, Any]:
        """The first observation and state, by the suite's own call of `env`."""

    @abc.abstractmethod
    def _step(self, env: Any, key: Any, state: Any, action: Any, params: Any, config: Any) -> SuiteStep: ...

    @abc.abstractmethod
    def _render(self, state: Any, params: Any, config: Any) -> Any: ...

    def _advance(self, key: Any, state: Any, action: Any, params: Any, config: Any) -> SuiteStep:
        """One step of the whole environment, wrappers included."""
        return self._step(self._running(params, config), key, own_copy(state), action, params, config)

    def _can_render(self) -> bool:
        return True

    def _core(self, max_steps: int | None) -> Any:
        """What stands for the bare environment inside the wrappers. Its `step` never resets."""
        return self.bare

    def _layers(self, max_steps: int | None) -> list[Layer]:
        return self.layers

    def _running(self, params: Any, config: Any) -> Any:
        """The wrappers around the core. It is kept, as a wrapper's jitted methods compile per object."""
        limit = config.max_steps
        if limit not in self._by_limit:
            with jax.ensure_compile_time_eval():
                self._by_limit[limit] = put_together(self._core(limit), self._layers(limit))
        return self._by_limit[limit]

    def _offer(self, info: Mapping[str, Any]) -> dict[str, Any]:
        offered = dict(_arrays({name: value for name, value in info.items() if name not in _BOOKKEEPING}))
        self.optional_info.update(offered)
        return offered

    def _refuse_params(self) -> None:
        if self.given_params is not None:
            raise JobError(
                f"a {self.suite} environment takes no params; give its settings to its constructor"
            )

    def _refuse_overrides(self, *methods: str, instead: str) -> None:
        """For the methods that the core stands in for, which would be skipped in silence."""
        for method in methods:
            owner = next((cls for cls in type(self.bare).__mro__ if method in vars(cls)), None)
            inherited = [cls for cls in type(self.bare).__mro__[1:] if package_of(cls) == self.suite]
            if inherited and package_of(owner) != self.suite:
                raise JobError(
                    f"{type(self.bare).__name__} overrides `{method}`, which stepstream cannot call, since "
                    f"{self.suite}'s `step` resets by itself; override {instead}, or write a wrapper"
                )

    def _kept(self, layers: list[Layer]) -> list[Layer]:
        kept = []
        for index, layer in enumerate(layers):
            if layer.cls in self.batching:
                if outside := [other for other in layers[index:] if not self.is_own(other.cls)]:
                    raise JobError(
                        f"{outside[0].name} is outside {layer.name}, so it may expect a batch, but "
                        f"stepstream runs one environment in each lane; leave {layer.name} out"
                    )
            elif layer.cls not in self.resetting:
                self._check_interface(layer)
                kept.append(layer)
        return kept

    def _check_interface(self, layer: Layer) -> None:
        if issubclass(layer.cls, self.resetting + self.batching):
            raise _refusal(layer, "batches or resets the environment in a way of its own")
        if {"reset", "step"} & set(layer.attributes):
            raise JobError(
                f"the wrapper {layer.name} sets `reset` or `step` in its constructor, so stepstream cannot "
                "keep it from resetting. If it batches, leave it out; otherwise define them as methods"
            )
        for name, count in zip(("reset", "step"), self.n_arguments, strict=True):
            if hasattr(layer.cls, name) and not takes(getattr(layer.around(self.bare), name), count):
                raise JobError(
                    f"the wrapper {layer.name} does not have {self.suite}'s own `{name}`; "
                    f"leave it out, and give stepstream the {self.suite} environment inside it"
                )

    def _check_wrapper(self, index: int) -> None:
        """Traces one wrapper that is not the suite's own, to see what it asks of what it wraps."""
        limit = self.config.max_steps
        *inside, layer = self._layers(limit)[: index + 1]
        calls = _Calls(put_together(self._core(limit), inside))
        env = layer.around(calls)

        def first_step(key: Any, action: Any) -> Any:
            with jax.disable_jit():  # or a call that JAX has cached would go unseen
                _, state = self._reset(env, key, self.params, self.config)
                calls.resets = calls.steps = 0
                out = self._step(env, key, state, action, self.params, self.config)
            return jnp.asarray(out.terminated)

        try:
            terminated = jax.eval_shape(first_step, _KEY, zero_action(self.action_space))
        except JobError:
            raise
        except Exception as error:
            raise JobError(
                f"the wrapper {layer.name} cannot step one {self.suite} environment: {type(error).__name__}: "
                f"{error}\n{self._hint(error)}"
            ) from error
        if terminated.size != 1:
            raise _refusal(layer, "batches the environment")
        if calls.resets:
            raise _refusal(layer, "resets the environment in its `step`, which loses the final observation")
        if not calls.steps:
            raise JobError(
                f"the wrapper {layer.name} does not step the environment in its attribute `{layer.slot}`, so "
                f"stepstream cannot keep that from resetting; call self.{layer.slot}.step in its `step`"
            )

    def _hint(self, error: Exception) -> str:
        return "If it batches, leave it out: stepstream batches and resets by itself."


class _Calls(Proxy):
    """An environment that counts the calls made of it."""

    resets = steps = 0

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in ("init", "reset", "reset_env", "step", "step_env", "_step"):
            return found

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.resets += "step" not in name
            self.steps += "step" in name
            with jax.disable_jit(False):
                return found(*args, **kwargs)

        return counted


def adapter_of(env: Environment) -> Adapter | None:
    """The adapter whose own `reset` and `step` these are."""
    adapter = getattr(env.step, "__self__", None)
    return adapter if isinstance(adapter, Adapter) and env.reset == adapter.reset else None


def bare_state(state: Any, reset: Callable[[Any], Any]) -> Any:
    """The bare environment's state inside its wrappers'. `reset(key)` gives a state of that class."""
    return find_state(state, type(jax.eval_shape(reset, _KEY)))


def as_flag(value: Any) -> jax.Array:
    return jnp.asarray(value, bool).reshape(())


def own_copy(state: Any) -> Any:
    """Some suites change their dicts in place."""
    return jax.tree.map(lambda leaf: leaf, state)


def _refusal(layer: Layer, reason: str) -> JobError:
    return JobError(
        f"the wrapper {layer.name} {reason}; leave it out: stepstream batches and resets by itself"
    )


def _arrays(info: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, jax.Array]]:
    """The numeric entries. Those of a nested dict are named `outer/inner`."""
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from _arrays(value, f"{prefix}{name}/")
        elif isinstance(value, jax.Array | np.ndarray | np.number | np.bool_ | int | float) and not is_key(
            value
        ):
            yield f"{prefix}{name}", _strong(value)


def _strong(leaf: Any) -> jax.Array:
    """A weak type in the state would cost a second compile."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array
