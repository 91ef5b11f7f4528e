"""navix, through `_step`: the public `step` spends the call after an episode's end on a reset."""

from __future__ import annotations

from typing import Any

import jax
import navix
from navix.rendering.cache import RenderingCache

from stepstream_proto.spaces import Discrete
from stepstream_workers.envs.drawing import find_state
from stepstream_workers.envs.environment import Environment
from stepstream_workers.loading.ids import check_kwargs, nearest
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep
from stepstream_workers.suites.arguments import check_name, field_names, pop_limit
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


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes what `navix.make` takes. A function may be given by its name in navix: `observation_fn="rgb"`."""
    id = check_name("navix", name, names())
    limit = pop_limit(id, kwargs)
    check_kwargs(id, kwargs, field_names(navix.make(name)))
    kwargs = {key: _function(id, key, value) for key, value in kwargs.items()}
    try:
        env = navix.make(name, **kwargs)
    except TypeError as error:  # such as a size that the name has already fixed
        raise JobError(f"{id} cannot take {', '.join(kwargs)}: {error}") from error
    return NavixAdapter(env).environment(limit)


def adapt(env: Any, params: Any) -> Environment:
    return NavixAdapter(env, params).environment()


class NavixAdapter(Adapter):
    suite, n_arguments, limit_shapes_reward = "navix", (1, 2), True

    def __init__(self, env: Any, params: Any = None) -> None:
        super().__init__(env, params)
        self._refuse_params()
        self._refuse_overrides("step", instead="`_step`")
        self.config = SuiteConfig(int(self.bare.max_steps))
        self.action_space = Discrete(len(getattr(self.env, "action_set", self.bare.action_set)))

    def _core(self, max_steps: int | None) -> Any:
        return _WithoutReset(self.bare.replace(max_steps=max_steps))

    def _reset(self, env: Any, key: Any, params: Any, config: Any) -> tuple[Any, Any]:
        timestep = env.reset(key)
        return timestep.observation, self._lean(timestep)

    def _step(self, env: Any, key: Any, state: Any, action: Any, params: Any, config: Any) -> SuiteStep:
        new = env.step(state, action)
        return SuiteStep(
            new.observation, self._lean(new), new.reward, new.is_termination(), new.info, new.is_truncation()
        )

    def _render(self, state: Any, params: Any, config: Any) -> Any:
        return _picture(find_state(state, navix.Timestep).state)

    def _lean(self, timestep: Any) -> Any:
        """The rendered tiles are most of a state's bytes, and only pixels or wrappers need them."""
        if self.layers:
            return timestep
        needs_tiles = self.bare.observation_fn not in [
            getattr(navix.observations, key) for key in _NOT_RENDERED
        ]
        state = timestep.state if needs_tiles else timestep.state.replace(cache=None)
        return timestep.replace(state=state, observation=None)


class _WithoutReset(Proxy):
    def step(self, timestep: Any, action: Any) -> Any:
        return self._target._step(timestep, action)


@jax.jit
def _picture(state: Any) -> Any:
    return navix.observations.rgb(state.replace(cache=RenderingCache.init(state.grid)))


def _function(id: str, key: str, value: Any) -> Any:
    if key not in _FUNCTION_MODULES or not isinstance(value, str):
        return value
    module = _FUNCTION_MODULES[key]
    known = [name for name, f in vars(module).items() if getattr(f, "__module__", None) == module.__name__]
    if value not in known:
        raise JobError(f"{id}: {key}={value!r} is not in {module.__name__}; {nearest(value, known)}")
    return getattr(module, value)
