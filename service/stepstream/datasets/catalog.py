"""Which parts a dataset has, and which are missing or damaged.

A part exists once its Parquet file does. Its sidecar is written just before, and the manifest only now and
then, so a part that the manifest does not list yet is described by its sidecar.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from stepstream.datasets.manifest import PART_NAME, Manifest, Part, part_name, read_manifest
from stepstream.datasets.sidecar import FRESH, read_sidecar, sidecar_name
from stepstream.datasets.store import Store
from stepstream.errors import DatasetError
from stepstream_proto.spec import Spec

_SHOWN = 10


class Fault(NamedTuple):
    part: str
    message: str
    is_missing: bool = False


def how_to_repair(damaged: Sequence[str]) -> str:
    """`damaged` names the parts that are there, but cannot be used."""
    if not damaged:
        return "`stepstream collect --resume` makes missing parts again"
    names = ", ".join(damaged[:_SHOWN]) + " and the others" * (len(damaged) > _SHOWN)
    return f"Delete {names}; `stepstream collect --resume` then makes what is missing"


class Catalog:
    """A look at the folder's listing: no part is read. `known` spares reading the sidecars of those parts."""

    def __init__(self, store: Store, manifest: Manifest, spec: Spec, known: Iterable[Part] = ()) -> None:
        self.store, self.manifest, self.spec = store, manifest, spec
        self.faults: list[Fault] = []
        self.by_worker: list[list[Part]] = [[] for _ in range(manifest.workers)]
        """In order of seq, without those that have a fault."""
        sizes = store.sizes()
        records = {part.name: part for part in (*manifest.parts, *known)}
        for name in sorted({*records, *(n for n in sizes if n.endswith(".parquet") and n[0] not in "._")}):
            self._admit(name, records.get(name), sizes)
        for worker in range(manifest.workers):
            self._check_chain(worker)

    @staticmethod
    def of(store: Store) -> Catalog:
        return Catalog(store, *read_manifest(store))

    @property
    def parts(self) -> list[Part]:
        return [part for parts in self.by_worker for part in parts]

    @property
    def steps(self) -> int:
        return sum(part.chunks for part in self.parts) * self.spec.chunk_steps

    @property
    def complete(self) -> bool:
        return not self.faults and all(
            parts and parts[-1].stop >= self.manifest.chunks for parts in self.by_worker
        )

    def refuse(self, faults: list[Fault]) -> None:
        if faults:
            lines = [fault.message for fault in faults[:_SHOWN]]
            lines += [f"and {len(faults) - _SHOWN} more"] * (len(faults) > _SHOWN)
            advice = how_to_repair([fault.part for fault in faults if not fault.is_missing])
            raise DatasetError(f"in {self.store.label}: {'; '.join(lines)}. {advice}")

    def verify(self, report: Callable[[int], None] = lambda nbytes: None) -> list[Fault]:
        """Every fault, after reading each file in full."""
        found = list(self.faults)
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for part, fault in zip(self.parts, pool.map(self._verify, self.parts), strict=True):
                found += [Fault(part.name, fault)] if fault else []
                report(part.nbytes)
        return sorted(found)

    def _verify(self, part: Part) -> str | None:
        try:
            if self.store.sha256(part.name) != part.sha256:
                return f"{part.name} is damaged: its checksum does not match"
            beside = read_sidecar(self.store, part.name).part
        except DatasetError as error:
            return str(error)
        except OSError as error:
            return f"{part.name} cannot be read: {error}"
        if (beside.sha256, beside.closes) != (part.sha256, part.closes):
            return f"{sidecar_name(part.name)} is not the file that was written beside {part.name}"
        return None

    def _admit(self, name: str, part: Part | None, sizes: dict[str, int]) -> None:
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
        named = {fault.part for fault in self.faults}
        stop, closes, before = 0, FRESH, "the lanes' start"
        for part in self.by_worker[worker]:
            if part.seq > stop:
                if (name := part_name(worker, stop)) not in named:
                    self.faults.append(Fault(name, f"{name} is missing", is_missing=True))
            elif (part.seq, part.opens) != (stop, closes):
                self.faults.append(Fault(part.name, f"{part.name} does not carry on from {before}"))
            stop, closes, before = part.stop, part.closes, part.name
