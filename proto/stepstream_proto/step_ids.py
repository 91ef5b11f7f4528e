"""A step's id: one int64 that names a step among all that a service or a dataset holds.

    worker << 48 | (seq * envs + lane) * unroll + t

That is step `t` of lane `lane` (one of the worker's `envs` environments) in the worker's chunk `seq`.
Learners see an id as a `key` of two uint32, since JAX has no int64 by default. `step_id` and `split_step_id`
are plain arithmetic, so they take Python ints or int64 arrays, and Numba compiles them into its kernels.
"""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from stepstream_proto.codec import Array

Ints = TypeVar("Ints", int, Array)

WORKER_SHIFT = 48
MAX_WORKERS = 1 << 63 - WORKER_SHIFT
MAX_STEPS = 1 << WORKER_SHIFT
"""The ids that one worker has."""
MAX_LIVE_STEPS = MAX_STEPS // 2
"""The steps that one worker may make. The ids above these name steps that were loaded from a dataset."""


def step_id(
    worker: int | Array, seq: int | Array, lane: int | Array, t: int | Array, envs: int, unroll: int
) -> Any:
    """The id of a step: an int if all the arguments are, and else an array."""
    return worker << WORKER_SHIFT | (seq * envs + lane) * unroll + t


def split_step_id(ids: Ints, envs: int, unroll: int) -> tuple[Ints, Ints, Ints, Ints]:
    """The `(worker, seq, lane, t)` that `step_id` was given. A negative id has a negative worker."""
    line, t = divmod(ids & MAX_STEPS - 1, unroll)
    seq, lane = divmod(line, envs)
    return ids >> WORKER_SHIFT, seq, lane, t


def worker_of(ids: Ints) -> Ints:
    """The worker that made a step."""
    return ids >> WORKER_SHIFT


def as_keys(ids: Array) -> Array:
    """Contiguous `int64[...]` ids as a learner gets them: `uint32[..., 2]`."""
    return ids.view(np.uint32).reshape(*ids.shape, 2)


def first_prefill_seq(chunk_steps: int, state_period: int | None) -> int:
    """The `seq` of a worker's first chunk from a dataset. Its first step has the policy's state."""
    seq = MAX_LIVE_STEPS // chunk_steps
    return seq - seq % (state_period or 1)
