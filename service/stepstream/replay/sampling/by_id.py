"""A ring's steps by their ids: finding them, and naming the newest."""

from __future__ import annotations

import numpy as np

from stepstream.replay.store.ring import EMPTY, Ring
from stepstream_proto.codec import Array
from stepstream_proto.spec import Spec
from stepstream_proto.step_ids import split_step_id, step_id


def locate(ring: Ring, seqs: Array, ids: Array) -> Array:
    """The row (slot, lane, t, seq) of each id. The slot is EMPTY if its chunk is not among `seqs`."""
    envs, unroll = ring.layout.spec.envs, ring.layout.spec.unroll
    worker, seq, lane, t = split_step_id(ids, envs, unroll)
    firsts = np.where(seqs < 0, EMPTY, step_id(ring.slot_workers, seqs, 0, 0, envs, unroll))
    order = firsts.argsort(kind="stable")
    slot = order[firsts.searchsorted(ids, side="right", sorter=order) - 1]
    is_stored = (ring.slot_workers[slot] == worker) & (seqs[slot] == seq)
    return np.stack([np.where(is_stored, slot, EMPTY), lane, t, seq], axis=1)


def newest_sequences(spec: Spec, worker: int, steps: range, length: int, most: int) -> Array:
    """About the newest `most` sequences that lie whole in those `steps` of each of a worker's lanes.

    Returns:
        int64[n, 2]: each one's id, and how many steps have followed its first.
    """
    period = spec.state_period or 1
    starts = range(steps.start + -steps.start % period, steps.stop - length + 1, period)[-most // spec.envs :]
    first = np.arange(starts.start, starts.stop, period).repeat(spec.envs)
    seq, t = np.divmod(first, spec.unroll)
    ids = step_id(worker, seq, np.arange(len(first)) % spec.envs, t, spec.envs, spec.unroll)
    return np.stack([ids, steps.stop - first], axis=1)
