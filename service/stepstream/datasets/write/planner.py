"""Planning a dataset that is being written: which parts exist, and what each worker has left to make."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence

from stepstream.datasets.format.catalog import Catalog, save_manifest
from stepstream.datasets.format.manifest import Built, Manifest, Part
from stepstream.datasets.format.store import Store
from stepstream.datasets.write.assignments import Assignment, ChunkRange, SinkReport
from stepstream.datasets.write.resuming import check_built
from stepstream.errors import ConfigError
from stepstream_proto.spec import Spec


class Planner:
    """The driver's record of a dataset's parts. `chunks` is how many each worker is to make in all."""

    def __init__(self, store: Store, manifest: Manifest, chunks: int, parts: Sequence[Part] = ()) -> None:
        self._store, self.spec = store, Spec.from_data(manifest.spec)
        if (reached := max((part.stop for part in (*parts, *manifest.parts)), default=0)) > chunks:
            raise ConfigError(
                f"{store.label} has already gone past the steps asked for, and a dataset is never "
                f"cut; give --steps={reached * manifest.workers * self.spec.chunk_steps:_} or more"
            )
        self.manifest = manifest.model_copy(update={"chunks": chunks, "parts": ()})
        self.total = manifest.workers * chunks * self.spec.chunk_steps
        self.chunks_made = 0
        """The chunks that this run's processes have made so far, those that died included."""
        self._parts = [
            {part.seq: part for part in parts if part.worker == w} for w in range(manifest.workers)
        ]
        """Each worker's parts, by seq."""
        self._at_start: dict[int, tuple[int, int]] = {}
        """The chunks and bytes in a worker's parts when its process got its assignment."""
        self._written = [_sizes(own.values()) for own in self._parts]
        """The chunks and bytes that each worker has written, with its unfinished part."""

    @property
    def parts(self) -> list[Part]:
        return [own[seq] for own in self._parts for seq in sorted(own)]

    @property
    def steps(self) -> int:
        return sum(chunks for chunks, _ in self._written) * self.spec.chunk_steps

    @property
    def nbytes(self) -> int:
        return sum(nbytes for _, nbytes in self._written)

    @property
    def is_complete(self) -> bool:
        return not self.unfinished()

    def unfinished(self) -> list[int]:
        """The workers that have chunks left to commit."""
        return [w for w, own in enumerate(self._parts) if _sizes(own.values())[0] < self.manifest.chunks]

    def assign(self, worker: int, built: Built) -> Assignment:
        """A new process's work: the gaps between the worker's parts, and what follows the last.

        Raises:
            ConfigError: if the process has built something else than the dataset has.
        """
        check_built(self.manifest, built, self._store.label)
        own = self._parts[worker]
        if worker in self._at_start:  # its last process may have committed a part that it never reported
            self._store.remove_drafts(str(worker))
            found = Catalog(self._store, self.manifest, self.spec, self.parts)
            own |= {part.seq: part for part in found.by_worker[worker]}
        self._at_start[worker] = self._written[worker] = _sizes(own.values())
        ranges, seq, after = [], 0, None
        for _, part in sorted(own.items()):
            ranges.append(ChunkRange(seq, part.seq, after, part.opens))
            seq, after = part.stop, part.name
        ranges.append(ChunkRange(seq, self.manifest.chunks, after))
        return Assignment([chunks for chunks in ranges if chunks.seq < chunks.stop])

    def record(self, worker: int, report: SinkReport) -> None:
        """Takes in a report from the worker's process that last got an assignment."""
        chunks, nbytes = self._at_start[worker]
        self.chunks_made += chunks + report.chunks - self._written[worker][0]
        self._written[worker] = chunks + report.chunks, nbytes + report.nbytes
        self._parts[worker] |= {part.seq: part for part in report.parts}

    def save(self) -> None:
        """Writes the manifest. Raises ConfigError if another job has begun in a folder that has no lock."""
        if self._store.marker and not self._store.has(self._store.marker):
            raise ConfigError(
                f"another collection has begun to write to {self._store.label}, so this one stops"
            )
        save_manifest(self._store, self.manifest, parts := self.parts, complete=self.is_complete)
        self.saved_at, self.saved_parts = time.monotonic(), len(parts)


def _sizes(parts: Collection[Part]) -> tuple[int, int]:
    return sum(part.chunks for part in parts), sum(part.nbytes for part in parts)
