"""pgx's own objects, its players and its legal moves."""

import jax
import numpy as np
import pytest
from own_objects import KEY, ends, run, sent, step_keys

from stepstream.envs import adapt, make_env, make_frame_stack_env
from stepstream_workers.envs import build_env
from stepstream_workers.loading import ids
from stepstream_workers.random_policy import random_policy

pytestmark = pytest.mark.suite
TOP_ROW = [0, 3, 1, 4, 2]  # whoever begins wins with these


@pytest.fixture
def game():
    import pgx

    return pgx.make("tic_tac_toe")


class Doubled:
    def __init__(self, env):
        self.env = env

    def init(self, key):
        return self.env.init(key)

    def step(self, state, action, key):
        state = self.env.step(state, action, key)
        return state.replace(rewards=2 * state.rewards)


class Restarting(Doubled):
    def step(self, state, action, key):
        state = self.env.step(state, action, key)
        return jax.lax.cond(state.terminated, lambda: self.env.init(key), lambda: state)


def test_the_players_take_turns_and_the_last_step_shows_the_whole_board(game):
    first = int(game.init(KEY).current_player)
    steps = run(sent(adapt(Doubled(game))), TOP_ROW)
    assert steps.obs["current_player"].tolist() == [1 - first, first, 1 - first, first, 1 - first]
    assert (ends(steps.terminated), ends(steps.truncated)) == (5, None)
    assert (steps.reward[-1, first], steps.reward[-1, 1 - first]) == (2, -2) and not steps.reward[:-1].any()
    assert steps.obs["observation"][-1].sum() == 5
    assert steps.obs["action_mask"].sum(-1).tolist() == [8, 7, 6, 5, 9]


def test_an_illegal_move_loses_the_game(game):
    steps = run(adapt(game), [4, 4])
    assert ends(steps.terminated) == 2 and steps.reward[1, steps.obs["current_player"][0]] == -1


def test_the_random_policy_makes_every_legal_move_and_no_other(game):
    env = adapt(game)
    obs = jax.tree.map(lambda leaf: leaf[-1], run(env, TOP_ROW[:4]).obs)
    moves = jax.jit(jax.vmap(lambda key: random_policy(env, KEY).act(None, key, obs, None, None)[0]))
    assert set(moves(step_keys(64)).tolist()) == {2, 5, 6, 7, 8}


def test_kwargs_reach_the_constructor():
    for id, kwargs, moves in [("pgx/go_9x9", {"size": 5}, 26), ("pgx/go_9x9", {"komi": 0.5}, 82)]:
        env = make_env(id, **kwargs)
        assert env.get_action_space(env.config).n == moves


def test_refusals_name_the_cause(game):
    assert "pgx/chess" in ids.suite_ids("pgx") and "pgx/bridge_bidding" not in ids.suite_ids("pgx")
    for make, message in [
        (lambda: make_env("pgx/tictactoe"), "did you mean 'tic_tac_toe'"),
        (lambda: make_env("pgx/bridge_bidding"), "needs a downloaded table"),
        (lambda: make_env("pgx/hex", sise=3), "did you mean 'size'"),
        (lambda: make_env("pgx/hex", size="big"), "cannot be made with size='big'"),
        (lambda: adapt(game, {"size": 3}), "takes no params"),
        (lambda: adapt(Restarting(game)), "Restarting resets the environment"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize("layout", ["flat", "stacked", "channels"])
def test_the_views_of_two_players_are_not_stacked(layout):
    with pytest.raises(ValueError, match="would mix the views of 2 players"):
        make_frame_stack_env(build_env("pgx/tic_tac_toe"), 2, layout=layout)


def test_a_game_for_one_is_stacked_but_for_its_mask():
    env = make_env("pgx/2048")
    plain, stacked = run(env, [0, 1]).obs, run(make_frame_stack_env(env, 2), [0, 1]).obs
    np.testing.assert_array_equal(stacked["observation"][-1], plain["observation"].ravel())
    np.testing.assert_array_equal(stacked["action_mask"], plain["action_mask"])
