"""A shard's first contents: the newest sound checkpoint, or a dataset to prefill it with."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from stepstream.checkpoints.folder import Checkpoints, read_file
from stepstream.control.plan import Plan
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.delivery.shard import Shard
from stepstream.replay.delivery.snapshot import restore
from stepstream.support.logs import log
from stepstream_proto.codec import DecodeError

S = TypeVar("S", bound=Shard)


def restored(plan: Plan, empty: Callable[[], S]) -> S:
    """A shard from `empty`, filled from the newest sound checkpoint if there is one."""
    if plan.checkpoint_dir:
        store = Checkpoints(plan.checkpoint_dir)
        for number in store.finished(plan.resumed.passed_over):
            shard = empty()
            try:
                data = read_file(store.shard_file(number, shard.settings.index))
                restore(shard, data, with_learner=store.has_learner(number))
            except DecodeError as error:
                log.warning("%s; falling back to the checkpoint before", error)
            else:
                return shard
    return empty()


def allocate(shard: Shard, shape: Shape) -> None:
    """Makes the shard's ring unless it has one, and then fills a buffer's with `replay.prefill`."""
    settings, is_new, table = shard.settings, shard.table is None, shard.allocate(shape)
    if is_new and settings.prefill and isinstance(shard, BufferShard):
        from stepstream.datasets.read.prefill import prefill_chunks  # loads PyArrow

        slots = settings.all_slots[: settings.prefill_workers]
        for worker in range(settings.index, len(slots), settings.shards):
            shard.prefill(prefill_chunks(settings.prefill, table.spec, slots, worker))
