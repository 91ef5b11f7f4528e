"""A shard's ring, with what the shard has noted of it: the chunks, their episodes, and the selectors."""

from __future__ import annotations

import numpy as np

from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.delivery.store import Store
from stepstream.replay.sampling.selectors import RingSelector
from stepstream.replay.settings import ShardSettings
from stepstream.replay.store.episodes import EpisodeLog
from stepstream.replay.store.frame_heap import extra_bytes
from stepstream.replay.store.packing import Packing
from stepstream.replay.store.ring import EMPTY, Ring
from stepstream.support.node_memory import check_replay_fits
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.spec import Spec


def selector_type(settings: ShardSettings) -> type[RingSelector]:
    if settings.alpha is None:
        return RingSelector
    from stepstream.replay.sampling import priorities  # loads Numba, which a queue never needs

    return priorities.PrioritizedSelector


def planned_bytes(settings: ShardSettings, layout: Layout, state_bytes: int) -> int:
    """A full shard's memory if no frame shrinks; and `layout.ends.nbytes` for each episode that ends."""
    slots, spec = sum(settings.slots.values()), layout.spec
    windows = spec.envs * layout.n_starts if settings.sequence_length else spec.chunk_steps
    per_slot = layout.fixed_bytes + selector_type(settings).window_bytes * windows
    per_slot += extra_bytes(Packing.of(layout, settings.ring_compress))
    return int(slots * per_slot) + 2 * len(settings.slots) * state_bytes


class Table(Store[RingSelector]):
    """A ring and its indexes. `sharing` is how many shards of this size share the node's memory."""

    def __init__(self, settings: ShardSettings, shape: Shape, node: str | None, sharing: int = 1) -> None:
        self.shape = shape
        self.spec = spec = Spec.from_data(shape.spec)
        self.layout = layout = Layout(spec)
        capacity = sum(settings.all_slots) * spec.chunk_steps
        needed = sharing * planned_bytes(settings, layout, shape.state_bytes)
        check_replay_fits(needed, capacity, layout.fixed_bytes / spec.chunk_steps)
        ring = Ring.create(layout, shape.state_bytes, settings.slots, node, settings.ring_compress)
        super().__init__(ring, ring.seqs.copy(), settings, selector_type(settings))
        self.held = 0
        self.episodes = EpisodeLog(ring.stored_layout, settings.slots)
        self.indexed = dict.fromkeys(settings.slots, 0)
        """How many of each worker's writes it has taken note of."""

    def index(self, worker: int) -> list[Chunk]:
        """Takes note of what was written to the worker's ring, and returns views of those chunks."""
        chunks = []
        while self.indexed[worker] < self.ring.writes(worker):
            slot = self.ring.slot(worker, self.indexed[worker])
            chunk = self.ring.view(slot)
            if chunk.seq < 0:  # its writer is one store from done
                break
            self.indexed[worker] += 1
            self.held += int(self.seqs[slot] == EMPTY)
            self.seqs[slot] = chunk.seq
            for selector in self.selectors.values():
                selector.add(slot, chunk)
            chunks.append(chunk)
        return chunks

    def insert(self, chunk: Chunk) -> list[Chunk]:
        self.ring.write(chunk)
        return self.index(chunk.worker)

    def drop(self, slot: int) -> None:
        """Empties the slot of a ring's oldest chunk. Nobody may be writing to that ring."""
        self.ring.seqs[slot] = self.seqs[slot] = EMPTY
        self.held -= 1
        for selector in self.selectors.values():
            selector.remove(slot)

    def clear(self, worker: int) -> None:
        """Empties the worker's ring. Only a queue does, so the selectors are not told."""
        slots = self.ring.slots_of(worker)
        self.held -= int(np.count_nonzero(self.seqs[slots] != EMPTY))
        self.ring.seqs[slots] = self.seqs[slots] = EMPTY
        self.ring.set_state(worker, None)

    def slots_in_order(self, worker: int) -> Array:
        """The worker's slots that hold a whole chunk, oldest first."""
        slots = np.roll(self.ring.slots_of(worker), -self.indexed[worker])
        return slots.compress((self.seqs[slots] != EMPTY) & (self.seqs[slots] == self.ring.seqs[slots]))

    def last_run(self, worker: int, stop: int) -> range:
        """The stored steps of each of the worker's lanes, from its last gap to the chunk `stop`."""
        seqs = self.seqs[self.slots_in_order(worker)]
        chunks = int(np.count_nonzero(seqs == np.arange(stop - len(seqs), stop)))
        return range((stop - chunks) * self.spec.unroll, stop * self.spec.unroll)
