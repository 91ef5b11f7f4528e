"""The keys that a learner hands back, as the ids of steps, and the shard that holds each."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from stepstream.replay.settings import ADDED_WORKER
from stepstream_proto.codec import Array
from stepstream_proto.step_ids import worker_of
from stepstream_proto.tensors import to_numpy


def ids_of(keys: ArrayLike) -> Array:
    """A copy of `uint32[..., 2]` keys as `int64[...]`."""
    keys = to_numpy(keys)
    if keys.dtype != np.uint32 or keys.shape[-1:] != (2,):
        raise ValueError(
            f"keys are {keys.dtype}{list(keys.shape)}; pass a batch's `key` as it came, uint32[..., 2]"
        )
    return np.array(keys, order="C").view(np.int64)[..., 0]


def shards_of(ids: Array, shards: int, added: int) -> Array:
    """The shard that each id's worker feeds, or `added` for a step of an added episode."""
    workers = worker_of(ids)
    return np.where(workers == ADDED_WORKER, added, workers % shards)
