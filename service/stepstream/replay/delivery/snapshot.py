"""A shard's whole content as plain data, for a checkpoint, and the way back."""

from __future__ import annotations

from typing import Any

from stepstream.errors import ConfigError
from stepstream.replay.delivery.ledger import Account, Shape
from stepstream.replay.delivery.shard import Shard
from stepstream.replay.store.packing import Packing
from stepstream_proto.chunk import ResumeState
from stepstream_proto.codec import DecodeError


def snapshot(shard: Shard) -> dict[str, Any]:
    """Chunks are views of the ring, so hold inserts back until they are written. The rest is copied."""
    if (table := shard.table) is None:  # no worker feeds this shard
        return shard.sampling_state()
    assert not shard.absent
    shard.absorb_all()
    workers = []
    for worker in shard.accounts:
        account, slots = shard.account(worker), table.slots_in_order(worker)
        slots = slots[table.seqs[slots] >= account.floor]
        workers.append(
            {
                "worker": worker,
                "ledger": (account.head, account.stored, account.lost),
                "episodes": account.episodes,
                "floor": account.floor,
                "acked": account.acked,
                "state": table.ring.state(worker),
                "chunks": [vars(table.ring.packed(slot)) for slot in slots],
                "priorities": table.selector.save(slots),
                **table.episodes.latest(worker),
            }
        )
    return {
        "shape": table.shape,
        "packed_leaves": list(table.ring.packing.leaves),
        "workers": workers,
        "recent_episodes": table.episodes.save(),
        "episodes": sum(account.episodes for account in shard.accounts.values()),
        **shard.sampling_state(),
    }


def restore(shard: Shard, data: dict[str, Any], *, with_learner: bool = False) -> None:
    """Fills a new shard. After a DecodeError, or a ConfigError for too little memory, discard the shard.

    `with_learner`: the learner carries on from the same moment.
    """
    try:
        _fill(shard, data)
        if with_learner and shard.table is not None:
            shard.table.episodes.restore(data.get("recent_episodes", ()))
        else:
            shard.forget_policy_lag()
    except (DecodeError, ConfigError):
        raise
    except Exception as error:  # the data can be wrong in any field, and in any way
        raise DecodeError(
            f"a checkpoint of shard {shard.settings.index} cannot be used: {error!r}"
        ) from error


def _fill(shard: Shard, data: dict[str, Any]) -> None:
    if "shape" not in data:
        return shard.restore_sampling_state(data)
    table = shard.allocate(Shape(*data["shape"]))
    saved = sorted(entry["worker"] for entry in data["workers"])
    if not saved or saved != sorted(shard.accounts)[: len(saved)]:  # the shard may have more workers now
        raise ValueError("it is of other workers than this shard's")
    packing = Packing(table.layout, data.get("packed_leaves", ()))  # the ring may now pack others
    unassigned = int(data["episodes"])  # a checkpoint may have only this total, which the first worker takes
    for entry in data["workers"]:
        worker = entry["worker"]
        for fields in entry["chunks"]:
            table.insert(packing.unpack(packing.from_fields(fields | {"worker": worker})))
        if entry["priorities"] is not None:
            table.selector.restore(table.slots_in_order(worker), entry["priorities"])
        table.ring.set_state(worker, entry["state"] and ResumeState(*entry["state"]))
        table.episodes.set_latest(worker, entry)
        head, stored, lost = map(int, entry["ledger"])
        episodes, floor = int(entry.get("episodes", unassigned)), int(entry["floor"])
        unassigned -= episodes
        account = Account(head=head, produced=head, stored=stored, lost=lost, episodes=episodes, floor=floor)
        shard.restore_account(worker, account.copy(acked=tuple(map(int, entry["acked"]))))
    shard.restore_sampling_state(data)
