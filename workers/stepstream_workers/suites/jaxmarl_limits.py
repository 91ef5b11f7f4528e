"""The time limits of JaxMARL's games, which all report theirs as a plain `done`, and each in its own way."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxmarl import environments as games

from stepstream_proto.pytrees import Action, EnvState
from stepstream_proto.tree import Tree
from stepstream_workers.loading.versions import package_of
from stepstream_workers.suites.layers import Proxy, copy_with

_LATE = games.SimpleMPE, games.SMAX, games.HeuristicEnemySMAX, games.LearnedPolicyEnemySMAX
"""The games that compare the step count with `max_steps` before they add to it, and so overrun."""
_IN_ROUNDS = games.CoinGame, games.InTheGrid, games.InTheGrid_2p, games.InTheMatrix
"""The games that play a number of rounds of a fixed length, and never end otherwise."""


def own_limit(game: games.MultiAgentEnv) -> int | None:
    """The game's time limit, if it has one."""
    if isinstance(game, _IN_ROUNDS):
        return int(game.num_inner_steps * game.num_outer_steps)
    limit = getattr(game, "max_steps", None)
    return None if limit is None else int(limit)


def is_late(game: games.MultiAgentEnv) -> bool:
    """Whether it is one of the suite's that overrun. Nothing but `done` depends on their limit."""
    return isinstance(game, _LATE) and package_of(type(game).step_env) == "jaxmarl"


class TimedGame(Proxy):
    """A game whose `step` never resets, and is done after exactly `max_steps` if it has a limit at all."""

    def __init__(self, game: games.MultiAgentEnv, max_steps: int | None) -> None:
        super().__init__(game if max_steps is None else _with_max_steps(game, max_steps - is_late(game)))
        self._max_steps = max_steps

    def step(
        self, key: jax.Array, state: EnvState, actions: Action, reset_state: EnvState = None
    ) -> tuple[Tree, ...]:
        game = self._target
        obs, state, rewards, dones, info = game.step_env(key, state, actions)
        if isinstance(game, _IN_ROUNDS):
            played = jnp.int32(state.outer_t) * game.num_inner_steps + jnp.int32(state.step)
            dones = dict.fromkeys(dones, played >= self._max_steps)
        return obs, state, rewards, dones, info


def _with_max_steps(game: games.MultiAgentEnv, max_steps: int) -> games.MultiAgentEnv:
    """A copy with that limit, which may be that of a game inside it, as where SMAX has a scripted enemy."""
    changes = {
        name: _with_max_steps(inner, max_steps)
        for name, inner in vars(game).items()
        if isinstance(inner, games.MultiAgentEnv)
    }
    return copy_with(game, **changes, **({"max_steps": max_steps} if hasattr(game, "max_steps") else {}))
