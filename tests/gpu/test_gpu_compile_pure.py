"""What XLA makes of stepstream.pure for an H100, in a user's jit, which has none of a worker's options."""

import os
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xla_output

import stepstream
from stepstream import pure

TARGET = os.environ.get("GPU_TARGET_CONFIG")
pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(not TARGET, reason="GPU_TARGET_CONFIG is not set; see CONTRIBUTING.md"),
]


def recurrent_policy(env, key):
    def act(params, key, obs, state, ctx):
        state = jnp.tanh(obs @ params + state)
        return jax.random.categorical(key, state[:2]), state, {"value": state[2]}

    return stepstream.Policy(act, jnp.zeros((*env.get_obs_shape(env.config), 8)), np.zeros(8, np.float32))


CONFIG = {
    "env": "cartpole-control",
    "policy": recurrent_policy,
    "frame_stack": 4,
    "workers": {"count": 1, "envs": 1024, "unroll": 16},
    "replay": {"capacity": 1 << 22},
}
PRIORITIZED = {"replay.sampler": "prioritized"}
SEQUENCES = {"replay.sequence": {"length": 12, "period": 6}}
CASES = {  # overrides, and the seeds under one vmap
    "uniform": ({"replay.n_step": 3}, None),
    "prioritized": (PRIORITIZED | {"workers.count": 2}, None),
    "sequences": (PRIORITIZED | SEQUENCES, None),
    "seeds": (PRIORITIZED, 4),
}


class Trained(NamedTuple):
    program: xla_output.Program
    buffer_bytes: int
    largest_bytes: int
    """Of the buffer's leaves."""


def workers_on_a_gpu(overrides):
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        return pure.Workers(CONFIG, overrides)


@pytest.fixture(scope="module")
def compile_jit(tmp_path_factory):
    where = jax.sharding.SingleDeviceSharding(xla_output.described_gpu(TARGET))

    def compile_jit(function, argument, donate=(0,)):
        argument = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), argument)
        lowered = jax.jit(function, donate_argnums=donate).lower(argument)
        return xla_output.compile_and_read(lowered, tmp_path_factory.mktemp("xla"))[2]

    return compile_jit


def off_policy(compile_jit, overrides, seeds=None, spoil=lambda buffer: buffer, donate=(0,)):
    """Some rounds that act, add, draw and give priorities."""
    workers = workers_on_a_gpu(overrides)
    replay = pure.Replay(workers)
    draw = replay.sequences if replay.config.sequence else replay.sample

    def one_round(carry, _):
        state, buffer, params, key = carry
        state, chunk = workers.unroll(state, params)
        buffer = spoil(replay.add(buffer, chunk))
        key, draw_key = jax.random.split(key)
        batch = draw(buffer, draw_key, 256)
        errors = sum(leaf.reshape(256, -1).astype(np.float32).mean(1) for leaf in jax.tree.leaves(batch))
        if replay.config.sampler == "prioritized":
            buffer = replay.update_priorities(buffer, batch.key, errors)
        params += jnp.where(replay.can_sample(buffer), errors.mean(), 0)
        return (state, buffer, params, key), workers.episodes(state)

    def begin(seed):
        return workers.init(seed), replay.init(), workers.init_params(seed), jax.random.PRNGKey(seed)

    def train(carry):
        return jax.lax.scan(one_round, carry, length=3)

    if seeds:
        begin, train = jax.vmap(begin), jax.vmap(train)
    carry = jax.eval_shape(begin, np.zeros(seeds or (), np.int32))
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(carry[1])]
    return Trained(compile_jit(train, carry, donate), sum(sizes), max(sizes))


@pytest.fixture(scope="module", params=CASES)
def trained(request, compile_jit):
    return off_policy(compile_jit, *CASES[request.param])


def test_nothing_crosses_to_the_host(trained):
    assert xla_output.host_transfers(trained.program) == []


def test_the_buffer_is_never_copied(trained):
    assert xla_output.largest_copy(trained.program.hlo) < trained.largest_bytes / 32
    assert trained.program.memory.temp_size_in_bytes < trained.buffer_bytes / 16


def test_the_buffer_is_updated_in_place(trained):
    assert trained.program.memory.alias_size_in_bytes >= trained.buffer_bytes


def test_a_sweep_of_rollouts_with_levels_and_resets_needs_no_host(compile_jit):
    workers = workers_on_a_gpu({"workers.count": 2})
    levels = jax.tree.map(lambda leaf: np.full(2048, leaf), workers.env_params)

    def train(seed):
        params = workers.init_params(seed)
        return jax.lax.scan(
            lambda state, reset: workers.rollout(state, params, levels, per_lane=True, reset=reset),
            workers.init(seed, levels, per_lane=True),
            np.array([False, True, False]),
        )

    assert xla_output.host_transfers(compile_jit(jax.vmap(train), np.arange(4, dtype=np.int32), ())) == []


def test_an_evaluation_asks_only_whether_another_chunk_is_due(compile_jit):
    workers = workers_on_a_gpu({})
    program = compile_jit(lambda seed: workers.evaluate(workers.init_params(seed), seed), np.int32(0), ())
    [loop] = xla_output.host_transfers(program)
    assert loop in program.hlo[program.hlo.index("\nENTRY") :]


@pytest.fixture(scope="module")
def careless(compile_jit):
    """With every fault: a loop of resets, the buffer turned over, and no donation."""

    def spoil(buffer):
        return jax.tree.map(lambda leaf: jax.lax.optimization_barrier(leaf.T).reshape(leaf.shape), buffer)

    return off_policy(compile_jit, {"workers.reset": "ended"}, spoil=spoil, donate=())


@pytest.mark.parametrize(
    "check",
    [test_nothing_crosses_to_the_host, test_the_buffer_is_never_copied, test_the_buffer_is_updated_in_place],
)
def test_each_check_fails_on_a_careless_learner(check, careless):
    with pytest.raises(AssertionError):
        check(careless)


def test_a_copy_to_the_host_is_found(compile_jit):
    def offload(values):
        there = jax.device_put(jnp.sin(values), jax.memory.Space.Host)
        return jax.device_put(there, jax.memory.Space.Device) + 1, there

    assert xla_output.host_transfers(compile_jit(offload, np.zeros(1024, np.float32), ()))
