"""Steps/s stored through Ray, against each suite's usual in-process scan.

    .ci/suites install all
    .venv-suites/bin/python -m benchmarks.suites
    .venv-suites-myriad/bin/python -m benchmarks.suites --only myriad
    .venv-suites-playground/bin/python -m benchmarks.suites --only warp

The scan is the suite's own auto-resetting step under vmap, jit and scan, on all cores, with the service's
total number of lanes and its results copied to the host. It stores nothing. Both sides act at random, within
the action mask. Each rate is the median of three windows. Unless rows are named, --quick runs only gymnax.

The `warp` rows have Playground's training wrapper on MuJoCo Warp as their scan, with our contact buffers and
without its printed warnings. Warp uses one thread, so two workers gain on it, unless lanes are so few that
each call's fixed cost dominates. `inline` and `pure` take all the lanes here, in turns with the scan.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import stepstream
from benchmarks import report
from benchmarks.report import Figure, NotMeasured, Row, short
from benchmarks.timing import Rate, counter_rate, rate, wait_until, window
from stepstream import pure
from stepstream.runtime.ray import open_cluster
from stepstream_workers.loading import ids

WORKERS = 2
CHUNKS_STORED = 4  # for each worker
WINDOW_S = 2.0
TURNS = 5
TRAINING_LANES = 2048  # of Playground's PPO on the DM Control tasks
WARM_STEPS = 256  # of each lane: they start together, and no episode ends in the first few steps


class Case(NamedTuple):
    id: str
    envs: int
    unroll: int
    target: float
    kwargs: tuple[tuple[str, Any], ...] = ()
    warm_steps: int = WARM_STEPS

    @property
    def suite(self) -> str:
        return self.id.partition("/")[0]


CASES = [
    Case("navix/Navix-DoorKey-8x8-v0", 512, 32, 3.0),
    Case("jumanji/Maze-v0", 256, 32, 3.0),
    Case("craftax/Craftax-Classic-Symbolic-v1", 128, 16, 3.0),
    Case("gymnax/Breakout-MinAtar", 256, 32, 0.9),
    Case("xminigrid/MiniGrid-Empty-8x8", 512, 32, 0.9),
    Case("brax/inverted_pendulum", 256, 32, 0.9),
    Case("myriad/cartpole-control", 1024, 128, 0.9),
]
WARP = (("impl", "warp"),)
WARP_CASES = {
    "hopper-64": Case("playground/HopperHop", 32, 8, 0.9, WARP, 48),
    "hopper-512": Case("playground/HopperHop", 256, 4, 0.9, WARP, 40),
    "cartpole-512": Case("playground/CartpoleBalance", 256, 16, 0.9, WARP, 32),
}


class Usual(NamedTuple):
    """A suite as its own examples run it, for one lane."""

    reset: Callable[[Any], Any]  # key -> state
    step: Callable[[Any, Any, Any], tuple[Any, Any]]  # key, state, action -> state, (obs, reward, done)
    act: Callable[[Any, Any], Any]  # key, state -> action


def any_of(n: int) -> Callable[[Any, Any], Any]:
    return lambda key, state: jax.random.randint(key, (), 0, n)


def navix(name: str) -> Usual:
    import navix

    env = navix.make(name)

    def step(key: Any, timestep: Any, action: Any) -> Any:
        timestep = env.step(timestep, action)
        return timestep, (timestep.observation, timestep.reward, timestep.step_type)

    return Usual(env.reset, step, any_of(len(env.action_set)))


def jumanji(name: str) -> Usual:
    import jumanji
    from jumanji.wrappers import AutoResetWrapper

    env = AutoResetWrapper(jumanji.make(name))

    def step(key: Any, state: Any, action: Any) -> Any:
        state, timestep = env.step(state, action)
        return state, (timestep.observation, timestep.reward, timestep.step_type)

    def act(key: Any, state: Any) -> Any:
        return jax.random.categorical(key, jnp.where(state.action_mask, 0, -1e9))

    return Usual(lambda key: env.reset(key)[0], step, act)


def gymnax_like(env: Any, params: Any) -> Usual:
    def step(key: Any, state: Any, action: Any) -> Any:
        obs, state, *results, _ = env.step(key, state, action, params)
        return state, (obs, *results)

    return Usual(lambda key: env.reset(key, params)[1], step, any_of(env.num_actions))


def craftax(name: str) -> Usual:
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=True)
    return gymnax_like(env, env.default_params)


def gymnax(name: str) -> Usual:
    import gymnax

    return gymnax_like(*gymnax.make(name))


def xminigrid(name: str) -> Usual:
    import xminigrid
    from xminigrid.wrappers import GymAutoResetWrapper

    inner, params = xminigrid.make(name)
    env = GymAutoResetWrapper(inner)

    def step(key: Any, timestep: Any, action: Any) -> Any:
        timestep = env.step(params, timestep, action)
        return timestep, (timestep.observation, timestep.reward, timestep.step_type)

    return Usual(lambda key: env.reset(params, key), step, any_of(env.num_actions(params)))


def brax(name: str) -> Usual:
    """Brax's wrapper computes no reset at all: it goes back to a cached first state."""
    from brax import envs

    env = envs.create(name)

    def step(key: Any, state: Any, action: Any) -> Any:
        state = env.step(state, action)
        return state, (state.obs, state.reward, state.done)

    return Usual(env.reset, step, lambda key, _: jax.random.uniform(key, (env.action_size,), float, -1, 1))


def myriad(name: str) -> Usual:
    from myriad.envs import make_env
    from myriad.envs.wrappers import make_array_obs_env

    env = make_array_obs_env(make_env(name))

    def step(key: Any, state: Any, action: Any) -> Any:
        step_key, reset_key = jax.random.split(key)
        obs, state, reward, done, _ = env.step(step_key, state, action, env.params, env.config)
        fresh = env.reset(reset_key, env.params, env.config)
        obs, state = jax.tree.map(lambda new, old: jnp.where(done, new, old), fresh, (obs, state))
        return state, (obs, reward, done)

    space = env.get_action_space(env.config)
    return Usual(lambda key: env.reset(key, env.params, env.config)[1], step, any_of(space.n))


SUITES = {make.__name__: make for make in (navix, jumanji, craftax, gymnax, xminigrid, brax, myriad)}


def scan_of(case: Case) -> Callable[[], int]:
    """A function that runs the next unroll, and returns its number of steps."""
    usual, lanes = SUITES[case.suite](case.id.partition("/")[2]), WORKERS * case.envs

    def advance(state: Any, key: Any) -> Any:
        act_keys, step_keys = jax.random.split(key, (2, lanes))
        action = jax.vmap(usual.act)(act_keys, state)
        state, results = jax.vmap(usual.step)(step_keys, state, action)
        return state, (action, results)

    @jax.jit
    def unroll(key: Any, state: Any) -> Any:
        key, keys = jax.random.split(key)
        return key, *jax.lax.scan(advance, state, jax.random.split(keys, case.unroll))

    key = jax.random.PRNGKey(0)
    return repeating(unroll, key, jax.jit(jax.vmap(usual.reset))(jax.random.split(key, lanes)), case)


@functools.cache
def playground_scan_of(case: Case) -> Callable[[], int]:
    """As `scan_of`, for Playground's training wrapper, which batches, and resets to a cached state."""
    from mujoco_playground import registry, wrapper

    name, lanes = case.id.partition("/")[2], WORKERS * case.envs
    contacts = math.ceil(registry.get_default_config(name).naconmax / TRAINING_LANES) * lanes
    task = registry.load(name, config_overrides=dict(case.kwargs, naconmax=contacts))
    task._mjx_model = task.mjx_model.tree_replace({"opt._impl.warn_overflow": 0})
    env = wrapper.wrap_for_brax_training(task)

    def advance(state: Any, key: Any) -> Any:
        action = jax.random.uniform(key, (lanes, env.action_size), float, -1, 1)
        state = env.step(state, action)
        return state, (action, state.obs, state.reward, state.done)

    @jax.jit
    def unroll(key: Any, state: Any) -> Any:
        key, keys = jax.random.split(key)
        return key, *jax.lax.scan(advance, state, jax.random.split(keys, case.unroll))

    key = jax.random.PRNGKey(0)
    return warmed(case, repeating(unroll, key, jax.jit(env.reset)(jax.random.split(key, lanes)), case))


def repeating(unroll: Callable[[Any, Any], Any], key: Any, state: Any, case: Case) -> Callable[[], int]:
    state = jax.tree.map(np.asarray, state)  # without weak types, which would compile twice

    def work() -> int:
        nonlocal key, state
        key, state, results = unroll(key, state)
        jax.device_get(results)
        return WORKERS * case.envs * case.unroll

    return work


def warmed(case: Case, work: Callable[[], int]) -> Callable[[], int]:
    for _ in range(case.warm_steps // case.unroll):
        work()
    return work


def config_of(case: Case, workers: int) -> dict[str, Any]:
    envs = WORKERS * case.envs // workers
    return {
        "env": {"id": case.id, "kwargs": dict(case.kwargs)},
        "workers": {"count": workers, "envs": envs, "unroll": case.unroll, "gpus": 0},
        "replay": {"capacity": CHUNKS_STORED * WORKERS * case.envs * case.unroll},
    }


def stored_rate(case: Case, seconds: float) -> Rate:
    with stepstream.start(config_of(case, WORKERS)) as run:
        warm = case.warm_steps * WORKERS * case.envs
        wait_until(lambda: run.stats().steps_stored > warm, "the first episodes")
        return counter_rate(lambda: run.stats().steps_stored, seconds)


@contextlib.contextmanager
def inline_work(case: Case) -> Iterator[Callable[[], int]]:
    with stepstream.start(config_of(case, 1), {"backend": "inline", "replay.mode": "queue"}) as run:
        batches = run.steps()
        yield lambda: next(batches).step.reward.size


@contextlib.contextmanager
def pure_work(case: Case) -> Iterator[Callable[[], int]]:
    workers = pure.Workers(config_of(case, 1))

    @jax.jit
    def unroll(key: Any, state: Any) -> Any:
        state, rollout = workers.rollout(state, None)
        steps = rollout.transitions
        return key, state, (steps.act, steps.next_obs, steps.reward, steps.is_terminated, steps.is_truncated)

    yield repeating(unroll, None, workers.init(), case)


def ratio_in_turns(work_of: Callable[[Case], Any], case: Case, seconds: float) -> Figure:
    check_installed(case)
    with contextlib.redirect_stdout(sys.stderr), work_of(case) as work:
        sides = warmed(case, work), playground_scan_of(case)
        turns = [[window(side, seconds / 4) for side in sides] for _ in range(TURNS)]
    ours, scanned = np.median(turns, axis=0)
    ratios = Rate.of([a / b for a, b in turns])
    return Figure.of(ratios, f"{case.id}: {short(ours)} steps/s, {short(scanned)} scanned")


def check_installed(case: Case) -> None:
    if not ids.is_installed(case.suite):
        raise NotMeasured(f"needs {ids.install_command(case.suite)}")


def ratio(case: Case, seconds: float) -> Figure:
    check_installed(case)
    with contextlib.redirect_stdout(sys.stderr):  # some suites print as they load
        scanned = rate((playground_scan_of if case.suite == "playground" else scan_of)(case), seconds).median
    stored = stored_rate(case, seconds).median
    return Figure(stored / scanned, f"{case.id}: {short(stored)} steps/s stored, {short(scanned)} scanned")


IN_PROCESS = {"inline": inline_work, "pure": pure_work}


def main() -> int:
    options = report.parser("benchmarks.suites", __doc__).parse_args()
    options.only = options.only or (["gymnax"] if options.quick else None)
    seconds = 0.2 if options.quick else WINDOW_S
    rows = [Row(c.suite, "×", functools.partial(ratio, c, seconds), ("≥", c.target)) for c in CASES]
    ways = {"ray": ratio}
    ways |= {name: functools.partial(ratio_in_turns, work) for name, work in IN_PROCESS.items()}
    for name, case in WARP_CASES.items():
        for way, measure in ways.items():
            rows.append(
                Row(f"warp.{name}.{way}", "×", functools.partial(measure, case, seconds), ("≥", case.target))
            )
    jax.config.update("jax_platforms", "cpu")
    with contextlib.nullcontext() if options.list else open_cluster("local"):
        return report.exit_code(report.run(rows, options))


if __name__ == "__main__":
    raise SystemExit(main())
