"""Each suite's own API, as an oracle for the adapters and the service. Nothing here uses an adapter."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from game_oracles import jaxmarl_api, pgx_api

from stepstream_proto import tree
from stepstream_workers.keys import Purpose, lane_keys

SEED, LANES, STEPS = 5, 32, 64


class Case(NamedTuple):
    id: str
    max_steps: int | None
    ends: str  # the kinds of end that random play must show, or the comparison proves too little
    kwargs: tuple = ()  # a function stands for its result, which may need the suite

    @property
    def suite(self):
        return self.id.split("/")[0]

    @property
    def suite_kwargs(self):
        return {name: value() if callable(value) else value for name, value in self.kwargs}

    @property
    def env_kwargs(self):
        return self.suite_kwargs | ({"max_steps": self.max_steps} if self.max_steps else {})


def _small_field():
    """One on which random foragers find food."""
    from jumanji.environments.routing.lbf.generator import RandomGenerator

    return RandomGenerator(grid_size=5, num_agents=3, num_food=1, fov=5)


BOTH = "terminated truncated"
ZOMBIES = (("spawn_zombie_base_chance", 1.0),)  # so that some players die early
SKIRMISH = ("num_allies", 1), ("num_enemies", 1), ("map_width", 8), ("map_height", 8)
SERVED = [
    Case("brax/inverted_pendulum", 5, BOTH),
    Case("craftax/Craftax-Classic-Symbolic-v1", 40, BOTH, ZOMBIES),
    Case("gymnax/Breakout-MinAtar", 12, BOTH),
    Case("jumanji/Connector-v3", 30, BOTH),
    Case("jumanji/Maze-v0", 12, BOTH),
    Case("jumanji/Minesweeper-v0", None, "terminated"),
    Case("myriad/cartpole-control", 15, BOTH),
    Case("navix/Navix-Empty-Random-5x5-v0", 15, BOTH),
    Case("xminigrid/MiniGrid-EmptyRandom-5x5", 15, BOTH),
]
# Compiles are dear, so these have their adapters compared without the service, and the above only with it.
IN_PROCESS = [
    Case("gymnax/CartPole-v1", 15, BOTH, (("gravity", 20.0),)),
    Case("gymnax/Pendulum-v1", 9, "truncated"),
    Case("jaxmarl/MPE_simple_speaker_listener_v4", 9, "truncated"),
    Case("jaxmarl/SMAX", 6, BOTH, SKIRMISH),
    Case("jumanji/Cleaner-v0", 9, "truncated"),
    Case("jumanji/LevelBasedForaging-v0", 30, BOTH, (("generator", _small_field),)),
    Case("jumanji/SearchAndRescue-v0", 20, BOTH, (("target_contact_range", 0.45),)),
    Case("myriad/ccasr-gfp-control", 9, "truncated"),
    Case("myriad/pendulum-control", 9, "truncated"),
    Case("pgx/tic_tac_toe", 7, BOTH),
    Case("playground/CartpoleBalance", 9, "truncated", (("action_repeat", 2),)),
]


def each(cases):
    """Parametrises a test by `case`, with the suite's name in the test's id for `-k`."""
    return pytest.mark.parametrize("case", cases, ids=[case.id for case in cases])


class Api(NamedTuple):
    reset: Callable  # key -> obs, state
    step: Callable  # key, state, action -> obs, state, reward, terminated, truncated, done

    def compiled(self):
        return Api(*(jax.jit(jax.vmap(function)) for function in self))


class Trace(NamedTuple):
    """Leading axes are [STEPS, LANES], but [LANES] for `first_obs`."""

    first_obs: Any
    act: Any
    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    init_obs: Any  # valid where an episode ended


def play(api, choose):
    """Plays a compiled Api under worker 0's keys. `choose(t, obs)` gives the lanes' actions."""
    first_obs, state = api.reset(lane_keys(SEED, 0, 0, LANES, Purpose.RESET))
    seen, rows = first_obs, []
    for t in range(STEPS):
        act = _on_host(choose(t, seen))
        stepped = api.step(lane_keys(SEED, 0, t, LANES, Purpose.STEP), _on_host(state), act)
        obs, state, reward, terminated, truncated, done = _on_host(stepped)
        terminated, truncated, done = (flag.astype(bool) for flag in (terminated, truncated, done))
        np.testing.assert_array_equal(done, terminated | truncated)
        init_obs, fresh = _on_host(api.reset(lane_keys(SEED, 0, t + 1, LANES, Purpose.RESET)))
        seen, state = jax.tree.map(functools.partial(_where, done), (init_obs, fresh), (obs, state))
        rows.append((act, obs, reward, terminated, truncated, init_obs))
    return Trace(first_obs, *jax.tree.map(lambda *leaves: np.stack(leaves), *rows))


def assert_matches_suite(case, trace):
    """The suite, given the trace's actions, gives the same trace."""
    expected = play(oracle(case), lambda t, obs: jax.tree.map(lambda leaf: leaf[t], trace.act))
    for kind in case.ends.split():
        assert getattr(expected, kind).any(), f"no episode was {kind}"
    if expected.reward.ndim == 3 and "speaker" not in case.id:  # whose two agents share one
        assert np.ptp(expected.reward, axis=-1).any(), "all agents always had the same reward"
    np.testing.assert_array_equal(trace.terminated, expected.terminated)
    np.testing.assert_array_equal(trace.truncated, expected.truncated)
    _assert_same(trace.reward, expected.reward.astype(np.float32))
    _assert_same(trace.first_obs, expected.first_obs)
    _assert_same(trace.obs, expected.obs)
    ended = expected.terminated | expected.truncated
    _assert_same(trace.init_obs, expected.init_obs, ended)


@functools.cache
def oracle(case):
    name = case.id.split("/")[1]
    return Api(*_ORACLES[case.suite](name, case.max_steps, **case.suite_kwargs)).compiled()


def _assert_same(actual, expected, where=...):
    actual, expected = dict(tree.items(actual)), dict(tree.items(expected))
    assert actual.keys() == expected.keys()
    for path, leaf in expected.items():
        assert (actual[path].shape, actual[path].dtype) == (leaf.shape, leaf.dtype), path
        # Floats differ in their last bits between two compilations of the same code.
        tolerance = 1e-4 if leaf.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual[path][where], leaf[where], tolerance, tolerance, err_msg=str(path))


def _on_host(values):
    return jax.tree.map(np.asarray, values)


def _where(done, fresh, old):
    return np.where(done.reshape(-1, *[1] * (old.ndim - 1)), fresh, old)


def _brax(name, limit):
    from brax import envs

    env = envs.get_environment(name)

    def reset(key):
        state = env.reset(key)
        return state.obs, (state, 0)

    def step(key, carry, action):
        state, t = env.step(carry[0], action), carry[1] + 1
        return state.obs, (state, t), state.reward, state.done, t >= limit, (state.done > 0) | (t >= limit)

    return Api(reset, step)


def _craftax(name, limit, **kwargs):
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=False)
    params = env.default_params.replace(max_timesteps=limit, **kwargs)

    def step(key, state, action):
        obs, state, reward, done, _ = env.step(key, state, action, params)
        return obs, state, reward, env.is_terminal(state, env.default_params), state.timestep >= limit, done

    return Api(lambda key: env.reset(key, params), step)


def _gymnax(name, limit, **kwargs):
    import gymnax

    env, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=limit, **kwargs)

    def step(key, state, action):
        obs, state, reward, terminated, _ = env.step_env(key, state, action, params)
        truncated = env.is_truncated(state, params)
        return obs, state, reward, terminated, truncated, terminated | truncated

    return Api(lambda key: env.reset(key, params), step)


def _jumanji(name, limit, **kwargs):
    import jumanji

    env = jumanji.make(name, **({"time_limit": limit} if limit else {}), **kwargs)
    unhurried = jumanji.make(name, **kwargs)

    def reset(key):
        state, timestep = env.reset(key)
        return timestep.observation, state

    def step(key, state, action):
        terminated = unhurried.step(state, action)[1].last()
        state, timestep = env.step(state, action)
        truncated = getattr(state, "step" if "Rescue" in name else "step_count") >= limit if limit else False
        return timestep.observation, state, timestep.reward, terminated, truncated, timestep.last()

    return Api(reset, step)


def _myriad(name, limit):
    from myriad.envs import make_env

    env, unhurried = make_env(name, max_steps=limit), make_env(name)

    def reset(key):
        obs, state = env.reset(key, env.params, env.config)
        return obs.to_array(), state

    def step(key, state, action):
        terminated = unhurried.step(key, state, action, unhurried.params, unhurried.config)[3]
        obs, state, reward, done, _ = env.step(key, state, action, env.params, env.config)
        return obs.to_array(), state, reward, terminated, state.t >= limit, done

    return Api(reset, step)


def _navix(name, limit):
    import navix

    env = navix.make(name, max_steps=limit)

    def reset(key):
        timestep = env.reset(key)
        return timestep.observation, timestep

    def step(key, timestep, action):
        new = env.step(timestep, action)
        return new.observation, new, new.reward, new.is_termination(), new.t >= limit, new.is_done()

    return Api(reset, step)


def _playground(name, limit, action_repeat):
    from brax.envs.wrappers.training import EpisodeWrapper
    from mujoco_playground import registry

    bare = registry.load(name, config_overrides={"impl": "jax"})
    env = EpisodeWrapper(bare, limit * action_repeat, action_repeat)

    def reset(key):
        state = env.reset(key)
        return state.obs, state

    def step(key, state, action):
        state = env.step(state, action)
        truncated = state.info["truncation"]
        return state.obs, state, state.reward, state.done - truncated, truncated, state.done

    return Api(reset, step)


def _xminigrid(name, limit):
    import xminigrid

    env, params = xminigrid.make(name, max_steps=limit)

    def reset(key):
        timestep = env.reset(params, key)
        return timestep.observation, timestep

    def step(key, timestep, action):
        new = env.step(params, timestep, action)
        return new.observation, new, new.reward, new.discount == 0, new.state.step_num >= limit, new.last()

    return Api(reset, step)


_ORACLES = {
    "brax": _brax,
    "craftax": _craftax,
    "gymnax": _gymnax,
    "jaxmarl": jaxmarl_api,
    "jumanji": _jumanji,
    "myriad": _myriad,
    "navix": _navix,
    "pgx": pgx_api,
    "playground": _playground,
    "xminigrid": _xminigrid,
}
