"""A dataset as chunks for a replay's ring, whatever `workers`, `envs`, `unroll` and `n_frames` either has."""

from __future__ import annotations

import bisect
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepstream.datasets.catalog import Catalog
from stepstream.datasets.groups import Groups
from stepstream.datasets.store import Store
from stepstream.datasets.tape import Tape, place_bytes
from stepstream.errors import ConfigError
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import AGE_SHIFT, ENDED, MAX_AGE, RANK_SHIFT, Layout
from stepstream_proto.spec import Spec

_LOAD_BYTES = 64 << 20

log = logging.getLogger("stepstream")


class _Bundle(NamedTuple):
    """`chunks` consecutive chunks. Their lane `i` is the dataset's `lanes[i]`, from its step `starts[i]`."""

    lanes: Array
    starts: Array
    chunks: int


def prefill_chunks(path: str, spec: Spec, all_slots: Sequence[int], worker: int) -> Iterator[Chunk]:
    """At most `all_slots[worker]` chunks, from the lanes' earliest steps. No step goes to two workers.

    `seq` counts from 0, and skips wherever the lanes do not continue. The return of an episode that began
    before such a skip is NaN: replay samples steps, and does not count these episodes.

    Raises:
        ConfigError: if the dataset cannot be read, or its steps are not of `spec`'s kind.
    """
    try:
        catalog = Catalog.of(Store(path))
        catalog.refuse(catalog.faults)
        _check_fits(catalog, spec)
        groups, layout = Groups(catalog), Layout(spec)
        # The policy's state is stored only at some steps, which must stay where the ring expects them.
        period = (catalog.spec.state_period or 1) if layout.starts.nbytes else 1
        align = period // math.gcd(period, spec.unroll)
        plans = _plan(groups, spec, all_slots, align)
        if not any(plans):
            raise ValueError(
                f"{catalog.store.label} is too small for one chunk: {spec.envs} runs of {spec.unroll} steps; "
                "collect more, or lower workers.envs or workers.unroll"
            )
        if worker == 0:
            _announce(catalog, spec, sum(bundle.chunks for plan in plans for bundle in plan))
        seq = 0
        for bundle in plans[worker]:
            yield from _chunks(groups, layout, bundle, worker, seq)
            seq += bundle.chunks + 1
            seq += -seq % align
    except (ValueError, OSError) as error:
        raise ConfigError(f"replay.prefill: {error}") from None


def _announce(catalog: Catalog, spec: Spec, chunks: int) -> None:
    """Names the environment too, since any with the same shapes fits."""
    steps, env = chunks * spec.chunk_steps, catalog.manifest.settings.get("env.id")
    message = f"loading {steps:,} of the {catalog.steps:,} steps of {env!r} in {catalog.store.label}"
    if steps < catalog.steps:
        message += f"; only whole chunks of {spec.chunk_steps:,} steps fit, up to replay.capacity"
    log.warning("replay.prefill: %s", message)


def _check_fits(catalog: Catalog, spec: Spec) -> None:
    """The dataset may have more `info` and `extras` than the service, which leaves them out."""
    source, faults = catalog.spec, []
    needs_states = spec.state_period is not None and any(s.size for s in tree.leaves(spec.policy_state))
    for name in ("frame", "act", "info", "extras", *["policy_state"] * needs_states):
        has, needs = (dict(tree.items(getattr(side, name))) for side in (source, spec))
        for path in needs if name in ("info", "extras") else {**needs, **has}:
            if has.get(path) != needs.get(path):
                label = ".".join(("obs" if name == "frame" else name, *path))
                faults.append(
                    f"{label} is {has.get(path, 'absent')} there and {needs.get(path, 'absent')} here"
                )
    if source.action_space != spec.action_space:
        faults.append(f"the action space is {source.action_space} there and {spec.action_space} here")
    if needs_states and (source.state_period is None or (spec.state_period or 1) % source.state_period):
        kept = f"every {source.state_period} steps" if source.state_period else "at no step"
        faults.append(f"it has the policy's state {kept}, and replay.sequence.period is {spec.state_period}")
    if faults:
        raise ValueError(
            f"{catalog.store.label} does not fit this service: {'; '.join(faults)}. Collect it with this "
            "config's env, policy and replay.sequence"
        )


def _plan(groups: Groups, spec: Spec, all_slots: Sequence[int], align: int) -> list[list[_Bundle]]:
    """Each worker's bundles, as long as they can be, from the lanes that have given least so far."""
    has = np.repeat(groups.lengths, groups.spec.envs) // spec.unroll
    given = np.zeros_like(has)

    def longest(most: int) -> int:
        left = np.maximum(has - given, 0)
        return bisect.bisect_left(range(1, most + 1), True, key=lambda n: _pieces(left, n, align) < spec.envs)

    plans: list[list[_Bundle]] = []
    for worker, slots in enumerate(all_slots):
        # A small dataset is spread over the rings, since the live steps soon push out a full one's.
        available = int(np.maximum(has - given, 0).sum()) // spec.envs
        wanted = min(slots, -(-available * slots // max(1, sum(all_slots[worker:]))))
        plans.append([])
        while chunks := longest(wanted):
            lanes, starts = np.empty(0, np.int64), np.empty(0, np.int64)
            while len(lanes) < spec.envs:
                able = np.flatnonzero(has - given >= chunks)
                able = able[np.argsort(given[able], kind="stable")][: spec.envs - len(lanes)]
                lanes, starts = np.append(lanes, able), np.append(starts, given[able] * spec.unroll)
                given[able] += chunks + -chunks % align
            plans[-1].append(_Bundle(lanes, starts, chunks))
            wanted -= chunks
    return plans


def _pieces(left: Array, chunks: int, align: int) -> int:
    """How many runs of `chunks` fit in the lanes, each starting at a multiple of `align`."""
    spare = -chunks % align
    return int(((left + spare) // (chunks + spare)).sum())


def _chunks(groups: Groups, layout: Layout, bundle: _Bundle, worker: int, seq: int) -> Iterator[Chunk]:
    spec = layout.spec
    stride = max(1, _LOAD_BYTES // (spec.chunk_steps * place_bytes(groups)))
    workers, lanes = np.divmod(bundle.lanes, groups.spec.envs)
    returns = np.full(spec.envs, np.nan, np.float32)
    for done in range(0, bundle.chunks, stride):
        count = min(stride, bundle.chunks - done)
        tape = Tape(groups, spec, spec.envs * (spec.depth + count * spec.unroll))
        first = np.empty(spec.envs, np.int64)
        for source, start in sorted({*zip(workers.tolist(), bundle.starts.tolist(), strict=True)}):
            these, t = (workers == source) & (bundle.starts == start), start + done * spec.unroll
            first[these] = tape.add(source, lanes[these], t, t + count * spec.unroll)
        for index in range(count):
            places = first + index * spec.unroll
            sections = _sections(tape, groups.spec, layout, places, seq + done + index, returns)
            yield Chunk(worker, seq + done + index, int(tape.version[places].min()), sections)


def _sections(
    tape: Tape, source: Spec, layout: Layout, first: Array, seq: int, returns: Array
) -> dict[str, Array]:
    """Advances `returns`, each lane's running sum, as the device would."""
    spec, acted = layout.spec, slice(layout.spec.depth - 1, -1)
    records = first[:, None] + np.arange(1 - spec.depth, spec.unroll + 1)
    places = records[:, acted]
    flags, rewards = tape.flags[places] & ENDED, tape.reward[places]
    done = flags != 0
    t, lane = np.nonzero(done.T)
    shapes = layout.fixed | layout.ends.shaped(len(t))
    sections = {name: np.zeros(shape.shape, shape.dtype) for name, shape in shapes.items()}
    sections["ends_before"][1:] = np.cumsum(done.sum(axis=0))

    steps, ends = layout.steps.read(sections), layout.ends.read(sections)
    ages = tape.age[records[:, spec.depth - 1 :]]
    steps.marks[:, spec.depth - 1 :] = np.minimum(ages, MAX_AGE) << AGE_SHIFT
    steps.marks[:, acted] |= flags | (np.cumsum(done, axis=0) - done).astype(np.uint32) << RANK_SHIFT
    steps.reward[:, acted] = rewards
    values = dict(tree.items(tape.others(places)))
    for path, column in tree.items((steps.act, steps.info, steps.extras)):
        column[:, acted] = values[path]
    frame_columns = dict(tree.items(steps.frame)), dict(tree.items(ends.frame))
    for leaf, (path, _) in enumerate(tree.items(source.frame)):
        frame_columns[0][path][...] = tape.frames[leaf][records]
        frame_columns[1][path][...] = tape.finals.take(leaf, places[lane, t])

    totals = np.empty_like(rewards)
    with np.errstate(all="ignore"):
        for step in range(spec.unroll):
            totals[:, step] = returns[...] = np.where(ages[:, step] == 0, 0, returns) + rewards[:, step]
    ends.episode_return[...], ends.length[...], ends.lane[...] = totals[lane, t], ages[lane, t] + 1, lane

    if layout.starts.nbytes:
        starts = first + np.arange(layout.first_start(seq), spec.unroll, spec.state_period)[:, None]
        state_columns = dict(tree.items(layout.starts.read(sections)))
        for leaf, (path, _) in enumerate(tree.items(source.policy_state)):
            state_columns[path][: len(starts)] = tape.states.take(leaf, starts)
    return sections
