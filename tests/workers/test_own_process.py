"""Sources in the learner's own process: what is compiled again, what never is, and running without jit."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stepstream_proto.spaces import Discrete
from stepstream_workers import compiler
from stepstream_workers.building import guest_source_of, source_of
from stepstream_workers.envs import Environment
from stepstream_workers.loading.job import Job
from stepstream_workers.policy import Policy
from stepstream_workers.stepping import take_step

REWARD = 1.0
STEPS_CALLED = []
_compiles = []


def _count(event, seconds, **_):
    if event == "/jax/core/compile/backend_compile_duration":
        _compiles.append(event)


jax.monitoring.register_event_duration_secs_listener(_count)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """XLA's compiles from here on, with an empty folder for the cache, and JAX's own cache off."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kept = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    _compiles.clear()
    STEPS_CALLED.clear()
    yield _compiles
    jax.config.update("jax_compilation_cache_dir", kept)


def counter():
    def step(key, t, action, params, config):
        STEPS_CALLED.append(t)
        return t + 1, t + 1, REWARD, False, {}

    def reset(key, params, config):
        return (key[0] % 100).astype(np.int32), jnp.int32(0)

    return Environment(SimpleNamespace(max_steps=3), None, lambda _: Discrete(2), lambda _: (), reset, step)


def by_lane(env, key):
    def act(table, key, obs, state, ctx):
        return table[ctx.lane], state, {"lane": ctx.lane}

    return Policy(act, np.int32([0, 1, 1, 0]))


JOB = Job(counter, policy=by_lane, workers=2, envs=2, unroll=1)


def chunk_bytes(source):
    chunks = (source.fetch(source.dispatch()) for _ in range(2))
    return [
        (sorted((name, part.tobytes()) for name, part in chunk.sections.items()), chunk.resume.data.tobytes())
        for chunk in chunks
    ]


def test_a_second_source_compiles_nothing_until_the_code_changes(compiles, monkeypatch):
    settings, variables = dict(jax.config.values), dict(os.environ)
    first = chunk_bytes(source_of(JOB))
    assert len(compiles) == 2 and (jax.config.values, os.environ) == (settings, variables)
    assert chunk_bytes(source_of(JOB)) == first and len(compiles) == 2
    monkeypatch.setitem(globals(), "REWARD", 2.0)
    assert take_step(source_of(JOB)).reward.tolist() == [2, 2] and len(compiles) == 3


def test_a_processs_workers_share_one_trace_and_keep_their_own_steps(compiles):
    first = source_of(JOB)
    first.compile()
    traces = len(STEPS_CALLED)
    second = guest_source_of(JOB, 1, first)
    shared = chunk_bytes(second), chunk_bytes(first)
    assert len(STEPS_CALLED) == traces == 2 and len(compiles) == 2
    assert shared == (chunk_bytes(source_of(JOB, 1)), chunk_bytes(source_of(JOB)))


def test_a_factory_cannot_reseed_the_learners_generator():
    before = np.random.get_state()
    source_of(dataclasses.replace(JOB, env=lambda: np.random.seed(1) or counter()))
    np.testing.assert_equal(np.random.get_state(), before)


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    "within",
    [
        lambda f: f,
        jax.jit,
        lambda f: lambda i: jax.lax.cond(i > 0, jax.jit(f), abs, i),
        lambda f: lambda i: jax.lax.fori_loop(0, i // i, lambda _, i: jax.jit(f)(i), i),
    ],
    ids=["plain", "jit", "cond", "while"],
)
def test_one_changed_element_of_a_large_constant_is_another_program(compiles, kind, within):
    def look_up(value):
        table = np.arange(100_000, dtype=np.int32)
        table[54_321] = value
        table = kind(table)
        return compiler.compiled(within(lambda i: jnp.asarray(table)[i]), np.int32(0))(np.int32(54_321))

    assert [look_up(1), look_up(2)] == [1, 2]
    compiles.clear()
    assert look_up(1) == 1 and not compiles


def test_a_program_calls_its_own_callback(compiles):
    for value in (np.int32(1), np.int32(2)):
        call = compiler.compiled(lambda x, value=value: jax.pure_callback(lambda _: value, x, x), value)
        assert call(value) == value


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_entry_costs_one_compile(compiles, tmp_path, kept):
    compiler.compiled(lambda x: x + 1, 1)
    [entry] = tmp_path.rglob("*-cache")
    os.truncate(entry, int(entry.stat().st_size * kept))
    assert [int(compiler.compiled(lambda x: x + 1, 1)(1)) for _ in range(2)] == [2, 2] and len(compiles) == 2


def test_a_new_entry_clears_out_the_expired_ones(compiles, tmp_path):
    compiler.compiled(lambda x: x + 1, 1)
    [expired] = tmp_path.rglob("*-cache")
    os.utime(expired, (0, 0))
    compiler.compiled(lambda x: x + 2, 1)
    assert not expired.exists() and len(list(tmp_path.rglob("*-cache"))) == 1


def test_without_a_folder_it_compiles_each_time(compiles, tmp_path):
    (tmp_path / "stepstream").write_text("a file")
    assert [int(compiler.compiled(lambda x: x + 1, 1)(1)) for _ in range(2)] == [2, 2] and len(compiles) == 2


def test_another_process_loads_the_programs(compiles):
    here = chunk_bytes(source_of(JOB))
    code = "import test_own_process as t; print(t.chunk_bytes(t.source_of(t.JOB)), len(t._compiles))"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_COMPILATION_CACHE_DIR": ""}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (f"{here} 0", "")


@pytest.mark.slow
def test_without_jit_the_users_code_runs_at_each_step_and_gives_the_same_chunks(compiles):
    job = dataclasses.replace(JOB, unroll=2, n_frames=2)
    compiled, started = chunk_bytes(source_of(job)), source_of(job)
    started.start()
    with jax.disable_jit():
        for source in started, source_of(job):
            STEPS_CALLED.clear()
            assert chunk_bytes(source) == compiled and len(STEPS_CALLED) == 4
