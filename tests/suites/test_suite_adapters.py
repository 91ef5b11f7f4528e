"""The adapters against each suite's own API. A missing suite fails: select with `-k`, as .ci/suites does."""

import json
import re

import jax
import numpy as np
import pytest
from suite_oracles import IN_PROCESS, LANES, SEED, Api, assert_matches_suite, each, play

import stepstream
from stepstream.cli.check import envs as envs_command
from stepstream.envs import make_array_obs_env, make_env, make_frame_stack_env
from stepstream_workers.envs import build_env
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.loading import ids
from stepstream_workers.random_policy import random_policy

pytestmark = pytest.mark.suite
KEY = jax.random.PRNGKey(0)


def play_adapter(case):
    env = build_env(case.id, case.env_kwargs)

    def step(key, state, action):
        obs, state, reward, done, info = env.step(key, state, action, env.params, env.config)
        return obs, state, reward, info["terminated"], info["truncated"], done

    act = jax.jit(jax.vmap(lambda key, obs: random_policy(env, KEY).act(None, key, obs, None, None)[0]))
    api = Api(lambda key: env.reset(key, env.params, env.config), step).compiled()
    return play(api, lambda t, obs: act(lane_keys(SEED, 0, t, LANES, Purpose.ACT), obs))


@each(IN_PROCESS)
def test_adapter_equals_the_suite_step_for_step(case):
    assert_matches_suite(case, play_adapter(case))


def test_the_comparison_notices_a_reset_frame_in_place_of_the_final_one_in_gymnax():
    case = next(case for case in IN_PROCESS if case.id == "gymnax/CartPole-v1")
    trace = play_adapter(case)
    obs = np.where(trace.truncated[..., None], trace.init_obs, trace.obs)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches_suite(case, trace._replace(obs=obs))


def names_to_trace(suite):
    """All of a small suite; of a slow one, those whose observations or actions are of another kind."""
    some = {
        "brax": ["fast", "hopper"],
        "craftax": ["Craftax-Symbolic-v1"],
        "jaxmarl": ["MPE_simple_tag_v3", "coin_game", "switch_riddle"],
        "jumanji": ["BinPack-v2", "Game2048-v1", "MultiCVRP-v0", "RubiksCube-v0", "Snake-v1", "Tetris-v0"],
        "navix": [
            "Navix-DoorKey-8x8-v0",
            "Navix-Dynamic-Obstacles-5x5-v0",
            "Navix-FourRooms-v0",
            "Navix-KeyCorridorS3R1-v0",
        ],
        "pgx": ["2048", "kuhn_poker"],
        "playground": ["PendulumSwingup"],
        "xminigrid": ["MiniGrid-MemoryS8", "XLand-MiniGrid-R1-9x9"],
    }
    listed = ids.suite_ids(suite)
    chosen = [f"{suite}/{name}" for name in some.get(suite, ())] or listed
    assert chosen and set(chosen) <= set(listed)
    return chosen


@pytest.mark.parametrize("suite", [suite for suite in ids.SUITES if suite not in ids.HOST_SUITES])
def test_reset_and_step_agree_on_types_under_typed_keys_and_traced_params(suite):
    for id in names_to_trace(suite):
        env = build_env(id)

        def first_step(key, params, env=env):
            obs, state = env.reset(key, params, env.config)
            action = random_policy(env, key).act(None, jax.random.key_data(key), obs, None, None)[0]
            return (obs, state), env.step(key, state, action, params, env.config)

        begun, (obs, state, reward, done, info) = jax.eval_shape(first_step, jax.random.key(0), env.params)
        assert jax.tree.flatten(begun) == jax.tree.flatten((obs, state)), id
        assert reward.ndim <= (suite in ("jaxmarl", "pgx")), id
        assert (reward.dtype, done.shape) == (np.float32, ()), id
        assert info["terminated"].dtype == info["truncated"].dtype == bool, id


@pytest.mark.parametrize(
    ("id", "limit"),
    [
        ("gymnax/Pendulum-v1", 200),
        ("jumanji/RubiksCube-partly-scrambled-v0", 20),
        ("myriad/pendulum-control", 200),
        ("navix/Navix-Empty-5x5-v0", 100),
        ("xminigrid/MiniGrid-Empty-5x5", 100),
    ],
)
def test_max_episode_steps_outlasts_the_suites_own_limit(id, limit):
    assert make_env(id).config.max_steps == limit
    env = build_env(id, max_episode_steps=limit + 7)
    action = env.get_action_space(env.config).sample(KEY)  # the same one for ever reaches no goal

    def step(state, _):
        _, state, _, done, info = env.step(KEY, state, action, env.params, env.config)
        return state, (done, info["terminated"])

    _, (done, terminated) = jax.lax.scan(step, env.reset(KEY, env.params, env.config)[1], length=limit + 7)
    assert np.flatnonzero(done).tolist() == [limit + 6]
    assert not terminated.any()


@pytest.mark.parametrize(
    ("id", "kwargs", "message"),
    [
        ("brax/hoper", {}, "no environment 'hoper'; did you mean 'hopper'"),
        ("brax/hopper", {"backed": "spring"}, "no argument 'backed'; did you mean 'backend'"),
        ("craftax/Craftax-Classic", {}, "did you mean 'Craftax-Classic-"),
        ("craftax/Craftax-Classic-Symbolic-v1", {"day_lenght": 1}, "did you mean 'day_length'"),
        ("gymnax/MNISTBandit-bsuite", {}, "not supported: it downloads"),
        ("gymnax/cartpole-v1", {}, "did you mean 'CartPole-v1'"),
        ("gymnax/CartPole-v1", {"gravty": 1}, "did you mean 'gravity'"),
        ("gymnax/CartPole-v1", {"gravity": "high"}, "gravity='high' is not a number"),
        ("gymnax/CartPole-v1", {"max_steps": 5, "max_steps_in_episode": 6}, "same setting"),
        ("jumanji/Sokoban-v0", {}, "not supported: it downloads"),
        ("jumanji/Maze-v0", {"time_limit": 0}, "no time limit"),
        ("myriad/cartpole-control", {"gravty": 1}, "did you mean 'gravity'"),
        ("navix/Navix-Empty-5x5-v0", {"observation_fn": "symbolc"}, "did you mean 'symbolic'"),
        ("navix/Navix-Empty-5x5-v0", {"height": 9}, "cannot be made with height=9"),
        ("xminigrid/MiniGrid-Empty-5x5", {"viewsize": 3}, "did you mean 'view_size'"),
    ],
)
def test_refusals_name_the_cause(id, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_env(id, **kwargs)


@pytest.mark.parametrize("id", ["brax/inverted_pendulum", "playground/CartpoleBalance"])
def test_physics_asks_for_full_precision_in_every_matrix_product(id):
    env = make_env(id)

    def first_step(key):
        state = env.reset(key, env.params, env.config)[1]
        return env.step(key, state, np.zeros(1), env.params, env.config)

    products = re.findall(r"stablehlo\.dot_general.*", jax.jit(first_step).lower(KEY).as_text())
    assert products and all("HIGHEST" in product for product in products)


def test_check_passes_the_adapter_for_gymnax_but_not_its_own_auto_reset():
    import gymnax

    assert stepstream.check({"env": "gymnax/CartPole-v1"}, measure=False).findings == []
    env, params = gymnax.make("CartPole-v1")

    def step(key, state, action, *_):
        obs, state, reward, terminated, truncated, _ = env.step(key, state, action, params)
        return obs, state, reward, terminated | truncated, {}

    naive = make_env()._replace(reset=lambda key, *_: env.reset(key, params), step=step)
    with pytest.raises(ValueError, match="resets by itself"):
        stepstream.check(naive, measure=False)


def test_envs_lists_gymnax_without_what_is_refused(capsys):
    envs_command("gymnax", as_json=True)
    listed = json.loads(capsys.readouterr().out)["gymnax"]["ids"]
    assert "gymnax/Seaquest-MinAtar" in listed and "gymnax/MNISTBandit-bsuite" not in listed


def test_navix_takes_an_observation_function_by_name():
    env = make_env("navix/Navix-Empty-5x5-v0", observation_fn="rgb")
    assert env.get_obs_shape(env.config) == (40, 40, 3)


def test_stacking_leaves_jumanjis_mask_as_it_is():
    env = make_frame_stack_env(make_env("jumanji/Maze-v0"), 3)
    shapes = env.get_obs_shape(env.config)
    assert (shapes.walls, shapes.agent_position.row, shapes.action_mask) == ((300,), (3,), (4,))


def test_jumanjis_agents_are_not_flattened_by_a_stack():
    with pytest.raises(ValueError, match="would join the rows of 2 agents"):
        make_frame_stack_env(make_env("jumanji/LevelBasedForaging-v0"), 3)


@pytest.mark.parametrize("name", ["cartpole-control", "pendulum-control", "ccasr-gfp-control"])
def test_wrappers_equal_those_of_myriad(name):
    from myriad import envs
    from myriad.envs import wrappers

    def rollout(env):
        def step(state, key):
            action = env.get_action_space(env.config).sample(key)
            result = env.step(key, state, action, env.params, env.config)
            return result[1], result

        obs, state = env.reset(KEY, env.params, env.config)
        return jax.tree.leaves((obs, state, jax.lax.scan(step, state, jax.random.split(KEY, 6))))

    inner = envs.make_env(name)
    for ours, theirs in [
        (make_array_obs_env(inner), wrappers.make_array_obs_env(inner)),
        (make_frame_stack_env(inner, 4), wrappers.make_frame_stack_env(inner, 4)),
    ]:
        for actual, expected in zip(rollout(ours), rollout(theirs), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
        assert ours.get_obs_shape(ours.config) == theirs.get_obs_shape(theirs.config)
