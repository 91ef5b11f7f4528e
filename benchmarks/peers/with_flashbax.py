"""flashbax, in the learner's process: whole stacks in a flat buffer, or frames in a trajectory buffer.

A batch is one jitted call, with its priority update inside and the buffer donated. The next call is
dispatched before the last is waited for.
"""

from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers import harness
from benchmarks.peers.harness import ALPHA, BATCH, CAPACITY, N_FRAMES, PRIORITIES, SAMPLE_S
from benchmarks.timing import Rate, rate

LANES = {"S": 64, "P": 16}
ADDED_STEPS = 64


def make_buffer(workload: str, prioritized: bool, flat: bool) -> Any:
    lanes, options = LANES[workload], {"priority_exponent": ALPHA} if prioritized else {}
    if flat:
        make = flashbax.make_prioritised_flat_buffer if prioritized else flashbax.make_flat_buffer
        return make(CAPACITY[workload], BATCH, BATCH, add_sequences=True, add_batch_size=lanes, **options)
    make = flashbax.make_prioritised_trajectory_buffer if prioritized else flashbax.make_trajectory_buffer
    return make(
        add_batch_size=lanes,
        sample_batch_size=BATCH,
        sample_sequence_length=N_FRAMES + 1,
        period=1,
        min_length_time_axis=N_FRAMES + 1,
        max_length_time_axis=CAPACITY[workload] // lanes,
        **options,
    )


def restack(window: dict[str, Any]) -> dict[str, Any]:
    """A transition from five steps, with the frames from before its episode zeroed."""
    done, frames = window["terminated"] | window["truncated"], window["obs"]
    stale = [done[:, i : N_FRAMES - 1].any(axis=1) for i in range(N_FRAMES + 1)]
    frames = jnp.where(jnp.expand_dims(jnp.stack(stale, axis=1), range(2, frames.ndim)), 0, frames)
    step = {name: field[:, N_FRAMES - 1] for name, field in window.items()}
    return step | {"obs": frames[:, :-1], "next_obs": frames[:, 1:]}


def sample(workload: str, prioritized: bool, flat: bool) -> Rate:
    buffer, count = make_buffer(workload, prioritized, flat), LANES[workload] * ADDED_STEPS
    steps = {
        "obs": harness.stacks(workload, count, axis=1)[0] if flat else harness.frames(workload, count),
        "act": np.zeros(count, np.int32),
        "reward": np.ones(count, np.float32),
        "terminated": np.arange(count) % harness.EPISODE_STEPS[workload] == 0,
        "truncated": np.zeros(count, bool),
    }
    state = jax.jit(buffer.init)(jax.tree.map(lambda x: x[0], steps))
    steps = jax.device_put(jax.tree.map(lambda x: x.reshape(-1, ADDED_STEPS, *x.shape[1:]), steps))
    add = jax.jit(buffer.add, donate_argnums=0)
    for _ in range(0, CAPACITY[workload], count):
        state = add(state, steps)

    def draw(state: Any, key: Any) -> tuple[Any, Any, Any]:
        key, own = jax.random.split(key)
        drawn = buffer.sample(state, own)
        found = drawn.experience
        batch = found.first | {"next_obs": found.second["obs"]} if flat else restack(found)
        if not prioritized:
            return None, key, batch
        state = buffer.set_priorities(state, drawn.indices, jnp.asarray(PRIORITIES))
        return state, key, batch | {"probability": drawn.probabilities}

    compiled = jax.jit(draw, donate_argnums=0 if prioritized else ())
    key, batch = jax.random.PRNGKey(0), {"obs": jnp.zeros(())}

    def work() -> int:
        nonlocal state, key, batch
        last = batch
        updated, key, batch = compiled(state, key)
        state = updated if prioritized else state
        last["obs"].block_until_ready()
        return BATCH

    return rate(work, SAMPLE_S)


if __name__ == "__main__":
    for task, workload, prioritized in harness.sampling_tasks():
        for mode, flat in (("flat buffer", True), ("trajectory buffer", False)):
            with harness.attempt(task, mode) as report:
                report(sample(workload, prioritized, flat))
