"""pgx's board and card games. Players move in turn, so a step is one move, and has a reward for each."""

from __future__ import annotations

import io

import jax
import numpy as np
import pgx

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, Observation
from stepstream_proto.spaces import Discrete
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.protocol.environment import Environment, find_state
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep
from stepstream_workers.suites.arguments import blaming_kwargs, check_name, constructor_arguments, pop_limit

REFUSED = {"bridge_bidding": "it needs a downloaded table of deals; make it in a factory, and return it"}


def names() -> list[str]:
    return list(pgx.available_envs())


def make(name: str, /, **kwargs: object) -> Environment:
    """The environment of that name. It takes the constructor's arguments, such as Go's `size` and `komi`."""
    id = check_name("pgx", name, names(), REFUSED)
    limit = pop_limit(id, kwargs)
    game = pgx.make(name)
    if kwargs:
        check_kwargs(id, kwargs, ["max_steps", *constructor_arguments(type(game))])
        size = {"size": int(name.rpartition("x")[2])} if name.startswith("go_") else {}
        with blaming_kwargs(id, kwargs):
            return PgxAdapter(type(game)(**size | kwargs)).environment(limit)
    return PgxAdapter(game).environment(limit)


class PgxAdapter(Adapter[pgx.Env]):
    """pgx's adapter. An observation has `current_player`, and that player's view and `action_mask`."""

    suite, n_arguments, takes_turns = "pgx", (1, 3), True

    def __init__(self, env: pgx.Env, params: EnvParams = None) -> None:
        super().__init__(env, params)
        self._refuse_params()
        self.config = SuiteConfig(None)
        state = find_state(jax.eval_shape(self.env.init, jax.random.PRNGKey(0)), pgx.State)
        self.action_space = Discrete(state.legal_action_mask.shape[-1])
        self.n_agents = state.rewards.size

    def _reset(
        self, env: pgx.Env, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, pgx.State]:
        state = env.init(key)
        return _observation(find_state(state, pgx.State)), state

    def _step(
        self,
        env: pgx.Env,
        key: jax.Array,
        state: pgx.State,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        state = env.step(state, action, key)
        game = find_state(state, pgx.State)
        return SuiteStep(_observation(game), state, game.rewards, game.terminated, {}, game.truncated)

    def _render(self, state: pgx.State, params: EnvParams, config: SuiteConfig) -> Array:
        import resvg_py
        from PIL import Image

        png = resvg_py.svg_to_bytes(svg_string=find_state(state, pgx.State).to_svg(), background="white")
        with Image.open(io.BytesIO(bytes(png))) as picture:
            return np.asarray(picture.convert("RGB"))


def _observation(state: pgx.State) -> dict[str, jax.Array]:
    return {
        "observation": state.observation,
        "action_mask": state.legal_action_mask,
        "current_player": state.current_player,
    }
