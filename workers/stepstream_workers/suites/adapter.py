"""What all adapters share: the time limit, fixed dtypes, the suite's info, and the rules for its wrappers."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, EnvState, Observation
from stepstream_proto.spaces import Space, map_actions
from stepstream_proto.tree import Tree
from stepstream_workers.leaves import KEY, is_key, raw, zero_action
from stepstream_workers.loading.ids import takes
from stepstream_workers.loading.job import JobError
from stepstream_workers.loading.versions import package_name, package_of
from stepstream_workers.protocol.environment import (
    Environment,
    StepResult,
    find_state,
    read_space,
    with_true_obs_shape,
)
from stepstream_workers.protocol.settings import with_max_steps
from stepstream_workers.suites.arguments import blaming
from stepstream_workers.suites.layers import Env, Layer, Proxy, put_together, take_apart

_BOOKKEEPING = "terminated", "truncated", "discount", "final_observation"
"""Entries of a suite's info that repeat what a step already holds."""
_NUMBERS = jax.Array | np.ndarray | np.number | np.bool_ | int | float

_full_precision = functools.partial(jax.default_matmul_precision, "highest")
"""By default a GPU multiplies float32 matrices in TF32, whose three digits are too few for physics."""

ADAPTERS: dict[str, type[Adapter[object]]] = {}
"""The adapter of each suite whose module has been imported."""


class SuiteConfig(NamedTuple):
    """An adapted environment's config."""

    max_steps: int | None
    """The time limit, or None where every episode ends by itself."""


class SuiteState(NamedTuple):
    """An adapted environment's state."""

    inner: EnvState
    """The suite's own state."""
    t: jax.Array
    """The steps so far in this episode."""


class SuiteStep(NamedTuple):
    """One step of a suite's environment, with no reset."""

    obs: Observation
    state: EnvState
    reward: ArrayLike
    """One number, or a vector with one for each agent."""
    terminated: ArrayLike
    info: Mapping[str, Tree]
    truncated: ArrayLike = False
    """Whether the environment or a wrapper cut the episode short. The adapter adds the time limit."""


class Adapter(abc.ABC, Generic[Env]):
    """A suite's own object behind the protocol. It truncates at `config.max_steps`, and keeps its types.

    A subclass sets `config`, `params` and `action_space` as it is constructed. Keys are passed to the suite
    as plain arrays, since suites keep them in their state.
    """

    suite: ClassVar[str]
    n_arguments: ClassVar[tuple[int, int]]
    """How many arguments the suite's `reset` and `step` take."""
    resetting: ClassVar[tuple[type, ...]] = ()
    """The suite's wrappers that only reset. Workers do that, so these are taken off."""
    batching: ClassVar[tuple[type, ...]] = ()
    """The suite's wrappers that only batch, which are taken off too."""
    refused: ClassVar[Mapping[str, str]] = {}
    """The suite's wrappers that batch and cannot just be taken off, by name, each with what to do instead."""
    limit_shapes_reward: ClassVar[bool] = False
    """Whether rewards depend on the time limit, so that a lower one must be kept from the suite."""
    borrows_from: ClassVar[tuple[str, ...]] = ()
    """Other suites whose wrappers this one uses as its own."""

    config: SuiteConfig
    params: EnvParams = None
    action_space: Space
    can_render = True
    n_agents = 1
    takes_turns: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "suite" in vars(cls):
            ADAPTERS[cls.suite] = cast("type[Adapter[object]]", cls)

    def __init__(self, env: Env, params: EnvParams = None) -> None:
        self.bare, layers = take_apart(env)
        self.layers = self._kept(layers)
        self.given_params = params
        self.optional_info: set[str] = set()
        self._built: dict[Hashable, Env] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_built": {}}

    @property
    def env(self) -> Env:
        """The suite's object, less the wrappers that were taken off."""
        return put_together(self.bare, self.layers)

    def is_own(self, definition: object) -> bool:
        """Whether a class or function comes with the suite."""
        return package_of(definition) in map(package_name, (self.suite, *self.borrows_from))

    def rewrapped(self, env: Env) -> Self:
        """The adapter of `env`, which is a wrapper around `self.env`."""
        return type(self)(env, self.given_params)

    def environment(self, max_steps: int | None = None) -> Environment:
        """The Environment. `max_steps` replaces the suite's own time limit."""
        space = self.action_space = read_space(self.action_space)
        for index, layer in enumerate(self.layers):
            if not self.is_own(layer.cls):
                self._check_wrapper(index)
        env = Environment(
            self.config if max_steps is None else self.config._replace(max_steps=max_steps),
            self.params,
            lambda _: space,
            lambda _: (),
            self.reset,
            self.step,
            render=self.render if self.can_render else None,
            optional_info=self.optional_info,
            n_agents=self.n_agents,
            takes_turns=self.takes_turns,
        )
        return with_true_obs_shape(env)

    def reset(self, key: jax.Array, params: EnvParams, config: SuiteConfig) -> tuple[Observation, SuiteState]:
        with _full_precision():
            begun = self._reset(self._running(params, config), raw(key), params, config)
        obs, inner = jax.tree.map(_strong, begun)
        return obs, SuiteState(inner, jnp.int32(0))

    def step(
        self, key: jax.Array, state: SuiteState, action: Action, params: EnvParams, config: SuiteConfig
    ) -> StepResult:
        action = map_actions(lambda part, own: jnp.asarray(own, part.dtype), self.action_space, action)
        with _full_precision():
            out = self._advance(raw(key), state.inner, action, params, config)
        state = SuiteState(jax.tree.map(_strong, out.state), state.t + 1)
        terminated, truncated = _as_flag(out.terminated), _as_flag(out.truncated)
        if config.max_steps is not None:
            truncated |= state.t >= config.max_steps
        info = self._offer(out.info) | {"terminated": terminated, "truncated": truncated}
        reward = jnp.asarray(out.reward, jnp.float32)
        reward = reward.reshape(()) if reward.size == 1 else reward
        return jax.tree.map(_strong, out.obs), state, reward, terminated | truncated, info

    def render(self, state: EnvState, params: EnvParams, config: SuiteConfig) -> Array:
        return self._render(find_state(state, SuiteState).inner, params, config)

    @abc.abstractmethod
    def _reset(
        self, env: Env, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, EnvState]:
        """The first observation and state, by the suite's own call of `env`."""

    @abc.abstractmethod
    def _step(
        self,
        env: Env,
        key: jax.Array,
        state: EnvState,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        """One step, by the suite's own call of `env`."""

    @abc.abstractmethod
    def _render(self, state: EnvState, params: EnvParams, config: SuiteConfig) -> Array:
        """A picture of the suite's state: `uint8[height, width, 3]`."""

    def _advance(
        self, key: jax.Array, state: EnvState, action: Action, params: EnvParams, config: SuiteConfig
    ) -> SuiteStep:
        """One step of the whole environment, wrappers included."""
        return self._step(self._running(params, config), key, own_copy(state), action, params, config)

    def _core(self, max_steps: int | None) -> Env:
        """What stands for the bare environment inside the wrappers. Its `step` never resets."""
        return self.bare

    def _layers(self, max_steps: int | None) -> list[Layer]:
        """The wrappers, as they run under that time limit."""
        return self.layers

    def _running(self, params: EnvParams, config: SuiteConfig) -> Env:
        """The wrappers around the core. It is kept, as a wrapper's jitted methods compile per object."""
        limit = config.max_steps
        if limit not in self._built:
            with jax.ensure_compile_time_eval():
                self._built[limit] = put_together(self._core(limit), self._layers(limit))
        return self._built[limit]

    def _offer(self, info: Mapping[str, Tree]) -> dict[str, Tree]:
        """The entries of the suite's info that a user may store, which are noted as optional."""
        entries = flat({name: value for name, value in info.items() if name not in _BOOKKEEPING}, "/")
        offered = {
            name: _strong(value)
            for name, value in entries
            if isinstance(value, _NUMBERS) and not is_key(value)
        }
        self.optional_info.update(offered)
        return offered

    def _refuse_params(self) -> None:
        if self.given_params is not None:
            raise JobError(
                f"a {self.suite} environment takes no params; give its settings to its constructor"
            )

    def _refuse_overrides(self, *methods: str, instead: str) -> None:
        """Refuses a subclass that overrides methods that the core stands in for, as they would be skipped."""
        for method in methods:
            owner = next((cls for cls in type(self.bare).__mro__ if method in vars(cls)), None)
            inherited = [cls for cls in type(self.bare).__mro__[1:] if package_of(cls) == self.suite]
            if inherited and package_of(owner) != self.suite:
                raise JobError(
                    f"{type(self.bare).__name__} overrides `{method}`, which stepstream cannot call, since "
                    f"{self.suite}'s `step` resets by itself; override {instead}, or write a wrapper"
                )

    def _kept(self, layers: list[Layer]) -> list[Layer]:
        """The wrappers but for those that only batch or reset. Refuses any that cannot run."""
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
        for name in self.refused.keys() & (cls.__name__ for cls in layer.cls.__mro__):
            raise JobError(
                f"the wrapper {layer.name} batches the environment; leave it out: {self.refused[name]}"
            )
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
        calls = _Calls(put_together(self._core(limit), inside), may_jit=True)
        env = _Calls(layer.around(calls), may_jit=False)  # or a call that JAX has cached would go unseen

        def first_step(key: jax.Array, action: Action) -> jax.Array:
            _, state = self._reset(cast(Env, env), key, self.params, self.config)
            calls.resets = calls.steps = 0
            out = self._step(cast(Env, env), key, state, action, self.params, self.config)
            self._compare_results(calls.result, env.result)
            return jnp.asarray(out.terminated)

        with blaming(f"the wrapper {layer.name} cannot step one {self.suite} environment", self._hint):
            terminated = jax.eval_shape(first_step, KEY, zero_action(self.action_space))
        if terminated.size != 1:
            raise _refusal(layer, "batches the environment")
        if calls.resets:
            raise _refusal(layer, "resets the environment in its `step`, which loses the final observation")
        if not calls.steps:
            raise JobError(
                f"the wrapper {layer.name} does not step the environment in its attribute `{layer.slot}`, so "
                f"stepstream cannot keep that from resetting; call self.{layer.slot}.step in its `step`"
            )

    def _compare_results(self, given: Tree, returned: Tree) -> None:
        """Is shown, as they are traced, what a user's wrapper got from `step`, and what it returned."""

    def _hint(self, error: Exception) -> str:
        """The likely fix for a wrapper that raised that error."""
        return "If it batches, leave it out: stepstream batches and resets by itself."


@dataclass(eq=False)
class _Calls(Proxy):
    """An environment that counts the calls made of it."""

    may_jit: bool
    resets = steps = 0
    result: Tree = ()
    """What the last `step` returned."""

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in ("init", "reset", "reset_env", "step", "step_env", "_step"):
            return found

        def counted(*args: object, **kwargs: object) -> object:
            self.resets += "step" not in name
            self.steps += "step" in name
            with jax.disable_jit(not self.may_jit):
                result = found(*args, **kwargs)
            self.result = result if name == "step" else ()
            return result

        return counted


def adapter_of(env: Environment) -> Adapter[object] | None:
    """The adapter whose own `reset` and `step` these are."""
    adapter = getattr(env.step, "__self__", None)
    return adapter if isinstance(adapter, Adapter) and env.reset == adapter.reset else None


def bare_state(state: EnvState, reset: Callable[[jax.Array], EnvState]) -> EnvState:
    """The bare environment's state inside its wrappers'. `reset(key)` gives a state of that class."""
    return find_state(state, type(jax.eval_shape(reset, KEY)))


def one_step_later(config: SuiteConfig) -> SuiteConfig:
    """The config with a time limit that is not reached, so that a `done` under it is a termination."""
    return config if config.max_steps is None else with_max_steps(config, config.max_steps + 1)


def _as_flag(value: ArrayLike) -> jax.Array:
    return jnp.asarray(value, bool).reshape(())


def own_copy(state: EnvState) -> EnvState:
    """A copy of a state's containers, since some suites change their dicts in place."""
    return jax.tree.map(lambda leaf: leaf, state)


def _refusal(layer: Layer, reason: str) -> JobError:
    return JobError(
        f"the wrapper {layer.name} {reason}; leave it out: stepstream batches and resets by itself"
    )


def flat(entries: Mapping[str, Tree], separator: str, prefix: str = "") -> Iterator[tuple[str, Tree]]:
    """The innermost entries of nested dicts, each named by its keys with `separator` between them."""
    for name, value in entries.items():
        if isinstance(value, Mapping):
            yield from flat(value, separator, f"{prefix}{name}{separator}")
        else:
            yield f"{prefix}{name}", value


def _strong(leaf: ArrayLike) -> jax.Array:
    """The leaf as an array with no weak type, which in a state would cost a second compile."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array
