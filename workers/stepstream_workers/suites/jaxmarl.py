"""JaxMARL. Its dicts by agent become arrays whose first axis is the agents, wherever they are alike.

A game's `done` includes its time limit. So the termination is the `done` of the same step under a later
limit; the compiler drops the rest of that second step.
"""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Hashable, Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, EnvState, Observation
from stepstream_proto.tree import Tree
from stepstream_workers.protocol.environment import form_of
from stepstream_workers.suites.adapter import SuiteConfig, one_step_later

# As it is imported, it sets both streams back to the process's first ones, and then prints.
with mock.patch.multiple(sys, stdout=io.StringIO(), __stdout__=io.StringIO(), stderr=sys.stderr):
    import jaxmarl
from jaxmarl import environments as games
from jaxmarl.environments.smax import map_name_to_scenario

from stepstream_proto.spaces import Dict
from stepstream_workers.loading.ids import check_kwargs, nearest
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.environment import Environment, find_state
from stepstream_workers.suites.adapter import Adapter, SuiteStep
from stepstream_workers.suites.agent_spaces import joint_space
from stepstream_workers.suites.arguments import blaming_kwargs, check_name, constructor_arguments, pop_limit
from stepstream_workers.suites.jaxmarl_limits import TimedGame, is_late, own_limit
from stepstream_workers.suites.jaxmarl_pictures import draw

_MABRAX = "JaxMARL has deprecated its Brax games, which reset inside their step"
REFUSED = {
    **dict.fromkeys(("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3"), _MABRAX),
    "LearnedPolicyEnemySMAX": "its enemy is a network of yours; make it in a factory, and return it",
}
if not games.SUBMODULE_ENVIRONMENTS:
    _ROBOTARIUM = [name for name in jaxmarl.registered_envs if name.startswith("JaxRobotarium")]
    REFUSED |= dict.fromkeys(_ROBOTARIUM, "it needs the jaxrobotarium package, which is not installed")

_MPE_PHYSICS = (
    "accel",
    "c_noise",
    "collide",
    "contact_force",
    "contact_margin",
    "damping",
    "mass",
    "max_speed",
    "moveable",
    "rad",
    "silent",
    "u_noise",
)
"""What MPE reads from its `**kwargs`. It ignores any other name."""
_ALL = "__all__"


def names() -> list[str]:
    return [name for name in jaxmarl.registered_envs if name not in REFUSED]


def make(name: str, /, **kwargs: object) -> Environment:
    """The game of that name. It takes the constructor's arguments; a `scenario` or `layout` may be a name."""
    id = check_name("jaxmarl", name, names(), REFUSED)
    limit = pop_limit(id, kwargs)
    game = jaxmarl.make(name)
    if kwargs:
        check_kwargs(id, kwargs, ["max_steps", *_arguments(game)])
        with blaming_kwargs(id, kwargs):
            game = jaxmarl.make(name, **{key: _read(id, game, key, value) for key, value in kwargs.items()})
    return JaxMarlAdapter(game).environment(limit)


class JaxMarlAdapter(Adapter[games.MultiAgentEnv]):
    """JaxMARL's adapter. An observation has `observation`, and any `action_mask` and `world_state`."""

    suite, n_arguments = "jaxmarl", (1, 3)

    def __init__(self, env: games.MultiAgentEnv, params: EnvParams = None) -> None:
        super().__init__(env, params)
        self._refuse_params()
        self._refuse_overrides("step", instead="`step_env`")
        if any(cls.__name__ == "MABraxEnv" and self.is_own(cls) for cls in type(self.bare).__mro__):
            raise JobError(f"{type(self.bare).__name__} is not supported: {_MABRAX}")
        for layer in self.layers:
            if hasattr(layer.cls, "batch_step"):
                raise JobError(
                    f"the wrapper {layer.name} batches the environment; leave it out: stepstream batches and "
                    "resets by itself"
                )
        self.config = SuiteConfig(own_limit(self.bare))
        self._agents = list(self._attribute(self.env, "agents"))
        self.n_agents = len(self._agents)
        spaces = {agent: self._attribute(self.env, "action_space")(agent) for agent in self._agents}
        self.action_space = joint_space({str(agent): space for agent, space in spaces.items()})
        state = jax.eval_shape(self.bare.reset, jax.random.PRNGKey(0))[1]
        self._state_class = type(state)
        self._mask_method = self._find_mask_method(state, spaces)

    def _core(self, max_steps: int | None) -> games.MultiAgentEnv:
        return TimedGame(self.bare, max_steps)

    def _reset(
        self, env: games.MultiAgentEnv, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, EnvState]:
        obs, state = env.reset(key)
        return self._observation(env, obs, state), state

    def _advance(
        self, key: jax.Array, state: EnvState, action: Action, params: EnvParams, config: SuiteConfig
    ) -> SuiteStep:
        if self.config.max_steps is None:
            return super()._advance(key, state, action, params, config)
        unhurried = super()._advance(key, state, action, params, one_step_later(config))
        if is_late(self.bare) and not self.layers:  # then nothing else sees the limit
            return unhurried
        timed = super()._advance(key, state, action, params, config)
        info = {**timed.info, "agent_terminated": unhurried.info["agent_terminated"]}
        return timed._replace(terminated=unhurried.terminated, info=info)

    def _step(
        self,
        env: games.MultiAgentEnv,
        key: jax.Array,
        state: EnvState,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        obs, state, rewards, dones, info = env.step(key, state, self._own_actions(action))
        each_done = [
            jnp.asarray(dones.get(agent, False), bool) | (dones[_ALL] != 0) for agent in self._agents
        ]
        info = {name: self._joined(value) for name, value in info.items()}
        info["agent_terminated"] = jnp.stack(each_done)
        reward = jnp.stack([jnp.asarray(rewards[agent], jnp.float32).reshape(()) for agent in self._agents])
        return SuiteStep(self._observation(env, obs, state), state, reward, dones[_ALL], info)

    def _render(self, state: EnvState, params: EnvParams, config: SuiteConfig) -> Array:
        return draw(self.bare, jax.tree.map(jnp.asarray, self._bare_state(state)))

    def _own_actions(self, action: Action) -> Tree:
        if isinstance(self.action_space, Dict):
            return {agent: action[str(agent)] for agent in self._agents}
        if self._are_numbered():
            return action
        return dict(zip(self._agents, action, strict=True))

    def _observation(self, env: games.MultiAgentEnv, obs: Observation, state: EnvState) -> dict[str, Tree]:
        by_name = isinstance(obs, Mapping) and self._has_each(obs)
        seen = {name: obs[name] for name in obs if name not in self._agents} if by_name else {}
        if isinstance(obs, tuple) and self._are_numbered():
            obs = dict(enumerate(obs))
        seen["observation"] = self._joined(obs)
        if "world_state" not in seen and hasattr(self.bare, "get_world_state"):
            world = self._attribute(env, "get_world_state")(self._bare_state(state))
            seen["world_state"] = self._joined(world)
        if self._mask_method is not None:
            masks = self._attribute(env, self._mask_method)(self._bare_state(state))
            seen["action_mask"] = self._joined({agent: masks[agent] != 0 for agent in self._agents})
        return seen

    def _joined(self, values: Tree) -> Tree:
        """A dict by agent as arrays with a row for each, if all have one form. Anything else is left."""
        if not isinstance(values, Mapping) or not self._has_each(values):
            return values
        first, *others = members = [values[agent] for agent in self._agents]
        if all(form_of(other) == form_of(first) for other in others):
            return jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
        return dict(zip(map(str, self._agents), members, strict=True))

    def _has_each(self, values: Mapping[Hashable, object]) -> bool:
        return all(agent in values for agent in self._agents)

    def _are_numbered(self) -> bool:
        """Whether the agents are 0, 1 and so on, as STORM's are. It has arrays or tuples for dicts."""
        return self._agents == list(range(len(self._agents)))

    def _bare_state(self, state: EnvState) -> EnvState:
        return find_state(state, self._state_class) if self.layers else state

    def _attribute(self, env: games.MultiAgentEnv, name: str) -> Any:
        """An attribute of the outermost wrapper, or the game's if the wrappers do not pass it on."""
        return getattr(env if hasattr(env, name) else self.bare, name)

    def _find_mask_method(self, state: EnvState, spaces: Mapping[Hashable, object]) -> str | None:
        """The method that gives a flag for each discrete action. JaxNav's has no such meaning."""
        shapes = {agent: (getattr(space, "n", None),) for agent, space in spaces.items()}
        for name in "get_avail_actions", "get_legal_moves":  # the second is Hanabi's
            if hasattr(self.bare, name):
                with contextlib.suppress(NotImplementedError):
                    masks = jax.eval_shape(self._attribute(self.env, name), state)
                    if all(masks[agent].shape == shape for agent, shape in shapes.items()):
                        return name
        return None


def _arguments(game: games.MultiAgentEnv) -> list[str]:
    own = constructor_arguments(type(game))
    if isinstance(game, games.HeuristicEnemySMAX):
        return own + constructor_arguments(games.SMAX)
    return [*own, *_MPE_PHYSICS] if isinstance(game, games.SimpleMPE) else own


def _read(id: str, game: games.MultiAgentEnv, name: str, value: object) -> object:
    """An argument as a config file spells it, in the form that the constructor takes."""
    if name == "scenario" and isinstance(value, str):
        return map_name_to_scenario(value)
    if name == "layout" and isinstance(value, str) and isinstance(game, games.Overcooked):
        if value not in games.overcooked_layouts:
            raise JobError(f"{id} has no layout {value!r}; {nearest(value, games.overcooked_layouts)}")
        return games.overcooked_layouts[value]
    is_array = name in _MPE_PHYSICS or name.startswith("unit_type_")
    return (
        jnp.asarray(value)
        if is_array and isinstance(value, list) and not isinstance(value[0], str)
        else value
    )
