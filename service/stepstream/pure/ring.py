"""The ring of a `pure.Replay`: where steps lie in device memory, and how chunks get there.

Each worker's lanes go round a circle of *places*, one step to a place, in the records of a chunk's layout. A
lane's records follow each other, so each frame is stored once however short a chunk is. A chunk that does not
carry on from its worker's last begins a few places later. The places between hold the frames that came before
it, and no step, so no stack or window spans a gap.

Final frames go round a smaller circle. When that overflows, the worker's oldest places are given up along
with their final frames: short episodes make the ring hold fewer steps, but never a skewed choice of them.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream.pure.indices import last_true, put, settled, take
from stepstream_proto import tree
from stepstream_proto.device_chunk import DeviceChunk
from stepstream_proto.layout import AGE_SHIFT, MAX_AGE, Column, Layout, RecordType
from stepstream_proto.step_ids import WORKER_SHIFT
from stepstream_proto.windows import WindowRule, steps_to_start
from stepstream_workers.compiled.packing import Sections
from stepstream_workers.keys import Integers, Wide

NO_STEP = np.int32(-(2**31))
"""The version of a place that holds no step."""
_WORKER_BIT = WORKER_SHIFT - 32
_STEPS_PER_FINAL = 8
_SMALL_BYTES = 64 << 10


class RingState(NamedTuple):
    """A ring's contents. `places` stands for `workers * length`, with each worker's together."""

    records: Sections
    """`[rows, n]`: each lane's places, then each worker's final frames, then one row of zeros."""
    starts: Sections
    """`[places // period * envs, n]`: the policy's state wherever a sequence may start."""
    ids: jax.Array
    """uint32 `[places, 2]`: the id of lane 0's step, or of its next one. Ids rise with time."""
    versions: jax.Array
    """int32 `[places]`: the policy's version, or NO_STEP."""
    ends_before: jax.Array
    """int32 `[places]`: what `ends` was before that step."""
    head: jax.Array
    """int32 `[workers]`: the place of the next step, whose frame is there already."""
    held: jax.Array
    """int32 `[workers]`: how many of the places before the head may be read."""
    ends: jax.Array
    """int32 `[workers]`: the episodes that have ended, modulo a few laps of the final frames."""
    next_seq: jax.Array
    """uint32 `[workers]`: that of a chunk that would carry on from the last."""
    next_id: jax.Array
    """uint32 `[workers, 2]`: the id of that chunk's first step."""


class Found(NamedTuple):
    """The steps that some keys name."""

    worker: jax.Array
    lane: jax.Array
    place: jax.Array
    is_held: jax.Array
    """Whether the step is in the ring at all."""


class Ring:
    """The sizes of a ring, and pure functions of its state.

    Args:
        steps: how many of each lane's are kept.
        rule: the longest window's length, with the period of sequences; `cut` if there are none.
        final_frames: how many are kept over all workers; by default one for every eighth step.
    """

    def __init__(
        self, layout: Layout, workers: int, steps: int, rule: WindowRule, final_frames: int | None
    ) -> None:
        self.layout, self.spec, self.workers, self.steps = layout, layout.spec, workers, steps
        spec, self.period = layout.spec, rule.period
        self.most_added = spec.depth + self.period - 1 + spec.unroll
        """The places that a chunk takes after a gap."""
        least = max(steps + spec.depth, self.most_added + rule.length + 2 * self.period)
        self.length = least + steps_to_start(least, self.period)
        """The places of each worker. A step's place and its number in its lane agree modulo the period."""
        wanted = max(steps * spec.envs // _STEPS_PER_FINAL, _SMALL_BYTES // layout.steps.nbytes // workers)
        wanted = wanted if final_frames is None else -(-final_frames // workers)
        for_a_window = (spec.unroll + rule.length + self.period - 2) * spec.envs
        self.finals = min(max(wanted, for_a_window), steps * spec.envs)
        """The final frames of each worker."""
        self.zero_row = workers * (self.length * spec.envs + self.finals)
        self.starts = RecordType("starts", spec.policy_state) if not rule.cut else None

    def init(self) -> RingState:
        """An empty ring."""
        places, each = self.workers * self.length, jnp.zeros(self.workers, np.int32)
        return RingState(
            records=_zeros(self.layout.steps, self.zero_row + 1),
            starts=_zeros(self.starts, places // self.period * self.spec.envs) if self.starts else {},
            ids=jnp.zeros((places, 2), np.uint32),
            versions=jnp.full(places, NO_STEP),
            ends_before=jnp.zeros(places, np.int32),
            head=each,
            held=each,
            ends=each,
            next_seq=each.astype(np.uint32),
            next_id=Wide(
                each.astype(np.uint32), jnp.arange(self.workers, dtype=np.uint32) << _WORKER_BIT
            ).words(jnp),
        )

    def add(self, state: RingState, chunk: DeviceChunk) -> tuple[RingState, jax.Array]:
        """The ring with the chunks in it, and how many places each took."""
        spec, worker = self.spec, chunk.worker
        head, ends = take(state.head, worker), take(state.ends, worker)
        phase = (chunk.seq % self.period).astype(np.int32) * (spec.unroll % self.period)
        skip = spec.depth + (phase - head - spec.depth) % self.period
        skip = settled(jnp.where(self._carries_on(state, chunk), 0, skip))
        # A seq that goes back, as after a restart, counts as the next one, so no two steps share an id.
        lost = jnp.maximum((chunk.seq - take(state.next_seq, worker)).astype(np.int32), 0)
        steps = Wide(np.uint32(spec.chunk_steps))
        first_id = _wide(state.next_id, worker[:, None]).plus(
            Wide(lost.astype(np.uint32)[:, None]).times(steps)
        )

        t = jnp.arange(self.most_added, dtype=np.int32) - skip[:, None]
        places, is_new = self.index(worker[:, None], (head + skip)[:, None] + t), t < spec.unroll
        before = jnp.take_along_axis(chunk.sections["ends_before"], jnp.clip(t, 0, spec.unroll), axis=1)
        added = skip + spec.unroll
        state = RingState(
            records=self._add_finals(
                self._add_steps(state.records, chunk, head + skip, skip > 0), chunk, ends
            ),
            starts=self._add_starts(state.starts, chunk, head + skip),
            ids=put(
                state.ids, places, first_id.plus(Wide(jnp.maximum(t, 0).astype(np.uint32))).words(jnp), is_new
            ),
            versions=put(
                state.versions, places, jnp.where(t < 0, NO_STEP, chunk.policy_version[:, None]), is_new
            ),
            ends_before=put(state.ends_before, places, self._lap(ends[:, None] + before), is_new),
            head=put(state.head, worker, (head + added) % self.length),
            held=state.held,
            ends=put(state.ends, worker, self._lap(ends + chunk.sections["ends_before"][:, -1])),
            next_seq=put(state.next_seq, worker, chunk.seq + 1),
            next_id=put(state.next_id, worker, first_id.plus(steps).words(jnp)[:, 0]),
        )
        held = self._with_finals(state, worker, jnp.minimum(take(state.held, worker) + added, self.steps))
        return state._replace(held=put(state.held, worker, held)), added

    def size(self, state: RingState) -> jax.Array:
        """The steps that it holds."""
        back = (state.head[:, None] - 1 - jnp.arange(self.length, dtype=np.int32)) % self.length
        is_held = (back < state.held[:, None]) & (state.versions.reshape(back.shape) != NO_STEP)
        return jnp.sum(is_held, dtype=np.int32) * self.spec.envs

    def index(self, worker: Integers, place: Integers) -> jax.Array:
        """Where a worker's place is in the arrays of all `places`. It may be a lap ahead or behind."""
        return worker * self.length + self._wrap(place)

    def row(self, worker: Integers, lane: Integers, place: Integers) -> jax.Array:
        """The row of a step's record. Its place may be a lap ahead or behind."""
        return (worker * self.spec.envs + lane) * self.length + self._wrap(place)

    def final_row(self, worker: Integers, number: jax.Array) -> jax.Array:
        """The row of the final frame of the worker's episode that was `number` to end."""
        first = self.workers * self.spec.envs * self.length
        return first + worker * self.finals + lax.rem(number, np.int32(self.finals))

    def start_row(self, worker: Integers, lane: Integers, place: Integers) -> jax.Array:
        """The row in `starts` of a step at which a sequence may start."""
        return self.index(worker, place) // self.period * self.spec.envs + lane

    def key(self, state: RingState, worker: jax.Array, lane: jax.Array, place: jax.Array) -> jax.Array:
        """A step's id, as `uint32[..., 2]`."""
        offset = Wide((lane * self.spec.unroll).astype(np.uint32))
        return jnp.asarray(_wide(state.ids, self.index(worker, place)).plus(offset).words(jnp))

    def find(self, state: RingState, keys: jax.Array) -> Found:
        """Each key's step. It is found by counting back from the head, or past a gap by a search."""
        unroll, steps = np.uint32(self.spec.unroll), np.uint32(self.spec.chunk_steps)
        low, high = keys[:, 0], keys[:, 1]
        worker = jnp.minimum(high >> _WORKER_BIT, self.workers - 1).astype(np.int32)
        head, held = take(state.head, worker), take(state.held, worker)

        def in_chunk(chunk_back: jax.Array, offset: jax.Array) -> Found:
            """The step whose id is `offset` after that of the first in a chunk, so many places back."""
            lane, back = (offset // unroll).astype(np.int32), (chunk_back - offset % unroll).astype(np.int32)
            place = self._wrap(head - jnp.clip(back, 0, held))
            is_step = (
                (back > 0) & (back <= held) & (take(state.versions, self.index(worker, place)) != NO_STEP)
            )
            is_same = jnp.all(self.key(state, worker, lane, place) == keys, axis=-1)
            return Found(
                worker, jnp.where(offset < steps, lane, 0), place, is_step & is_same & (offset < steps)
            )

        def id_at(back: jax.Array) -> Wide:
            return _wide(
                state.ids, self.index(worker[:, None], head[:, None] - jnp.minimum(back, self.steps))
            )

        def is_later(back: jax.Array) -> jax.Array:
            other = id_at(back)
            return jnp.where(
                other.high == high[:, None], other.low > low[:, None], other.high > high[:, None]
            )

        def search() -> Found:
            # The newest place that is not later: the step itself in lane 0, and else its chunk's last.
            back = last_true(is_later, held, self.steps, fanout=4) + 1
            return in_chunk(
                back.astype(np.uint32) + unroll - 1, low - id_at(back[:, None]).low[:, 0] + unroll - 1
            )

        def count_back() -> object:
            chunks, rest = jnp.divmod(take(state.next_id[:, 0], worker) - low - 1, steps)
            guess = in_chunk((chunks + 1) * unroll, steps - 1 - rest)
            return lax.cond(guess.is_held.all(), lambda: guess, search)

        # A GPU searches in less time than it takes to branch.
        return cast(Found, lax.platform_dependent(cpu=count_back, default=search))

    def _wrap(self, place: Integers) -> jax.Array:
        return jnp.where(
            place < 0, place + self.length, jnp.where(place < self.length, place, place - self.length)
        )

    def _lap(self, ends: jax.Array) -> jax.Array:
        """A count of ends, modulo more than the ring and one chunk can hold together."""
        return ends % (3 * self.finals)

    def _carries_on(self, state: RingState, chunk: DeviceChunk) -> jax.Array:
        """Whether each chunk is its worker's next, and begins in every lane as the last one stopped."""
        worker, columns = chunk.worker, self.layout.steps.columns
        rows = self.row(worker[:, None], self._lanes, take(state.head, worker)[:, None])
        first = {name: chunk.sections[name][:, :, self.spec.depth - 1] for name in state.records}
        marks = (
            read(state.records, columns.marks, rows) ^ first[columns.marks.section][..., columns.marks.offset]
        )
        is_same = jnp.all(marks >> AGE_SHIFT & MAX_AGE == 0, axis=1)
        for name, span in _spans(columns.frame).items():
            is_same &= jnp.all(
                _gather(state.records[name], rows, span) == first[name][..., span], axis=(1, 2)
            )
        is_next = (chunk.seq == take(state.next_seq, worker)) & (take(state.held, worker) > 0)
        return jnp.logical_and(is_next, is_same)

    def _add_steps(
        self, records: Sections, chunk: DeviceChunk, first: jax.Array, after_gap: jax.Array
    ) -> Sections:
        t = np.arange(1 - self.spec.depth, self.spec.unroll + 1, dtype=np.int32)
        rows = self.row(chunk.worker[:, None, None], self._lanes[:, None], first[:, None, None] + t)
        is_new = after_gap[:, None, None] | (t >= 0)
        return {name: put(table, rows, chunk.sections[name], is_new) for name, table in records.items()}

    def _add_finals(self, records: Sections, chunk: DeviceChunk, ends: jax.Array) -> Sections:
        records, sources = dict(records), _spans(self.layout.ends.columns.frame)
        spans = _spans(self.layout.steps.columns.frame)
        for (name, span), (source, source_span) in zip(spans.items(), sources.items(), strict=True):
            frames = chunk.sections[source][..., source_span]
            rank = jnp.arange(frames.shape[1], dtype=np.int32)
            rows = self.final_row(chunk.worker[:, None], ends[:, None] + rank)
            rows = jnp.where(rank < chunk.sections["ends_before"][:, -1:], rows, self.zero_row + 1)
            records[name] = records[name].at[rows, span].set(frames, mode="drop", wrap_negative_indices=False)
        return records

    def _add_starts(self, starts: Sections, chunk: DeviceChunk, first: jax.Array) -> Sections:
        stride = self.spec.state_period or 1
        t = (-first % stride)[:, None, None] + stride * np.arange(self.layout.n_starts, dtype=np.int32)[
            :, None
        ]
        place = first[:, None, None] + t
        rows = self.start_row(chunk.worker[:, None, None], self._lanes, place)
        is_start = (t < self.spec.unroll) & (place % self.period == 0)
        return {name: put(table, rows, chunk.sections[name], is_start) for name, table in starts.items()}

    def _with_finals(self, state: RingState, worker: jax.Array, held: jax.Array) -> jax.Array:
        """How many of the `held` newest places have lost no final frame."""
        if self.finals == self.steps * self.spec.envs:
            return held
        head, ends = take(state.head, worker)[:, None], take(state.ends, worker)[:, None]

        def fits(back: jax.Array) -> jax.Array:
            before = take(
                state.ends_before, self.index(worker[:, None], head - jnp.minimum(back, self.steps))
            )
            return self._lap(ends - before) <= self.finals

        return last_true(fits, held, self.steps, fanout=128)

    @property
    def _lanes(self) -> jax.Array:
        return jnp.arange(self.spec.envs, dtype=np.int32)


def read(sections: Sections, column: Column, rows: jax.Array) -> jax.Array:
    """A column's values in those rows, with the rows' axes first."""
    spec = column.spec
    if not spec.size:
        return jnp.zeros((*rows.shape, *spec.shape), spec.dtype)
    bits = _gather(sections[column.section], rows, slice(column.offset, column.offset + spec.size))
    values = bits != 0 if spec.dtype == bool else lax.bitcast_convert_type(bits, spec.dtype)
    return values.reshape(*rows.shape, *spec.shape)


def _gather(table: jax.Array, rows: jax.Array, span: slice) -> jax.Array:
    return table.at[rows, span].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _wide(ids: jax.Array, index: jax.Array) -> Wide:
    return Wide(*jnp.unstack(take(ids, index), axis=-1))


def _spans(columns: tree.Tree) -> dict[str, slice]:
    """The part of each section that a tree of columns takes. They lie side by side."""
    spans: dict[str, slice] = {}
    for column in filter(lambda column: column.spec.size, tree.leaves(columns)):
        start = spans[column.section].start if column.section in spans else column.offset
        spans[column.section] = slice(start, column.offset + column.spec.size)
    return spans


def _zeros(record: RecordType, rows: int) -> Sections:
    return {name: jnp.zeros(spec.shape, spec.dtype) for name, spec in record.shaped(rows).items()}
