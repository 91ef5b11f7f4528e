"""One worker of a collection: a plain object, which runs the unroll and feeds the writer."""

from __future__ import annotations

import hashlib
import importlib.metadata
import platform
import sys
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple

from stepstream.datasets.manifest import Part
from stepstream.datasets.sidecar import read_sidecar
from stepstream.datasets.store import Store
from stepstream.datasets.writer import Stretch, Writer
from stepstream_proto.params import encode_params
from stepstream_workers.ids import SUITES

if TYPE_CHECKING:
    from stepstream_workers.unroll import Unroll


class Built(NamedTuple):
    """What a worker's environment and policy turned out to be."""

    spec: dict[str, Any]
    weights_sha256: str
    env_params_sha256: str
    libraries: dict[str, str]
    device: str


class Report(NamedTuple):
    """Since the last one."""

    chunks: int
    nbytes: int
    committed: list[Part]
    is_done: bool


class Collector:
    """`begin`, then `advance` until it reports that it is done."""

    def __init__(self, unroll: Unroll, store: Store, part_steps: int | None, device: str = "cpu") -> None:
        self._unroll, self._store, self._part_steps = unroll, store, part_steps
        self._device = device
        self._work: Generator[Report, None, None] | None = None

    def built(self) -> Built:
        rules = self._unroll.rules
        return Built(
            rules.spec.to_data(), _hash(rules.weights), _hash(rules.env_params), _libraries(), self._device
        )

    def begin(self, stretches: list[Stretch]) -> None:
        self.close()
        self._unroll.compile()
        self._work = (report for stretch in stretches for report in self._collect(stretch))

    def advance(self, seconds: float) -> Report:
        """Works for about that long, and for one chunk at least. The next chunk is under way on return."""
        assert self._work is not None
        deadline, chunks, nbytes, committed = time.monotonic() + seconds, 0, 0, []
        for report in self._work:
            chunks, nbytes = chunks + report.chunks, nbytes + report.nbytes
            committed += report.committed
            if time.monotonic() >= deadline:
                return Report(chunks, nbytes, committed, is_done=False)
        return Report(chunks, nbytes, committed, is_done=True)

    def close(self) -> None:
        if self._work is not None:
            self._work.close()
            self._work = None

    def _collect(self, stretch: Stretch) -> Generator[Report, None, None]:
        unroll = self._unroll
        before = None if stretch.after is None else read_sidecar(self._store, stretch.after)
        if before is None:
            unroll.start()
        else:
            unroll.resume(before.resume)
        writer = Writer(
            self._store,
            unroll.layout,
            stretch,
            before,
            worker=unroll.worker,
            workers=unroll.job.workers,
            part_steps=self._part_steps,
            device=self._device,
        )
        try:
            reported, pending = 0, unroll.dispatch()
            for seq in range(stretch.seq, stretch.stop):
                current, is_last = pending, seq + 1 == stretch.stop
                if not is_last:
                    pending = unroll.dispatch()
                writer.add(unroll.fetch(current))
                if is_last:
                    writer.finish()
                committed = [writer.committed.popleft() for _ in range(len(writer.committed))]
                nbytes = writer.nbytes
                yield Report(1, nbytes - reported, committed, is_done=False)
                reported = nbytes
        finally:
            writer.close()


def _hash(params: Any) -> str:
    return hashlib.sha256(encode_params(params).data).hexdigest()


def _libraries() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("stepstream", "jax", "jaxlib", "numpy", "pyarrow", "ray", *SUITES):
        if name in sys.modules:
            try:
                versions[name] = str(
                    getattr(sys.modules[name], "__version__", None) or importlib.metadata.version(name)
                )
            except importlib.metadata.PackageNotFoundError:
                versions[name] = "unknown"
    return versions
