"""The store: for each of a shard's workers, a ring of slots that hold one chunk each.

A slot keeps a chunk's sections as the device made them, so an insert is a plain copy; only large frames
may be packed, and kept apart. Each ring has one writer. Readers take no lock: a slot's `seq` is negative
while it is written, and a reader that finds the same `seq` before and after its copy has read a whole chunk.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from stepstream.replay.store.copying import copy
from stepstream.replay.store.frame_heap import FrameHeap, rounded_up, slot_room
from stepstream.replay.store.memory import HUGE_PAGE, Handle, Memory
from stepstream.replay.store.packing import Compress, PackedChunk, Packing
from stepstream_proto import codec
from stepstream_proto.chunk import PARAMS_ROOM, Chunk, ResumeState
from stepstream_proto.codec import Array, DecodeError, aligned
from stepstream_proto.layout import Layout
from stepstream_proto.spec import ArraySpec

EMPTY = -1


def _writing(seq: int) -> int:
    return EMPTY - 1 - seq


def _offsets(specs: Mapping[str, ArraySpec]) -> tuple[dict[str, int], int]:
    ends = list(itertools.accumulate((aligned(spec.nbytes) for spec in specs.values()), initial=0))
    return dict(zip(specs, ends, strict=False)), ends[-1]


def _view(data: Array, offset: int, spec: ArraySpec) -> Array:
    return data[..., offset : offset + spec.nbytes].view(spec.dtype).reshape(data.shape[:-1] + spec.shape)


class RingHandle(NamedTuple):
    """What another process on the node needs to map a Ring."""

    memory: Handle
    state_bytes: int
    slots: dict[int, int]
    compress: Compress


class Ring:
    """One shard's rings. `slots` gives each worker's ring size; `open_memory(size)` supplies the bytes."""

    def __init__(
        self,
        layout: Layout,
        state_bytes: int,
        slots: Mapping[int, int],
        open_memory: Callable[[int], Memory],
        compress: Compress = False,
    ) -> None:
        self.layout, self.slots, self.packing = layout, dict(slots), Packing.of(layout, compress)
        self.stored_layout = layout = self.packing.layout
        """Of `sections`, and of a `view`. It is `layout`, unless frames are packed."""
        self.n_slots = n = sum(slots.values())
        self.first_slot = dict(zip(slots, itertools.accumulate(slots.values(), initial=0), strict=False))
        self._index = {worker: i for i, worker in enumerate(slots)}
        # A state may also hold a float32 for each lane, and published params: see the workers' StateCodec.
        room = layout.spec.reward.nbytes * layout.spec.envs + (PARAMS_ROOM if state_bytes else 0)
        self._state_sizes = range(state_bytes, state_bytes + room + 1)
        i64, u8 = np.dtype(np.int64), np.dtype(np.uint8)
        ends = layout.ends.shaped(layout.spec.chunk_steps)
        (fixed_at, fixed_bytes), (ends_at, ends_bytes) = _offsets(layout.fixed), _offsets(ends)
        parts = {
            **dict.fromkeys(
                ("seqs", "versions", "most_ends", "state_edits", "frame_bytes"), ArraySpec((n,), i64)
            ),
            "writes": ArraySpec((len(slots), 3), i64),  # made; noted by the shard; who may make them
            # Two resume states a worker, so that one is whole when it dies while writing the other.
            "state_heads": ArraySpec((len(slots), 2, 4), i64),  # seq, version, chunks under it, size
            "fixed": ArraySpec((n, fixed_bytes), u8),
            # Ends and states have room for the worst case. They lie apart, in small pages, used as needed.
            "ends": ArraySpec((n, ends_bytes), u8),
            "states": ArraySpec((len(slots), 2, aligned(state_bytes + room)), u8),
        }
        self._starts, size = _offsets(parts)
        frames_start, frames_room = rounded_up(size, HUGE_PAGE), slot_room(self.packing)

        self.memory = open_memory(frames_start + n * frames_room)
        self.handle = self.memory.handle and RingHandle(self.memory.handle, state_bytes, self.slots, compress)
        views = {name: _view(self.memory.bytes, self._starts[name], spec) for name, spec in parts.items()}
        self.seqs, self.versions, self.most_ends = views["seqs"], views["versions"], views["most_ends"]
        self.state_edits = views["state_edits"]
        """Twice how often a slot's policy states were replaced; odd while they are being."""
        self._writes, self._state_heads, self._state_data = (
            views["writes"],
            views["state_heads"],
            views["states"],
        )
        self.frames = FrameHeap(self.memory, frames_start, frames_room, views["frame_bytes"])
        self.sections = {
            name: _view(views[part], at[name], spec)
            for part, at, specs in (("fixed", fixed_at, layout.fixed), ("ends", ends_at, ends))
            for name, spec in specs.items()
        }
        """Each with a leading axis of slots."""
        self.slot_bytes = fixed_bytes, ends_bytes
        """From one slot to the next: in the fixed sections, and in the ends."""
        self.slot_workers = np.repeat(np.array(list(slots), np.int64), list(slots.values()))
        self.next_slots = np.concatenate([np.roll(self.slots_of(worker), -1) for worker in slots])

    @staticmethod
    def create(
        layout: Layout, state_bytes: int, slots: Mapping[int, int], node: str | None, compress: Compress
    ) -> Ring:
        """An empty ring, which the processes of `node` can map."""
        ring = Ring(layout, state_bytes, slots, lambda size: Memory.create(size, node), compress)
        ring.seqs[:] = ring._state_heads[:] = EMPTY
        return ring

    @staticmethod
    def attach(handle: RingHandle | None, layout: Layout, node: str, *, writable: bool) -> Ring | None:
        """Maps another process's ring. None if that is out of reach."""
        if handle is None or (memory := Memory.attach(handle.memory, node, writable=writable)) is None:
            return None
        return Ring(layout, handle.state_bytes, handle.slots, lambda _: memory, handle.compress)

    def slots_of(self, worker: int) -> Array:
        """The numbers of the slots in the worker's ring."""
        return np.arange(self.slots[worker], dtype=np.int64) + self.first_slot[worker]

    def slot(self, worker: int, write: int) -> int:
        """Where the worker's `write`-th chunk goes."""
        return self.first_slot[worker] + write % self.slots[worker]

    def find(self, worker: int, seq: int) -> int:
        """The slot that holds that chunk, or EMPTY."""
        first = self.first_slot[worker]
        is_there = self.seqs[first : first + self.slots[worker]] == seq
        return first + place if seq >= 0 and is_there[place := int(is_there.argmax())] else EMPTY

    def encoded(self, worker: int, seq: int) -> Array | None:
        """A copy of that chunk, or None if it is not stored."""
        if (slot := self.find(worker, seq)) == EMPTY:
            return None
        with contextlib.suppress(DecodeError):  # its frames are being overwritten
            encoded = self.packing.unpack(self.packed(slot)).encode()
            return encoded if self.seqs[slot] == seq else None
        return None

    def decode(self, encoded: Array) -> Chunk:
        """The chunk that `packing.encode` was given, in a form to `write`. Raises only DecodeError."""
        return self.packing.from_fields(codec.unpack(encoded))

    def writes(self, worker: int) -> int:
        """How many chunks the worker has written here."""
        return int(self._writes[self._index[worker], 0])

    def backlog(self, worker: int) -> int:
        """Writes that the shard has not finished with. A writer must keep it within the ring's size."""
        made, noted, _ = self._writes[self._index[worker]].tolist()
        return int(made - noted)

    def note(self, worker: int, writes: int) -> None:
        """Records that the shard has finished with that many of the worker's writes."""
        self._writes[self._index[worker], 1] = writes

    def writer(self, worker: int) -> int:
        """The incarnation of the worker that may write here."""
        return int(self._writes[self._index[worker], 2])

    def set_writer(self, worker: int, incarnation: int) -> None:
        self._writes[self._index[worker], 2] = incarnation

    def write(self, chunk: Chunk, threads: int = 1) -> None:
        """Replaces the worker's oldest chunk. Cut off at any point, it leaves the last resume state whole."""
        i, write = self._index[chunk.worker], self.writes(chunk.worker)
        slot = self.slot(chunk.worker, write)
        sections, frames = self.packing.pack(chunk, slot * self.frames.room, threads)
        if write < self.slots[chunk.worker]:
            self._first_use(slot)
        self.seqs[slot] = _writing(chunk.seq)
        if self.packing.leaves:
            self.frames.put(slot, frames, threads)
        for name, section in sections.items():
            copy(self.sections[name][slot, : len(section)], section, threads)
        self.versions[slot] = chunk.policy_version
        self.most_ends[slot] = max(self.most_ends[slot], chunk.n_ends)
        self._put_state(i, write + 1, chunk.resume, threads)
        self._writes[i, 0] = write + 1
        self.seqs[slot] = chunk.seq

    def repair(self, worker: int) -> None:
        """Finishes a write whose writer died between its last two stores."""
        state, slot = self.state(worker), self.slot(worker, self.writes(worker) - 1)
        if state is not None and self.seqs[slot] == _writing(state.seq - 1):
            self.seqs[slot] = state.seq - 1

    def state(self, worker: int) -> ResumeState | None:
        """A copy of the worker's newest resume state."""
        i, side = self._index[worker], self.writes(worker) % 2
        seq, version, chunks_under_version, size = self._state_heads[i, side].tolist()
        return (
            None
            if seq == EMPTY
            else ResumeState(seq, version, chunks_under_version, self._state_data[i, side, :size].copy())
        )

    def set_state(self, worker: int, state: ResumeState | None) -> None:
        self._put_state(self._index[worker], self.writes(worker), state)

    def view(self, slot: int) -> Chunk:
        """The slot's chunk, not copied: valid only while `seqs[slot]` is still its seq."""
        seq = int(self.seqs[slot])
        sections = {name: section[slot] for name, section in self.sections.items()}
        for name in self.stored_layout.ends.sections:
            sections[name] = sections[name][: max(0, sections["ends_before"][-1])]
        return Chunk(int(self.slot_workers[slot]), seq, int(self.versions[slot]), sections)

    def packed(self, slot: int) -> Chunk:
        """A `view` that stands alone: if the ring packs frames, a PackedChunk that has them."""
        chunk = self.view(slot)
        if not self.packing.leaves:
            return chunk
        return PackedChunk.of(chunk, chunk.sections, self.frames.of(slot), int(slot) * self.frames.room)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        used = sum(min(self.writes(worker), n) for worker, n in self.slots.items())
        ends = int(self.most_ends.sum()) * self.stored_layout.ends.nbytes
        states = int(self._state_heads[..., 3].clip(0).sum())
        return (
            self._starts["fixed"] + used * self.stored_layout.fixed_bytes + ends + states + self.frames.nbytes
        )

    def _first_use(self, slot: int) -> None:
        """Asks for the huge pages that begin in the slot's fixed sections and stop short of the ends."""
        start = self._starts["fixed"] + slot * self.slot_bytes[0]
        first, stop = (-(-offset // HUGE_PAGE) for offset in (start, start + self.slot_bytes[0]))
        for number in range(first, min(stop, self._starts["ends"] // HUGE_PAGE)):
            self.memory.use_huge_page(number)

    def _put_state(self, i: int, write: int, state: ResumeState | None, threads: int = 1) -> None:
        if state is None:
            self._state_heads[i, write % 2] = EMPTY
            return
        if (size := len(state.data)) not in self._state_sizes:
            raise ValueError(
                f"a resume state has {size} bytes, but this replay's have {self._state_sizes[0]}"
            )
        self._state_heads[i, write % 2] = *state[:3], size
        copy(self._state_data[i, write % 2, :size], state.data, threads)
