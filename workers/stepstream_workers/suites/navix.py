"""navix, through `_step`: the public `step` spends the call after an episode's end on a reset."""

from __future__ import annotations

import jax
import navix
import numpy as np
from navix.rendering.cache import RenderingCache

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, Observation
from stepstream_proto.spaces import Discrete
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import check_kwargs, nearest
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.environment import Environment, find_state
from stepstream_workers.protocol.settings import field_names
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep
from stepstream_workers.suites.arguments import blaming_kwargs, check_name, pop_limit
from stepstream_workers.suites.layers import Proxy

_FUNCTION_MODULES = {
    "observation_fn": navix.observations,
    "reward_fn": navix.rewards,
    "termination_fn": navix.terminations,
    "transitions_fn": navix.transitions,
}
_NOT_RENDERED = ("none", "categorical", "categorical_first_person", "symbolic", "symbolic_first_person")


def names() -> list[str]:
    return list(navix.registry())


def make(name: str, /, **kwargs: object) -> Environment:
    """The environment of that name. It takes what `navix.make` takes, and a function by its name in navix."""
    id = check_name("navix", name, names())
    limit = pop_limit(id, kwargs)
    check_kwargs(id, kwargs, field_names(navix.make(name)))
    kwargs = {key: _function(id, key, value) for key, value in kwargs.items()}
    with blaming_kwargs(id, kwargs):  # such as a size that the name has already fixed
        env = navix.make(name, **kwargs)
    return NavixAdapter(env).environment(limit)


class NavixAdapter(Adapter[navix.Environment]):
    """navix's adapter."""

    suite, n_arguments, limit_shapes_reward = "navix", (1, 2), True

    def __init__(self, env: navix.Environment, params: EnvParams = None) -> None:
        super().__init__(env, params)
        self._refuse_params()
        self._refuse_overrides("step", instead="`_step`")
        self.config = SuiteConfig(int(self.bare.max_steps))
        self.action_space = Discrete(len(getattr(self.env, "action_set", self.bare.action_set)))

    def _core(self, max_steps: int | None) -> navix.Environment:
        return _WithoutReset(self.bare.replace(max_steps=max_steps))

    def _reset(
        self, env: navix.Environment, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, navix.Timestep]:
        timestep = env.reset(key)
        return timestep.observation, self._lean(timestep)

    def _step(
        self,
        env: navix.Environment,
        key: jax.Array,
        state: navix.Timestep,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        new = env.step(state, action)
        return SuiteStep(
            new.observation, self._lean(new), new.reward, new.is_termination(), new.info, new.is_truncation()
        )

    def _render(self, state: navix.Timestep, params: EnvParams, config: SuiteConfig) -> Array:
        return np.asarray(_picture(find_state(state, navix.Timestep).state))

    def _lean(self, timestep: navix.Timestep) -> navix.Timestep:
        """The timestep without its rendered tiles, most of its bytes, unless pixels or wrappers need them."""
        if self.layers:
            return timestep
        needs_tiles = self.bare.observation_fn not in [
            getattr(navix.observations, key) for key in _NOT_RENDERED
        ]
        state = timestep.state if needs_tiles else timestep.state.replace(cache=None)
        return timestep.replace(state=state, observation=None)


class _WithoutReset(Proxy):
    """An environment whose `step` never resets."""

    def step(self, timestep: navix.Timestep, action: Action) -> navix.Timestep:
        return self._target._step(timestep, action)


@jax.jit
def _picture(state: navix.states.State) -> Tree:
    return navix.observations.rgb(state.replace(cache=RenderingCache.init(state.grid)))


def _function(id: str, key: str, value: object) -> object:
    """The function of navix's that an argument names, or else the argument itself."""
    if key not in _FUNCTION_MODULES or not isinstance(value, str):
        return value
    module = _FUNCTION_MODULES[key]
    known = [name for name, f in vars(module).items() if getattr(f, "__module__", None) == module.__name__]
    if value not in known:
        raise JobError(f"{id}: {key}={value!r} is not in {module.__name__}; {nearest(value, known)}")
    return getattr(module, value)
