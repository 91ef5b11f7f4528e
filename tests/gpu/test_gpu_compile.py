"""What XLA makes of a worker's unroll for an H100. `.ci/gpu-compile` runs it, and needs no GPU."""

import functools
import inspect
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xla_output
from benchmarks.gpu import GPU_CHUNKS
from jax import lax

import stepstream
from benchmarks import workloads
from stepstream.runtime.jobs import job_of
from stepstream_workers import compiler
from stepstream_workers.compiled.program import Program

TARGET = os.environ.get("GPU_TARGET_CONFIG")
pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(not TARGET, reason="GPU_TARGET_CONFIG is not set; see CONTRIBUTING.md"),
]


def counting_policy(env, key):
    """A recurrent policy whose own scatter adds floats to the same place from several threads."""

    def act(params, key, obs, state, ctx):
        state = state.at[jax.random.randint(key, obs.shape, 0, len(state))].add(obs)
        return jnp.argmax(state) % 2, state, {}

    return stepstream.Policy(act, None, np.zeros(8, np.float32))


def config_of(workload, changes=()):
    envs, unroll = GPU_CHUNKS[workload]
    sizes = {"workers.envs": envs, "workers.unroll": unroll, "replay.capacity": 8 * envs * unroll}
    return workloads.config(workload, changes=sizes | {"workers.gpus": 1} | dict(changes))


@pytest.fixture(scope="module")
def compile_job(tmp_path_factory):
    gpu = xla_output.described_gpu(TARGET)
    return lambda job: xla_output.compile_for(gpu, job, tmp_path_factory.mktemp("xla"))


@pytest.fixture(
    scope="module",
    params=itertools.product(GPU_CHUNKS, ["ended", "all"], ["tuned", "repeatable"]),
    ids="-".join,
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def worker(case, compile_job):
    workload, reset, mode = case
    return compile_job(job_of(config_of(workload, {"workers.reset": reset}), repeatable=mode == "repeatable"))


def test_the_host_never_waits_for_a_loop_or_a_branch(worker):
    assert xla_output.host_waits(worker.unroll) == []


def test_a_step_is_at_most_one_graph(worker):
    assert xla_output.launches_a_step(worker.unroll) in ([], ["kCommandBuffer"])


def test_no_section_is_copied_inside_the_step_loop(worker):
    frame_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(worker.spec.frame))
    stacks = worker.spec.envs * worker.spec.depth * frame_bytes
    assert xla_output.largest_copy_in_a_loop(worker.unroll) <= stacks < worker.chunk_bytes / 8


def test_the_chunk_and_the_lanes_are_donated(worker):
    memory = worker.unroll.memory
    assert memory.alias_size_in_bytes >= worker.chunk_bytes
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1024  # the table of its results


@functools.cache
def planned_bytes(workload):
    return stepstream.check(config_of(workload), steps=2, measure=False).memory.device


def test_the_memory_is_within_the_plan_that_check_prints(case, worker):
    planned = planned_bytes(case[0])
    print(f"\n{'-'.join(case)}: {xla_output.figures(worker)}, of {planned / 1e6:.0f} MB planned")
    assert planned / 2 < xla_output.peak_bytes(worker) <= planned


def test_no_scatter_races_and_none_is_sorted_instead(worker):
    assert xla_output.racing_scatters(worker.unroll) == []
    assert " sort(" not in worker.unroll.hlo


def test_only_a_repeatable_job_gives_up_tuned_kernels(case, worker):
    is_repeatable = case[2] == "repeatable"
    assert ("xla_gpu_deterministic_ops: true" in worker.unroll.settings) == is_repeatable
    assert not (is_repeatable and "__triton_gemm" in worker.unroll.hlo)


@pytest.mark.parametrize(("lag", "races"), [(None, True), (0, False)])
def test_lock_step_stops_a_policys_own_scatter_from_racing(compile_job, lag, races):
    changes = {"policy.id": counting_policy, "replay.mode": "queue", "workers.max_policy_lag": lag}
    program = compile_job(job_of(config_of("S", changes | {"workers.reset": "ended"}))).unroll
    assert bool(xla_output.racing_scatters(program)) == races
    assert xla_output.host_waits(program) == []  # though a queue stores the policy's state in a branch


@pytest.fixture(scope="module")
def careless_worker(compile_job):
    """S with every fault: no options, no donation, its sections turned over at each step, and a race."""
    record_frame, jit = Program._record_frame, jax.jit

    def record_and_turn_over(*args):
        sections = record_frame(*args)
        return {name: lax.optimization_barrier(part.T).reshape(part.shape) for name, part in sections.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "gpu_options", lambda repeatable: {})
        patch.setattr(Program, "_record_frame", record_and_turn_over)
        patch.setattr(jax, "jit", lambda function, donate_argnums=(), **options: jit(function, **options))
        return compile_job(job_of(config_of("S", {"policy.id": counting_policy}), repeatable=True))


@pytest.mark.parametrize(
    "check",
    [
        test_the_host_never_waits_for_a_loop_or_a_branch,
        test_a_step_is_at_most_one_graph,
        test_no_section_is_copied_inside_the_step_loop,
        test_the_chunk_and_the_lanes_are_donated,
        test_the_memory_is_within_the_plan_that_check_prints,
        test_no_scatter_races_and_none_is_sorted_instead,
        test_only_a_repeatable_job_gives_up_tuned_kernels,
    ],
)
def test_each_check_fails_on_a_careless_worker(check, careless_worker):
    given = {"case": ("S", "careless", "repeatable"), "worker": careless_worker}
    with pytest.raises(AssertionError):
        check(*(given[name] for name in inspect.signature(check).parameters))
