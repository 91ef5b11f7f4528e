"""Added episodes in a shard: one lane, in a ring of its own, which holds exactly its newest steps.

Its newest chunk is filled in place, call after call, so a short episode takes no more room than its steps.
That is safe beside readers that take no lock: only the shard selects rows here, and it changes no byte that a
stored step's row is made of. A *place* counts the lane's steps from the first that this ring held.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from stepstream.errors import ConfigError
from stepstream.replay.delivery.added_steps import ADDED_VERSION, EpisodeRecords, lane_slots
from stepstream.replay.delivery.store import Store
from stepstream.replay.settings import ADDED_WORKER, ShardSettings
from stepstream.replay.store.packing import Packing
from stepstream.replay.store.ring import EMPTY, Ring
from stepstream.support.node_memory import memory_limit
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.spec import Spec
from stepstream_proto.step_ids import MAX_STEPS
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    from stepstream.replay.delivery.lane_selector import LaneSelector  # noqa: F401 (the base class names it)


class AddedLane(Store["LaneSelector"]):
    """The ring of added episodes, and its selectors.

    No step's id is below `least_step`. `taken` is the node's memory that is planned for the workers' steps.
    """

    def __init__(
        self, settings: ShardSettings, spec: Spec, node: str | None, taken: int, least_step: int
    ) -> None:
        from stepstream.replay.delivery import lane_selector  # loads Numba

        self._capacity, self._unroll, layout = settings.added_capacity, spec.unroll, Layout(spec)
        slots = lane_slots(self._capacity, spec)
        if (needed := slots * layout.fixed_bytes) > (room := memory_limit() - taken):
            raise ConfigError(
                f"replay.added.capacity={self._capacity:_} needs {needed / 2**30:,.1f} GiB of memory, and "
                f"its node has {room / 2**30:,.1f} GiB to use beside the workers' steps; lower it"
            )
        ring = Ring.create(layout, 0, {ADDED_WORKER: slots}, node, settings.compress)
        selector = (
            lane_selector.LaneSelector if settings.alpha is None else lane_selector.PrioritizedLaneSelector
        )
        super().__init__(ring, ring.seqs, settings, selector)
        self.held = range(0)
        """The places of the steps that it holds."""
        self._first_seq = -(-least_step // spec.unroll)
        self._compress, self._sent = settings.compress, self.ring.packing
        """`_sent` is how callers pack. It is the ring's way, unless a resume changed the setting."""
        blank = layout.fixed | layout.steps.shaped(0, spec.depth + spec.unroll) | layout.ends.shaped(0)
        self._blank = {name: np.zeros(each.shape, each.dtype) for name, each in blank.items()}

    @property
    def steps(self) -> range:
        """The steps that it holds, by their index in the lane, as ids have it."""
        return range(self._first_seq * self._unroll, MAX_STEPS)[self.held.start : self.held.stop]

    def locate(self, ids: Array) -> Array:
        """Its oldest chunk may still have steps that it no longer holds."""
        return super().locate(np.where(ids % MAX_STEPS < self.steps.start, EMPTY, ids))

    def append(self, records: EpisodeRecords) -> None:
        ring, unroll, before = self.ring, self._unroll, self.ring.layout.spec.depth - 1
        first, stops = self.held.stop, self.held.stop + records.lengths.cumsum()
        stop, rows = int(stops[-1]), records.rows
        if self._sent.leaves != ring.packing.leaves:
            rows = self._sent.unpack(rows)
        for start in range(first - first % unroll, stop, unroll):
            if start >= first:  # the next chunk begins, empty, in place of the oldest
                ring.write(Chunk(ADDED_WORKER, self._first_seq + start // unroll, ADDED_VERSION, self._blank))
            slot = ring.slot(ADDED_WORKER, start // unroll)
            # A chunk also has the frames that its first stack and its last result need.
            low, high = max(first, start - before), min(stop, start + unroll + 1)
            ended = stops.searchsorted(np.arange(start, start + unroll + 1), side="right")
            counts, kept = ring.sections["ends_before"][slot], ring.frames.of(slot)
            piece = ring.packing.part(rows, slice(low - first, high - first), slice(ended[0], ended[-1]))
            packed, frames = ring.packing.pack(piece, slot * ring.frames.room + len(kept), 1)
            if frames:
                ring.frames.put(slot, [kept, *frames], 1)
            for name in ring.stored_layout.steps.sections:
                ring.sections[name][slot, 0, low - start + before :][: high - low] = packed[name]
            for name in ring.stored_layout.ends.sections:
                ring.sections[name][slot, counts[-1] :][: ended[-1] - ended[0]] = packed[name]
            counts += ended - ended[0]
            ring.most_ends[slot] = max(ring.most_ends[slot], counts[-1])
        self._hold(self.held.start, stop)

    def renumber(self, least_step: int) -> None:
        """Gives every step a new id, of `least_step` or more. No reader may have mapped the ring yet."""
        skipped = -(-least_step // self._unroll) - self._first_seq
        self.ring.seqs[self.ring.seqs >= 0] += skipped
        self._first_seq += skipped

    def save(self) -> dict[str, Tree]:
        """Plain data for `restored`, with views of the ring."""
        unroll, skipped = self._unroll, self.held.start - self.held.start % self._unroll
        slots = np.arange(skipped, self.held.stop, unroll) // unroll % self.ring.n_slots
        return {
            "spec": self.ring.layout.spec.to_data(),
            "compress": self._compress,
            # A saved chunk's version may not be negative.
            "chunks": [vars(self.ring.packed(slot)) | {"policy_version": 0} for slot in slots.tolist()],
            "held": (self.held.start - skipped, self.held.stop - skipped),
            "priorities": self.selector.save(slots),
        }

    @staticmethod
    def restored(settings: ShardSettings, data: dict[str, Tree], node: str | None, taken: int) -> AddedLane:
        """The lane that was saved, packed as it was; under a lower capacity, its newest steps."""
        spec, saved = Spec.from_data(data["spec"]), dataclasses.replace(settings, compress=data["compress"])
        lane = AddedLane(saved, spec, node, taken, data["chunks"][0]["seq"] * spec.unroll)
        lane._sent = Packing.of(lane.ring.layout, settings.compress)
        for chunk in map(lane.ring.packing.from_fields, data["chunks"]):
            lane.ring.write(dataclasses.replace(chunk, policy_version=ADDED_VERSION))
        lane._hold(*data["held"])
        lane.selector.restore(lane.ring.slots_of(ADDED_WORKER), data["priorities"])
        return lane

    def _hold(self, start: int, stop: int) -> None:
        self.held = range(max(start, stop - self._capacity), stop)
        for selector in self.selectors.values():
            selector.hold(self.held)
