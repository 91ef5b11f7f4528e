"""Compiled loops that choose windows in a ring and copy them out as transitions.

A *row* names a step as (slot, lane, t, seq). Writers run meanwhile, so whatever is read from a slot may be
torn: it is never trusted as an index, and `gather` reports the rows whose slot changed under it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from stepstream.support import native
from stepstream.support.native import AHEAD, CACHE_LINE, inlined, kernel
from stepstream_proto import step_ids, windows
from stepstream_proto.codec import Array
from stepstream_proto.layout import AGE_SHIFT, ENDED, MAX_AGE, RANK_SHIFT, TERMINATED, TRUNCATED
from stepstream_proto.records import Transition
from stepstream_proto.windows import WindowRule

_step_id = inlined(step_ids.step_id)
_steps_to_start, _complete_before = inlined(windows.steps_to_start), inlined(windows.complete_before)
_MISSES, _MISSES_A_STEP = 4096, 64
"""A draw gives up after this many incomplete windows in a row, and this many more for each step of one."""
_PREFETCH_BYTES = 4 * CACHE_LINE
_SPLITMIX_STEP = 0x9E3779B97F4A7C15


class Geometry(NamedTuple):
    """Where a kernel finds things in a ring's memory. Sizes and strides are in bytes."""

    slot_bytes: int
    ends_slot_bytes: int
    envs: int
    unroll: int
    depth: int
    repeat: int
    """1 to pad a stack with the episode's first frame, 0 with zeros."""
    marks_at: int
    """An address in slot 0, like every `_at`. The reward follows the marks."""
    marks_stride: int
    ends_before_at: int
    stop_marks: int
    """An n-step window stops at a step that has any of these marks."""


# The columns of a table of leaves. Other leaves than a frame's use the first four.
AT, STRIDE, NBYTES, OUT, NEXT_OUT, DEPTH, END_AT, END_STRIDE, OUT_BYTES = range(9)


@inlined
def _record(g: Geometry, lane: int, t: int) -> int:
    return lane * (g.depth + g.unroll) + g.depth - 1 + t


@inlined
def _marks_address(g: Geometry, slot: int, record: int) -> int:
    return slot * g.slot_bytes + g.marks_at + record * g.marks_stride


@inlined
def _end(g: Geometry, slot: int, t: int, marks: int) -> int:
    """The row, among its slot's ends, of a step that ended an episode."""
    before = native.load_u32(slot * g.slot_bytes + g.ends_before_at + 4 * t)
    return int(min(before + (marks >> RANK_SHIFT), g.envs * g.unroll - 1))


@inlined
def _below(bits: np.uint64, n: int) -> int:
    """Uniform under `n`, from a word's top 53 bits."""
    return int((bits >> np.uint64(11)) * (n * 2.0**-53))


@inlined
def _random(counter: np.uint64) -> np.uint64:
    """SplitMix64: 64 random bits from a counter that advances by _SPLITMIX_STEP."""
    x = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def select_uniformly(
    g: Geometry, seqs: Array, next_slots: Array, live: Array, rule: WindowRule, randoms: Array, rows: Array
) -> int:
    """Fills `rows` with first steps of complete windows, all equally likely. Returns how many it found.

    It picks any start in the `live` slots, and picks again if the window there is not complete. Each row's
    picks follow from its own number in `randoms` alone.
    """
    length, period = rule.length, rule.period
    per_lane = -(-g.unroll // period)
    state, step = np.uint64(0), np.uint64(_SPLITMIX_STEP)
    found = misses = 0
    while found < len(rows) and misses < _MISSES + _MISSES_A_STEP * length:
        if not misses:
            state = np.uint64(randoms[found] * 2.0**53)
        misses += 1
        state += step
        slot = live[_below(_random(state), len(live))]
        state += step
        lane, j = divmod(np.uint32(_below(_random(state), g.envs * per_lane)), np.uint32(per_lane))
        seq = seqs[slot]
        t = np.int64(j) if period == 1 else _steps_to_start(seq * g.unroll, period) + j * period
        if seq < 0 or t >= g.unroll:
            continue
        last, chunks = slot, 1
        while chunks * g.unroll < t + length and seqs[next_slots[last]] == seq + chunks:
            last, chunks = next_slots[last], chunks + 1
        stop, after_end = chunks * g.unroll, 0  # counted, like `t`, from the chunk's first step
        if rule.cut and stop < t + length:  # only then can an end matter
            at, u = slot, int(t)
            for passed in range(t + 1, stop + 1):
                if native.load_u32(_marks_address(g, at, _record(g, int(lane), u))) & ENDED:
                    after_end = passed
                at, u = (next_slots[at], 0) if u + 1 == g.unroll else (at, u + 1)
        if t < _complete_before(rule, stop, after_end):
            rows[found, 0], rows[found, 1], rows[found, 2], rows[found, 3] = slot, lane, t, seq
            found, misses = found + 1, 0
    return found


@kernel
def extend(unroll: int, next_slots: Array, rows: Array, length: int, out: Array) -> None:
    """Fills `out` with each row, followed by the rows of its lane's next `length - 1` steps."""
    for i in range(len(rows)):
        slot, t, seq = rows[i, 0], rows[i, 2], rows[i, 3]
        for j in range(i * length, (i + 1) * length):
            out[j, 0], out[j, 1], out[j, 2], out[j, 3] = slot, rows[i, 1], t, seq
            t += 1
            if t == unroll:
                slot, t, seq = next_slots[slot], 0, seq + 1


@inlined
def _put_frame(to: int, source: int, nbytes: int, out_bytes: int) -> None:
    """What the record holds of the frame; or, if the block has no room for that, a reference to it."""
    if out_bytes >= nbytes:
        native.copy(to, source, nbytes)
    else:
        native.store_i64(to, source)
        native.store_i64(to + 8, nbytes)


@inlined
def _put_stack(
    to: int, newest: int, stride: int, nbytes: int, out_bytes: int, depth: int, age: int, repeat: int
) -> None:
    """The `depth` frames up to the one at `newest`, of which `age` earlier ones are of its episode."""
    for back in range(depth - 1, -1, -1):
        if back <= age or repeat:
            _put_frame(to, newest - min(back, age) * stride, nbytes, out_bytes)
        else:
            native.zero(to, min(nbytes, out_bytes))
        to += out_bytes


@inlined
def _discounted(
    g: Geometry, next_slots: Array, slot: int, lane: int, t: int, steps: int, gamma: float, agent: int
) -> float:
    """The discounted sum of one agent's rewards, over that many steps from `t` on."""
    total, discount = -0.0, 1.0
    for _ in range(steps):
        total += discount * native.load_f32(_marks_address(g, slot, _record(g, lane, t)) + 4 + 4 * agent)
        discount *= gamma
        slot, t = (next_slots[slot], 0) if t + 1 == g.unroll else (slot, t + 1)
    return total


@kernel
def gather(
    g: Geometry,
    seqs: Array,
    versions: Array,
    next_slots: Array,
    slot_workers: Array,
    frames: Array,
    others: Array,
    out: Transition | None,
    is_first_out: int,
    block: int,
    rows: Array,
    places: Array,
    n_step: int,
    gamma: float,
    agents: int | None,
    sound: Array,
) -> None:
    """Writes each row's window to its place in the block at address `block`, or clears its `sound`.

    `out` has the offset in the block of each field that is no tree. It is None for goals, which are only the
    `others` and the stack that a step led to. `agents` is None for scalar rewards. Numba compiles each case
    apart, so none pays for another.
    """
    span = min((g.depth + n_step) * g.marks_stride, _PREFETCH_BYTES)
    final_at, final_stride = (frames[0, END_AT], frames[0, END_STRIDE]) if len(frames) else (0, 0)
    for i in range(len(rows)):
        near, far = i + AHEAD, i + 2 * AHEAD
        if far < len(rows):
            line = _marks_address(g, rows[far, 0], _record(g, rows[far, 1], rows[far, 2]) - g.depth + 1)
            for offset in range(0, span, CACHE_LINE):
                native.prefetch(line + offset)
            native.prefetch(line + span - 1)
        if near < len(rows):  # its marks have arrived, and say where its final frame is
            slot, t = rows[near, 0], rows[near, 2]
            marks = native.load_u32(_marks_address(g, slot, _record(g, rows[near, 1], t)))
            if marks & ENDED:
                native.prefetch(slot * g.ends_slot_bytes + final_at + _end(g, slot, t, marks) * final_stride)
        slot, lane, t, seq, place = rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3], places[i]
        if seqs[slot] != seq:
            sound[i] = False
            continue
        native.fence()
        record = _record(g, lane, t)
        age = native.load_u32(_marks_address(g, slot, record)) >> AGE_SHIFT & MAX_AGE

        # Walk to the window's last step. The sum starts at -0.0, which leaves any reward as it is.
        last_slot, last_t, last_seq, marks, reward, discount = slot, t, seq, 0, -0.0, 1.0
        for m in range(n_step):
            address = _marks_address(g, last_slot, _record(g, lane, last_t))
            marks = native.load_u32(address)
            reward += discount * native.load_f32(address + 4)
            discount *= gamma
            if marks & g.stop_marks or m == n_step - 1:
                break
            last_t += 1
            if last_t == g.unroll:
                last_slot, last_t, last_seq = next_slots[last_slot], 0, last_seq + 1
                if seqs[last_slot] != last_seq:
                    sound[i] = False
                native.fence()

        base, last_base = slot * g.slot_bytes, last_slot * g.slot_bytes
        last_record, last_age = _record(g, lane, last_t), marks >> AGE_SHIFT & MAX_AGE
        end = _end(g, last_slot, last_t, marks) if marks & ENDED else 0
        for k in range(len(frames)):
            at, stride, nbytes, depth = frames[k, AT], frames[k, STRIDE], frames[k, NBYTES], frames[k, DEPTH]
            size = frames[k, OUT_BYTES]
            to = block + place * depth * size
            if out is not None:
                first = base + at + record * stride
                _put_stack(to + frames[k, OUT], first, stride, nbytes, size, depth, age, g.repeat)
            # The next stack is the last step's, less its oldest frame, and then that step's result.
            to, seen = to + frames[k, NEXT_OUT], last_base + at + last_record * stride
            _put_stack(to, seen, stride, nbytes, size, depth - 1, last_age, g.repeat)
            final = last_slot * g.ends_slot_bytes + frames[k, END_AT] + end * frames[k, END_STRIDE]
            _put_frame(to + (depth - 1) * size, final if marks & ENDED else seen + stride, nbytes, size)

        if out is not None:
            if agents is None:
                native.store_f32(block + out.reward + 4 * place, reward)
            else:
                steps = (last_seq - seq) * g.unroll + last_t - t + 1
                for agent in range(agents):
                    reward = _discounted(g, next_slots, slot, lane, t, steps, gamma, agent)
                    native.store_f32(block + out.reward + 4 * (place * agents + agent), reward)
            native.store_u8(block + out.is_terminated + place, marks & TERMINATED != 0)
            native.store_u8(block + out.is_truncated + place, marks & TRUNCATED != 0)
            native.store_u8(block + is_first_out + place, age == 0)
            native.store_f32(block + out.discount + 4 * place, 0.0 if marks & TERMINATED else discount)
            native.store_i32(block + out.policy_version + 4 * place, versions[slot])
            native.store_f32(block + out.weight + 4 * place, 1.0)
            key = _step_id(slot_workers[slot], seq, lane, t, g.envs, g.unroll)
            native.store_i64(block + out.key + 8 * place, key)
        # Last, since a dataset's records bring a version and a key of their own.
        for k in range(len(others)):
            nbytes, source = others[k, NBYTES], base + others[k, AT] + record * others[k, STRIDE]
            native.copy(block + others[k, OUT] + place * nbytes, source, nbytes)
        # A ring is overwritten oldest first, so the window's later slots are whole if its first one is.
        native.fence()
        if seqs[slot] != seq:
            sound[i] = False
    native.drain()


@kernel
def choose_goals(
    unroll: int, rings: Array, rows: Array, remaining: Array, seeds: Array, gamma: float, offsets: Array
) -> None:
    """Moves each row on by an offset from 0 to its `remaining`, with chances as gamma ** offset.

    `rings` has, for each slot, the first slot of its ring and the ring's size. A geometric draw has no
    memory, so its remainder by any length is that distribution cut at the length.
    """
    scale = 1 / math.log(gamma) if 0 < gamma < 1 else 0.0
    for i in range(len(rows)):
        bits, choices = _random(np.uint64(seeds[i]) * np.uint64(_SPLITMIX_STEP)), max(remaining[i], 0) + 1
        if gamma == 1:
            offset = _below(bits, choices)
        else:
            offset = int(math.log(1 - (bits >> np.uint64(11)) * 2.0**-53) * scale)
            offset = offset if offset < choices else offset % choices
        offsets[i], t = offset, rows[i, 2] + offset
        if t >= unroll:
            chunks, t = divmod(t, unroll)
            first, size = rings[rows[i, 0], 0], rings[rows[i, 0], 1]
            slot = rows[i, 0] + chunks
            rows[i, 0], rows[i, 3] = slot if slot < first + size else slot - size, rows[i, 3] + chunks
        rows[i, 2] = t
