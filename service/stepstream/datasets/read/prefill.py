"""A dataset as chunks for a replay's ring, whatever `workers`, `envs`, `unroll` and `n_frames` either has."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from stepstream.datasets.format.catalog import Catalog
from stepstream.datasets.read.groups import RowGroupReader
from stepstream.datasets.read.members import open_member
from stepstream.datasets.read.step_buffer import Extent, StepBuffer, place_bytes
from stepstream.errors import ConfigError
from stepstream.support.logs import log
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.spec import Spec

_LOAD_BYTES = 64 << 20


def prefill_chunks(path: str, spec: Spec, all_slots: Sequence[int], worker: int) -> Iterator[Chunk]:
    """At most `all_slots[worker]` chunks, from the lanes' earliest steps. No step goes to two workers.

    `seq` counts from 0, and skips wherever the lanes do not continue. Episodes' returns are 0:
    replay samples these steps, and does not count their episodes.

    Raises:
        ConfigError: if the dataset cannot be read, or its steps are not of `spec`'s kind.
    """
    layout = Layout(spec)
    if not layout.starts.nbytes:
        spec = dataclasses.replace(spec, state_period=None)
    try:
        member = open_member(path)
        member.check_fits(spec, "this service", in_full=True)
        catalog, groups = member.catalog, RowGroupReader(member.catalog)
        # The policy's state is stored only at some steps, which must stay where the ring expects them.
        period = (spec.state_period and catalog.spec.state_period) or 1
        align = period // math.gcd(period, spec.unroll)
        plan = list(_plan(catalog, spec, all_slots, period, align))
        if not (steps := sum(chunks for _, chunks, _ in plan) * spec.chunk_steps):
            raise ValueError(
                f"{member.label} is too small for one chunk: {spec.envs} runs of {spec.unroll} steps; "
                "collect more, or lower workers.envs or workers.unroll"
            )
        if worker == 0:
            _announce(catalog, spec, steps)
        seq = 0
        for chunks, runs in [(chunks, runs) for owner, chunks, runs in plan if owner == worker]:
            yield from _chunks(groups, catalog, layout, spec, runs, worker, range(seq, seq + chunks))
            seq += chunks + 1 + -(chunks + 1) % align
    except (ValueError, OSError) as error:
        raise ConfigError(f"replay.prefill: {error}") from None


def _announce(catalog: Catalog, spec: Spec, steps: int) -> None:
    """Logs what is loaded, and from which environment, since any with the same shapes fits."""
    env = catalog.manifest.settings.get("env.id") or "episodes"
    message = f"loading {steps:,} of the {catalog.steps:,} steps of {env!r} in {catalog.store.label}"
    if steps < catalog.steps:
        message += f"; only whole chunks of {spec.chunk_steps:,} steps fit, up to replay.capacity"
    log.warning("replay.prefill: %s", message)


def _plan(
    catalog: Catalog, spec: Spec, all_slots: Sequence[int], period: int, align: int
) -> Iterator[tuple[int, int, Array]]:
    """Series of consecutive chunks, as long as can be, from the lanes that have given least so far.

    Each is its worker, its count of chunks, and a run for each of the worker's lanes: the stretch, the first
    step and the lane that it is taken from.
    """
    firsts = [stretch.first_stacked(catalog.spec.depth, spec.depth) for stretch in catalog.stretches]
    origins = np.repeat(np.array([first + -first % period for first in firsts], np.int64), catalog.spec.envs)
    stops = np.repeat(np.array([stretch.stop for stretch in catalog.stretches], np.int64), catalog.spec.envs)
    has = np.maximum(stops - origins, 0) // spec.unroll
    given = np.zeros_like(has)

    def is_too_long(chunks: int) -> bool:
        """Whether the lanes have too few runs of that many, each starting at a multiple of `align`."""
        spare = -chunks % align
        return bool(((np.maximum(has - given, 0) + spare) // (chunks + spare)).sum() < spec.envs)

    for worker, slots in enumerate(all_slots):
        # A small dataset is spread over the rings, since the live steps soon push out a full one's.
        available = int(np.maximum(has - given, 0).sum()) // spec.envs
        wanted = min(slots, -(-available * slots // max(1, sum(all_slots[worker:]))))
        while chunks := bisect.bisect_left(range(1, wanted + 1), True, key=is_too_long):
            runs = np.empty((0, 3), np.int64)
            while len(runs) < spec.envs:
                able = np.flatnonzero(has - given >= chunks)
                able = able[np.argsort(given[able], kind="stable")][: spec.envs - len(runs)]
                stretches, lanes = np.divmod(able, catalog.spec.envs)
                runs = np.vstack([runs, np.c_[stretches, origins[able] + given[able] * spec.unroll, lanes]])
                given[able] += chunks + -chunks % align
            yield worker, chunks, runs
            wanted -= chunks


def _chunks(
    groups: RowGroupReader,
    catalog: Catalog,
    layout: Layout,
    spec: Spec,
    runs: Array,
    worker: int,
    seqs: range,
) -> Iterator[Chunk]:
    """The chunks of one series. Runs that begin together are read together."""
    stride = max(1, _LOAD_BYTES // (spec.chunk_steps * place_bytes(spec)))
    for done in range(0, len(seqs), stride):
        own, extents = seqs[done : done + stride], []
        for (stretch, t), together in itertools.groupby(sorted(runs.tolist()), key=lambda run: run[:2]):
            lanes, start = np.array([lane for *_, lane in together]), t + done * spec.unroll
            extents.append(Extent(catalog.stretches[stretch], lanes, start, start + len(own) * spec.unroll))
        buffer = StepBuffer(groups, spec, extents)
        for index, seq in enumerate(own):
            places = np.concatenate(buffer.firsts) + index * spec.unroll
            sections = buffer.chunk_sections(layout, places, seq)
            yield Chunk(worker, seq, int(buffer.version[places].min()), sections)
