"""The built-in environments: two against Gymnasium's, and the pixel game against its promise."""

import collections
import functools
import itertools

import gymnasium
import jax
import numpy as np
import pytest

from stepstream.envs import Box, Discrete, make_env
from stepstream_workers.envs.cartpole import CartPoleState
from stepstream_workers.envs.pendulum import PendulumState

N = 400
KEYS = np.arange(2 * N, dtype=np.uint32).reshape(N, 2)


def reset_all(env, keys=KEYS):
    return jax.jit(jax.vmap(lambda key: env.reset(key, env.params, env.config)))(keys)


def stepper(env):
    step = jax.jit(jax.vmap(lambda state, action: env.step(KEYS[0], state, action, env.params, env.config)))
    return lambda state, action: jax.tree.map(np.asarray, step(state, action))


def gymnasium_steps(name, settings, states, actions):
    env = gymnasium.make(name).unwrapped
    vars(env).update(settings)
    rows = []
    for state, action in zip(states, actions, strict=True):
        env.reset(seed=0)
        env.state = state.astype(float)
        rows.append(env.step(action)[:3])
    return map(np.array, zip(*rows, strict=True))


@pytest.mark.parametrize(
    ("kwargs", "settings"),
    [
        ({}, {}),
        (
            {"gravity": 3, "cart_mass": 2, "pole_mass": 0.5, "pole_length": 2, "force_magnitude": 4},
            {"gravity": 3, "total_mass": 2.5, "masspole": 0.5, "length": 2, "polemass_length": 1}
            | {"force_mag": 4},
        ),
    ],
)
def test_cartpole_moves_as_gymnasiums(kwargs, settings):
    rng = np.random.default_rng(0)
    states = (rng.uniform(-1, 1, (N, 4)) * [2.6, 3, 0.25, 3]).astype(np.float32)
    actions, t = rng.integers(2, size=N), rng.integers(498, 500, N)
    env = make_env("cartpole-control", **kwargs)
    obs, state, reward, done, info = stepper(env)(CartPoleState(*states.T, t), actions)
    expected_obs, expected_reward, terminated = gymnasium_steps("CartPole-v1", settings, states, actions)
    np.testing.assert_allclose(np.stack(obs, -1), expected_obs, atol=1e-5)
    np.testing.assert_array_equal(state[:4], obs)
    np.testing.assert_array_equal(reward, expected_reward)
    np.testing.assert_array_equal(info["terminated"], terminated)
    np.testing.assert_array_equal(info["truncated"], t == 499)
    np.testing.assert_array_equal(done, terminated | (t == 499))
    assert len(set(zip(terminated, t, strict=True))) == 4


@pytest.mark.parametrize(
    ("kwargs", "settings"), [({}, {}), ({"gravity": 3, "mass": 2, "length": 0.5}, {"g": 3, "m": 2, "l": 0.5})]
)
def test_pendulum_moves_as_gymnasiums(kwargs, settings):
    rng = np.random.default_rng(0)
    states = (rng.uniform(-1, 1, (N, 2)) * [10, 8]).astype(np.float32)
    actions, t = rng.uniform(-3, 3, (N, 1)).astype(np.float32), rng.integers(198, 200, N)
    env = make_env("pendulum-control", **kwargs)
    obs, _, reward, done, info = stepper(env)(PendulumState(*states.T, t), actions)
    expected_obs, expected_reward, _ = gymnasium_steps("Pendulum-v1", settings, states, actions)
    np.testing.assert_allclose(np.stack(obs, -1), expected_obs, atol=1e-5)
    np.testing.assert_allclose(reward, expected_reward, atol=1e-4)
    np.testing.assert_array_equal(done, t == 199)
    np.testing.assert_array_equal(info["truncated"], done)
    assert not info["terminated"].any()


@pytest.mark.parametrize(
    ("id", "bounds", "space"),
    [("cartpole-control", [0.05] * 4, Discrete(2)), ("pendulum-control", [np.pi, 1], Box(-2, 2, (1,)))],
)
def test_starts_fill_gymnasiums_range(id, bounds, space):
    env = make_env(id)
    *start, t = reset_all(env)[1]
    relative = np.stack(start, -1) / bounds
    assert not np.any(t) and np.abs(relative).max() <= 1
    assert (relative.min(0) < -0.9).all() and (relative.max(0) > 0.9).all()
    assert env.get_action_space(env.config) == space


@functools.cache
def every_catch_game():
    """Frames `[game, 6, 84, 84]`, actions and rewards `[game, 5]`, for each start and series of actions."""
    env = make_env("catch-pixels")
    frames, starts = jax.tree.map(np.asarray, reset_all(env))
    distinct = np.unique(np.stack(starts), axis=1, return_index=True)[1]
    plans = np.array(list(itertools.product(range(3), repeat=5)), np.int32)
    start, actions = np.repeat(distinct, len(plans)), np.tile(plans, (len(distinct), 1))
    state, seen, rewards = jax.tree.map(lambda leaf: leaf[start], starts), [frames[start]], []
    step = stepper(env)
    for t in range(5):
        frame, state, reward, done, _ = step(state, actions[:, t])
        assert (done == (t == 4)).all()
        seen.append(frame)
        rewards.append(reward)
    # A cell is 7 pixels wide, so these few hold all that a frame says.
    assert all(np.array_equal(f, f[:, ::7, ::7].repeat(7, 1).repeat(7, 2)) for f in (seen[0], seen[-1]))
    assert (seen[0].shape[1:], seen[0].dtype) == ((84, 84), np.uint8)
    return start, np.stack([frame[:, ::7, ::7] for frame in seen], 1), actions, np.stack(rewards, 1)


def most_starts_won(n_frames):
    """The best share of starts that a policy of the last `n_frames` frames can win, by exhaustive search."""
    start, frames, actions, rewards = every_catch_game()
    wins = collections.defaultdict(list)  # start -> each way to win, as {what is seen: the action}
    for game in np.flatnonzero(rewards.sum(1) == 1):
        seen = [frames[game, max(0, t + 1 - n_frames) : t + 1].tobytes() for t in range(5)]
        wins[start[game]].append(dict(zip(seen, actions[game], strict=True)))

    @functools.cache
    def best(starts, policy=frozenset()):
        if not starts:
            return 0
        chosen, later = dict(policy), {seen for s in starts[1:] for way in wins[s] for seen in way}
        ways = [way for way in wins[starts[0]] if all(chosen.get(seen, a) == a for seen, a in way.items())]
        options = [(0, chosen), *((1, chosen | way) for way in ways)]
        return max(
            won + best(starts[1:], frozenset(item for item in acts.items() if item[0] in later))
            for won, acts in options
        )

    return best(tuple(sorted(set(start), key=lambda s: frames[start == s][0, 0, -1].argmax()))) / len(
        set(start)
    )


def test_catch_cannot_be_won_from_one_frame_but_can_from_two():
    assert (most_starts_won(1), most_starts_won(2)) == (0.5, 1)


def test_catch_rewards_only_the_landing():
    rewards = every_catch_game()[3]
    assert not rewards[:, :-1].any() and set(rewards[:, -1]) == {-1, 1}


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"gravty": 1}, "takes no argument 'gravty'; did you mean 'gravity'"),
        ({"gravity": "high"}, "gravity='high' is not a number"),
        ({"gravity": float("nan")}, "gravity=nan is not a number"),
        ({"max_steps": 0}, "max_steps=0 is no time limit"),
        ({"max_steps": 2.5}, "max_steps=2.5 is no time limit"),
    ],
)
def test_bad_settings_are_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_env("cartpole-control", **kwargs)
