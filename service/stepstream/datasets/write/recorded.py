"""The chunks that a recording already holds, which a worker that went back to a checkpoint may make again."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from stepstream.datasets.format.catalog import Catalog, Stretch
from stepstream.datasets.format.parts import Series
from stepstream.datasets.format.sidecar import read_sidecar
from stepstream.datasets.read.groups import RowGroupReader
from stepstream.errors import DatasetError
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import RANK_SHIFT


class Recorded:
    """One worker's stretches, as they are now. It keeps two row groups in memory.

    Each earlier resume may have left a stretch of its own from the same checkpoint, so several can have a
    chunk for one of the service's seqs.
    """

    def __init__(self, series: Series) -> None:
        catalog, self._layout = Catalog.of(series.store), series.layout
        self._reader = RowGroupReader(catalog)
        self._stretches: list[tuple[range, Stretch]] = []
        """Those that may still match, each with the service's seqs that it has."""
        for stretch in catalog.stretches:
            if stretch.worker == series.worker:
                stop = read_sidecar(series.store, stretch.parts[-1].name).resume.seq
                self._stretches.append((range(stop - sum(p.chunks for p in stretch.parts), stop), stretch))
        self.stop = max((seqs.stop for seqs, _ in self._stretches), default=0)
        """The furthest that any service came."""

    def holds(self, chunk: Chunk) -> bool:
        """Whether its steps are recorded, under any policy version. Ask of each chunk in turn."""
        self._stretches = [
            (seqs, stretch)
            for seqs, stretch in self._stretches
            if chunk.seq < seqs.start
            or (chunk.seq in seqs and self._is_at(chunk, stretch, chunk.seq - seqs.start))
        ]
        return any(chunk.seq in seqs for seqs, _ in self._stretches)

    def _is_at(self, chunk: Chunk, stretch: Stretch, index: int) -> bool:
        """Whether the stretch's chunk at `index` has the same steps, bit for bit."""
        layout, depth = self._layout, self._layout.spec.depth
        steps = layout.steps.read(chunk.sections)
        results = steps.marks % (1 << RANK_SHIFT), steps.reward, steps.act, steps.info, steps.extras
        made = [
            *(leaf[:, depth - 1 : -1].swapaxes(0, 1) for leaf in tree.leaves(results)),
            *(leaf[:, depth:].swapaxes(0, 1) for leaf in tree.leaves(steps.frame)),
            *tree.leaves(layout.ends.read(chunk.sections).frame),
        ]
        try:
            stored = zip(*self._pieces(stretch, stretch.start + index * layout.spec.unroll), strict=True)
        except DatasetError:  # what cannot be read is as well recorded again
            return False
        return all(a.tobytes() == np.concatenate(b).tobytes() for a, b in zip(made, stored, strict=True))

    def _pieces(self, stretch: Stretch, start: int) -> Iterator[list[Array]]:
        """Each row group's share of the chunk that begins at step `start`, in order of step and then lane."""
        stop = start + self._layout.spec.unroll
        for group in self._reader.between(stretch, start, stop):
            at = np.s_[:, max(0, start - group.start) : stop - group.start]
            ends = group.end_rows[at].T[group.ended[at].T]
            by_lane = group.marks, group.reward, *group.values, *group.seen_next
            yield [*(leaf[at].swapaxes(0, 1) for leaf in by_lane), *(leaf[ends] for leaf in group.finals)]
