"""Which parts a dataset has, and which are missing or damaged.

A part exists once its Parquet file does. Its sidecar is written just before, and the manifest only now and
then, so a part that the manifest does not list yet is described by its sidecar.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from stepstream.datasets.format import statistics
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.journal import with_journals
from stepstream.datasets.format.manifest import (
    PART_NAME,
    Manifest,
    Origin,
    Part,
    damaged_manifest,
    part_name,
    read_manifest,
)
from stepstream.datasets.format.sidecar import FRESH, read_sidecar, sidecar_name
from stepstream.datasets.format.store import Location, Store, is_transient
from stepstream.errors import DatasetError
from stepstream_proto.spec import Spec
from stepstream_workers.cgroups import usable_cores

_SHOWN = 10
"""The most parts that one message names."""
_VERIFY_THREADS = 8


class Fault(NamedTuple):
    """A part that is missing or cannot be used, and why."""

    part: str
    message: str
    is_missing: bool = False


class Stretch(NamedTuple):
    """Parts of one worker with no gap between them: steps `start` to `stop - 1` of each of its lanes."""

    worker: int
    start: int
    stop: int
    parts: list[Part]

    def first_stacked(self, stored_depth: int, depth: int) -> int:
        """Its first step whose stack of `depth` frames has none from before the gap that it lacks."""
        gap = self.parts[0].gap
        return min(self.start + (max(0, depth - stored_depth) if gap and gap.in_episodes else 0), self.stop)


def how_to_repair(damaged: Sequence[str], origin: Origin) -> str:
    """Advice for an error message. `damaged` names the parts that are there, but cannot be used."""
    if origin != "collect":
        return "Only collected parts can be made again, so restore the files from a copy"
    if not damaged:
        return "`stepstream collect --resume` makes missing parts again"
    names = ", ".join(damaged[:_SHOWN]) + " and the others" * (len(damaged) > _SHOWN)
    return f"Delete {names}; `stepstream collect --resume` then makes what is missing"


def stored_sums(store: Store, parts: Iterable[Part]) -> statistics.Sums:
    """The sums of all the rows, from each worker's last sidecar. Empty if one predates sums."""
    last = {part.worker: part.name for part in sorted(parts, key=lambda part: part.name)}
    found = [read_sidecar(store, name).sums for name in last.values()]
    return statistics.joined(filter(None, found)) if all(found) else {}


def save_manifest(store: Store, manifest: Manifest, parts: Sequence[Part], *, complete: bool) -> None:
    """Writes the manifest with those parts, and with their statistics if the dataset is `complete`."""
    with store.writing():
        sums = stored_sums(store, parts) if complete else {}
        figures = statistics.describe(Columns(Spec.from_data(manifest.spec)), sums)
        plain = {
            column: {
                name: each.ravel().tolist() if each.ndim else each.item()
                for name, each in own._asdict().items()
            }
            for column, own in figures.items()
        }
        update = {"parts": tuple(parts), "complete": complete, "statistics": plain}
        if manifest.origin != "collect":
            update["chunks"] = max((part.stop for part in parts), default=1)
        manifest.model_copy(update=update).write(store)


class Catalog:
    """A dataset's parts, as the folder's listing shows them now. No Parquet file is opened.

    `known` are records that the caller has beside the manifest's, whose sidecars then need not be read.
    """

    def __init__(self, store: Store, manifest: Manifest, spec: Spec, known: Iterable[Part] = ()) -> None:
        self.store, self.manifest, self.spec = store, manifest, spec
        self.faults: list[Fault] = []
        self.by_worker: list[list[Part]] = [[] for _ in range(manifest.workers)]
        """Each worker's parts in order of seq, without those that have a fault."""
        sizes = store.sizes()
        records = {part.name: part for part in (*manifest.parts, *known)}
        for name in sorted({*records, *(n for n in sizes if n.endswith(".parquet") and n[0] not in "._")}):
            self._add_part(name, records.get(name), sizes)
        for worker in range(manifest.workers):
            self._check_chain(worker)

    @staticmethod
    def of(store: Store) -> Catalog:
        """The parts that are files in the folder, for its writer."""
        return Catalog(store, *read_manifest(store))

    @staticmethod
    def opened(location: Location) -> Catalog:
        """The parts that a reader gets, with those of a recording's journals. It writes and locks nothing."""
        manifest, spec = read_manifest(store := Store(location))
        return Catalog(with_journals(store) if manifest.origin == "record" else store, manifest, spec)

    @property
    def parts(self) -> list[Part]:
        return [part for parts in self.by_worker for part in parts]

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        """Its stretches, worker after worker. Only a recording's workers can have several."""
        runs: list[list[Part]] = []
        for parts in self.by_worker:
            for part in parts:
                if part.gap or part is parts[0]:
                    runs.append([])
                runs[-1].append(part)
        unroll = self.spec.unroll
        return [Stretch(run[0].worker, run[0].seq * unroll, run[-1].stop * unroll, run) for run in runs]

    @property
    def steps(self) -> int:
        return sum(part.chunks for part in self.parts) * self.spec.chunk_steps

    @property
    def complete(self) -> bool:
        if self.manifest.origin != "collect":
            return not self.faults and self.manifest.complete
        return not self.faults and all(
            parts and parts[-1].stop >= self.manifest.chunks for parts in self.by_worker
        )

    def raise_if_any(self, faults: list[Fault]) -> None:
        """Raises a DatasetError that names the faults, and says how to repair them."""
        if faults:
            lines = [fault.message for fault in faults[:_SHOWN]]
            lines += [f"and {len(faults) - _SHOWN} more"] * (len(faults) > _SHOWN)
            advice = how_to_repair(
                [fault.part for fault in faults if not fault.is_missing], self.manifest.origin
            )
            raise DatasetError(f"in {self.store.label}: {'; '.join(lines)}. {advice}")

    def verify(self) -> list[Fault]:
        """Every fault, after reading each file in full. Raises DatasetError if the manifest was edited."""
        with ThreadPoolExecutor(min(_VERIFY_THREADS, usable_cores())) as pool:
            found = zip(self.parts, pool.map(self._verify, self.parts), strict=True)
            return sorted([*self.faults, *(Fault(part.name, fault) for part, fault in found if fault)])

    def _verify(self, part: Part) -> str | None:
        """What is wrong with the part's two files, if anything."""
        try:
            sha256, sidecar = self.store.sha256(part.name), read_sidecar(self.store, part.name)
        except (DatasetError, OSError) as error:
            if is_transient(error):
                raise
            return f"{part.name} cannot be read: {error}" if isinstance(error, OSError) else str(error)
        if sha256 not in (part.sha256, sidecar.part.sha256):
            return f"{part.name} is damaged: its checksum does not match"
        if sha256 != sidecar.part.sha256:
            return f"{sidecar_name(part.name)} is not the file that was written beside {part.name}"
        # The two files agree with each other, so any difference from here on is the manifest's fault.
        spec, columns = self.spec, Columns(self.spec)
        if part.model_dump_json() != sidecar.part.model_dump_json():  # as text, in which NaN equals NaN
            raise damaged_manifest(self.store, f"its record of {part.name} is not that of the part's sidecar")
        opening = [((spec.envs, spec.depth, *obs.spec.shape), obs.spec.dtype) for obs in columns.obs]
        if [(frames.shape, frames.dtype) for frames in sidecar.opening] != opening:
            raise damaged_manifest(self.store, f"its envs, n_frames or frame are not those of {part.name}")
        if what := self.store.reading(part.name, lambda file: self._mismatch(part, columns, file)):
            raise damaged_manifest(self.store, f"its {what} not fit {part.name}")
        return None

    def _mismatch(self, part: Part, columns: Columns, source: pa.NativeFile) -> str | None:
        """The setting of the manifest that the Parquet file contradicts, if there is one."""
        file, spec = pq.ParquetFile(source), self.spec
        found, wanted = ([(f, f.metadata or None) for f in s] for s in (file.schema_arrow, columns.schema))
        if found != wanted:
            return "columns do"
        if file.metadata.num_rows != part.chunks * spec.chunk_steps:
            return "unroll does"
        names = columns.episode, columns.lane
        table = file.read_row_group(file.num_row_groups - 1, [c.name for c in names], use_threads=False)
        episode, lane = (column.from_arrow(table, len(table)) for column in names)
        if (episode % (self.manifest.workers * spec.envs) != lane).any():
            return "count of workers does"
        return None

    def _add_part(self, name: str, part: Part | None, sizes: dict[str, int]) -> None:
        """Lists the part under its worker, or as a fault. `part` is its record, if one is known."""
        if name not in sizes:
            self.faults.append(Fault(name, f"{name} is missing", is_missing=True))
            return
        try:
            match = PART_NAME.fullmatch(name)
            if match is None or int(match[1]) >= self.manifest.workers:
                raise DatasetError(f"{name} is not a part of this dataset, and would be read as one")
            if part is None or sidecar_name(name) not in sizes:
                part = read_sidecar(self.store, name).part
            if sizes[name] != part.nbytes:
                raise DatasetError(f"{name} is damaged: it has {sizes[name]:,} bytes, not {part.nbytes:,}")
        except DatasetError as error:
            self.faults.append(Fault(name, str(error)))
        else:
            self.by_worker[part.worker].append(part)

    def _check_chain(self, worker: int) -> None:
        """Finds gaps between a worker's parts, and parts that do not start from the state before them."""
        named = {fault.part for fault in self.faults}
        stop, closes, before = 0, FRESH, "the lanes' start"
        for part in self.by_worker[worker]:
            follows = part.gap.after if part.gap else part.seq
            if follows > stop:
                if (name := part_name(worker, stop)) not in named:
                    self.faults.append(Fault(name, f"{name} is missing", is_missing=True))
            elif (follows, part.opens) != (stop, closes):
                self.faults.append(Fault(part.name, f"{part.name} does not carry on from {before}"))
            stop, closes, before = part.stop, part.closes, part.name
