"""A journal: the chunks of a recording's next part, appended as they are made.

A Parquet file is unreadable until it is finished, so a recording worker first writes each chunk here, where
it outlives the process. A full journal is then *committed*: made into a part, and deleted. One that a dead
worker left is committed in the same way, by the next writer. A reader makes the same parts, but in its own
memory, so it changes nothing in the folder and needs no lock.

    entry = length u64 | padding | a checksummed file (`stepstream_proto.files`) | padding

The first entry is the header, and each of the others is a chunk. One that is cut short ends the journal. One
that is damaged is left out, which leaves a gap, and the journal is then kept under another name.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from stepstream.datasets.format.manifest import PART_NAME, Gap
from stepstream.datasets.format.parts import PartWriter, Series, opening_of
from stepstream.datasets.format.sidecar import NO_STATE, Sidecar, read_sidecar
from stepstream.datasets.format.store import Overlay, Store
from stepstream.errors import DatasetError
from stepstream.support.logs import log
from stepstream_proto.chunk import Chunk, ResumeState
from stepstream_proto.codec import ALIGNMENT, Array, DecodeError, aligned
from stepstream_proto.files import TrailerFormat, VersionError
from stepstream_proto.layout import AGE_SHIFT, MAX_AGE, Layout
from stepstream_proto.spec import Spec

JOURNAL_NAME = re.compile(r"_journal-(\d{5})-(\d{10})")
_ENTRY = TrailerFormat("journal_version", 1)


class Header(NamedTuple):
    """What it takes to make a part of a journal, with no service at hand."""

    spec: dict[str, object]
    workers: int
    device: str
    offset: int
    """What is added to a chunk's seq in the service, to give its seq in the dataset."""
    opens: str | None
    """The `state_mark` before its first chunk. None if the lanes began afresh there."""


def state_mark(state: ResumeState | None) -> str | None:
    """Tells whether a worker carries on from the state that a chunk left. It is quick, and no signature."""
    return None if state is None else f"{state.seq} {zlib.crc32(np.ascontiguousarray(state.data).data):08x}"


class Journal:
    """A new journal, for the worker's chunks from the service's `seq` on."""

    def __init__(self, store: Store, worker: int, seq: int, header: Header) -> None:
        self.name, self.seqs = f"_journal-{worker:05d}-{seq + header.offset:010d}", range(seq, seq)
        self.opened_at = time.monotonic()
        self._file = open(store.path(self.name), "xb")  # noqa: SIM115
        self._write(header._asdict())

    def append(self, chunk: Chunk, closes: str | None) -> None:
        """Adds the next chunk and the `state_mark` after it, which outlive the process, not its machine."""
        self.seqs = range(self.seqs.start, chunk.seq + 1)
        self._write({"chunk": vars(chunk) | {"resume": None}, "closes": closes})

    def close(self) -> None:
        self._file.close()

    def _write(self, content: Mapping[str, object]) -> None:
        pieces = list(_ENTRY.encode(content))
        size = sum(map(len, pieces))
        head = size.to_bytes(8, "little").ljust(ALIGNMENT, b"\0")
        self._file.writelines([head, *pieces, bytes(aligned(size) - size)])
        self._file.flush()


def journals_of(store: Store) -> list[str]:
    """The names of the folder's journals: worker after worker, and each worker's oldest first."""
    return [name for name in store.names() if JOURNAL_NAME.fullmatch(name)]


def with_journals(store: Store) -> Store:
    """The folder as it would be with its journals committed. Their parts are only in memory."""
    journals = []
    for name in journals_of(store):
        with contextlib.suppress(FileNotFoundError):  # its worker has just made a part of it
            journals.append((name, np.frombuffer(store.read(name), np.uint8)))
    overlay = Overlay(store.location)  # listed only now, so that it has those parts
    while journals:
        name, data = journals.pop(0)
        Committer(overlay, int(name.split("-")[1])).write_parts(name, data)
    return overlay


class Committer:
    """Makes one worker's journals into parts, in order."""

    def __init__(self, store: Store, worker: int) -> None:
        self._store, self._worker = store, worker
        names = [
            name for name in store.names() if (found := PART_NAME.fullmatch(name)) and int(found[1]) == worker
        ]
        self.last: Sidecar | None = read_sidecar(store, names[-1]) if names else None
        """The sidecar of the worker's newest part. Its `resume.seq` is the service's seq after it."""

    def commit_all(self, before: int | None = None) -> None:
        """Commits the journals that are left over, without the service's chunks from `before` on."""
        self._store.remove_drafts(str(self._worker))
        for name in journals_of(self._store):
            if name.startswith(f"_journal-{self._worker:05d}-"):
                self.commit(name, before)

    def commit(self, name: str, before: int | None = None) -> None:
        """Makes parts of the journal, and deletes it. One that is damaged is kept, as `*.damaged`."""
        path = self._store.path(name)
        data = (
            np.memmap(path, np.uint8, "r").view(np.ndarray)
            if os.path.getsize(path)
            else np.empty(0, np.uint8)
        )
        if self.write_parts(name, data, before):
            self._store.remove(name)
        else:
            self._store.rename(name, f"{name}.damaged")

    def write_parts(self, name: str, data: Array, before: int | None = None) -> bool:
        """Writes a part for each run of chunks in a journal's bytes. Returns whether all were sound."""
        first, *entries = [*_entries(self._store.path(name), data)] or [{}]
        if first:
            header = Header(*(first[field] for field in Header._fields))
            layout, stop = Layout(Spec.from_data(header.spec)), self.last.part.stop if self.last else 0
            chunks = (
                (Chunk.from_fields(entry["chunk"], layout), entry["closes"]) for entry in entries if entry
            )
            # Those before `stop` are in a part already, if its writer died before it deleted the journal.
            wanted = [
                (dataclasses.replace(chunk, seq=chunk.seq + header.offset), closes)
                for chunk, closes in chunks
                if chunk.seq + header.offset >= stop and (before is None or chunk.seq < before)
            ]
            for _, run in itertools.groupby(enumerate(wanted), lambda each: each[1][0].seq - each[0]):
                consecutive = (entry for _, entry in run)
                self.last = self._write_part(header, layout, *map(list, zip(*consecutive, strict=True)))
        if is_damaged := None in (first, *entries):
            log.warning("%s has chunks that fail their checksums, and are left out", self._store.path(name))
        return not is_damaged

    def _write_part(self, header: Header, layout: Layout, chunks: list[Chunk], marks: list[str]) -> Sidecar:
        last, first, spec = self.last, chunks[0], layout.spec
        stop, served = (last.part.stop, last.resume.seq) if last else (0, 0)
        ages = layout.steps.columns.marks.read(first.sections)[:, spec.depth - 1] >> AGE_SHIFT & MAX_AGE
        began, gap = first.seq * spec.unroll - ages.astype(np.int64), None
        if last and (first.seq, header.opens) == (stop, last.part.closes):
            began = last.began
        elif first.seq:
            # A new offset is that of a service that went back, which skipped nothing.
            lost = first.seq - stop if header.offset == stop - served else 0
            gap = Gap(after=stop, lost=lost, in_episodes=bool(ages.any()))
        series = Series(self._store, layout, self._worker, header.workers, header.device)
        part = PartWriter(series, first.seq, opening_of(layout, first), began)
        with part.file.discarded_on_error():
            for chunk in chunks:
                part.add_chunk(chunk)
        resume = ResumeState(chunks[-1].seq + 1 - header.offset, chunks[-1].policy_version, 0, NO_STATE)
        return part.commit(last, resume, marks[-1], gap)


def _entries(path: str, data: Array) -> Iterator[dict[str, Any] | None]:
    """The journal's whole entries, with arrays as views of `data`. One that is damaged is None."""
    at = 0
    while (start := at + ALIGNMENT) < len(data):
        size = int.from_bytes(data[at : at + 8].tobytes(), "little")
        if not 0 < size <= len(data) - start:  # as a writer that died, or its machine, leaves the end
            yield from [None] * bool(data[at + 8 : start].any())
            return
        try:
            yield _ENTRY.decode(data[start : start + size])
        except VersionError as error:
            raise DatasetError(f"cannot read {path}: {error}; upgrade stepstream") from None
        except DecodeError:
            yield None
        at = start + aligned(size)
