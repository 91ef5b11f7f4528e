"""Jumanji. It reports its time limit as a termination, so it runs here with a limit one step later."""

from __future__ import annotations

import functools
import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from jumanji import registration, specs, wrappers
from jumanji.environments import MultiCVRP, SearchAndRescue
from jumanji.types import StepType, TimeStep

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, EnvState, Observation
from stepstream_proto.spaces import Box, Discrete, Space
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.protocol.environment import Environment
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep, bare_state
from stepstream_workers.suites.arguments import check_name, pop_limit
from stepstream_workers.suites.figures import figure_pixels
from stepstream_workers.suites.layers import Proxy, copy_with

REFUSED = {"Sokoban": "it downloads its levels"}


def names() -> list[str]:
    return [name for name in jumanji.registered_environments() if _family(name) not in REFUSED]


def make(name: str, /, **kwargs: object) -> Environment:
    """The environment of that name. It takes the constructor's arguments."""
    reason = REFUSED.get(_family(name))
    id = check_name("jumanji", name, names(), {name: reason} if reason else None)
    limit = pop_limit(id, kwargs, "time_limit")
    arguments = inspect.signature(registration.load(registration._REGISTRY[name].entry_point)).parameters
    check_kwargs(id, kwargs, ["max_steps", *arguments])
    build = functools.partial(jumanji.make, name, **kwargs)
    env = build()
    rebuilds = "time_limit" in arguments and not isinstance(env, wrappers.Wrapper)
    return JumanjiAdapter(env, build=build if rebuilds else None).environment(limit)


class JumanjiAdapter(Adapter[jumanji.Environment]):
    """Jumanji's adapter. `build(time_limit=...)` remakes the environment: MMST sizes its state by that."""

    suite, n_arguments = "jumanji", (1, 2)
    resetting, batching = (wrappers.AutoResetWrapper,), (wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper)

    def __init__(
        self,
        env: jumanji.Environment,
        params: EnvParams = None,
        build: Callable[..., jumanji.Environment] | None = None,
    ) -> None:
        super().__init__(env, params)
        self._refuse_params()
        self._build = build
        limit = vars(self.bare).get("time_limit")
        self.config = SuiteConfig(None if limit is None else int(limit))
        self.action_space = self._action_space()
        self.can_render = type(self.bare).render is not jumanji.Environment.render
        self.n_agents = math.prod(self.bare.reward_spec.shape)

    def rewrapped(self, env: jumanji.Environment) -> Self:
        return type(self)(env, build=self._build)

    def _core(self, max_steps: int | None) -> jumanji.Environment:
        env = self.bare
        if max_steps is not None and self.config.max_steps is not None:
            env = (self._build or functools.partial(copy_with, env))(time_limit=max_steps + 1)
            if isinstance(env, SearchAndRescue):  # its rewards may shrink towards the limit, the true one
                rewards = env._reward_fn
                env = copy_with(env, _reward_fn=lambda found, step, _: rewards(found, step, max_steps))
        return _Truncating(env, max_steps) if self.layers and max_steps is not None else env

    def _reset(
        self, env: jumanji.Environment, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, EnvState]:
        state, timestep = env.reset(key)
        return timestep.observation, state

    def _step(
        self,
        env: jumanji.Environment,
        key: jax.Array,
        state: EnvState,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        state, timestep = env.step(state, action)
        last, goes_on = timestep.last(), jnp.any(timestep.discount != 0)
        extras = timestep.extras or {}
        return SuiteStep(
            timestep.observation, state, timestep.reward, last & ~goes_on, extras, last & goes_on
        )

    def _render(self, state: EnvState, params: EnvParams, config: SuiteConfig) -> Array:
        from matplotlib import pyplot

        state = bare_state(state, lambda key: self.bare.reset(key)[0]) if self.layers else state
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*non-interactive")  # its viewers try to open a window
            drawn = self.bare.render(jax.tree.map(jnp.asarray, state))
        return figure_pixels(pyplot.gcf()) if drawn is None else np.array(drawn)[..., :3]

    def _action_space(self) -> Space:
        spec = self.env.action_spec
        if isinstance(spec, specs.DiscreteArray):
            return Discrete(int(spec.num_values))
        high = np.asarray(spec.maximum)
        if isinstance(self.bare, MultiCVRP) and spec is self.bare.action_spec:
            # Its spec allows one node more than there are.
            timestep = jax.eval_shape(self.bare.reset, jax.random.PRNGKey(0))[1]
            high = timestep.observation.action_mask.shape[-1] - 1
        return Box(np.asarray(spec.minimum), high, spec.shape, spec.dtype)


@dataclass(eq=False)
class _Truncating(Proxy):
    """An environment that shows its wrappers the time limit, as a last step whose discount is not 0."""

    _max_steps: int

    def step(self, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        state, timestep = self._target.step(state, action)
        steps = state.step if isinstance(self._target, SearchAndRescue) else getattr(state, "step_count", 0)
        at_limit = steps >= self._max_steps
        return state, timestep.replace(step_type=jnp.where(at_limit, StepType.LAST, timestep.step_type))


def _family(name: str) -> str:
    return name.rpartition("-v")[0]
