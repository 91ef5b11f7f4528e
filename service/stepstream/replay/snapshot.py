"""A shard's whole content as plain data, for a checkpoint, and the way back."""

from __future__ import annotations

from typing import Any

from stepstream.errors import ConfigError
from stepstream.replay.messages import Shape
from stepstream.replay.shard import Feed, Shard
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import DecodeError


def snapshot(shard: Shard) -> dict[str, Any]:
    """Chunks are views of the ring, so hold inserts back until they are written. The rest is copied."""
    table = shard.table
    if table is None:
        raise ValueError(f"shard {shard.settings.index} has not heard from a worker since it started")
    shard.absorb_all()
    priorities, limiter, workers = table.priorities, shard.limiter, []
    for worker, feed in shard.feeds.items():
        slots = table.slots_in_order(worker)
        if shard.settings.queue:
            slots = slots[table.seqs[slots] >= shard.leases.floors[worker]]
        workers.append(
            {
                "worker": worker,
                "ledger": (feed.head, feed.stored, feed.lost),
                "floor": shard.leases.floors[worker],
                "acked": sorted(shard.leases.acked[worker]),
                "state": table.ring.state(worker),
                "chunks": [vars(table.ring.view(slot)) for slot in slots],
                "priorities": priorities and priorities.by_slot[slots],
                "latest_returns": table.episodes.latest[worker].copy(),
                "finished": table.episodes.finished[worker].copy(),
            }
        )
    return {
        "shape": table.shape,
        "workers": workers,
        "sampled": shard.sampled,
        "episodes": table.episodes.count,
        "limiter": limiter and (limiter.inserted, limiter.sampled),
        "samples_per_insert": shard.settings.samples_per_insert,
        "priorities": priorities and (priorities.default, priorities.stale_updates),
    }


def restore(shard: Shard, data: dict[str, Any]) -> None:
    """Fills a new shard. After a DecodeError, or a ConfigError for too little memory, discard the shard."""
    try:
        _fill(shard, data)
    except (DecodeError, ConfigError):
        raise
    except Exception as error:  # the data can be wrong in any field, and in any way
        raise DecodeError(
            f"a checkpoint of shard {shard.settings.index} cannot be used: {error!r}"
        ) from error


def _fill(shard: Shard, data: dict[str, Any]) -> None:
    table = shard.allocate(Shape(*data["shape"]), prefill=False)
    if sorted(entry["worker"] for entry in data["workers"]) != sorted(shard.feeds):
        raise ValueError("it is of other workers than this shard's")
    for entry in data["workers"]:
        worker, first_write = entry["worker"], table.ring.writes(entry["worker"])
        for fields in entry["chunks"]:
            table.insert(Chunk.from_fields(fields | {"worker": worker}, table.layout))
        if table.priorities is not None and entry["priorities"] is not None:
            for i in range(len(entry["chunks"]))[-table.ring.slots[worker] :]:
                table.priorities.restore(table.ring.slot(worker, first_write + i), entry["priorities"][i])
        head, stored, lost = map(int, entry["ledger"])
        shard.feeds[worker] = Feed(head=head, produced=head, stored=stored, lost=lost)
        shard.leases.restore(worker, int(entry["floor"]), map(int, entry["acked"]))
        table.ring.set_state(worker, entry["state"] and ResumeState(*entry["state"]))
        table.episodes.latest[worker][:] = entry["latest_returns"]
        table.episodes.finished[worker][:] = entry["finished"]
    shard.sampled = int(data["sampled"])
    table.episodes.count = table.episodes.count_at_start = int(data["episodes"])
    if shard.limiter is not None and data["limiter"]:
        inserted, sampled = map(int, data["limiter"])
        shard.limiter.restore(inserted, sampled, float(data["samples_per_insert"]))
    if table.priorities is not None and data["priorities"]:
        default, stale_updates = data["priorities"]
        table.priorities.default, table.priorities.stale_updates = float(default), int(stale_updates)
