"""What a dataset's driver and its workers tell each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stepstream.datasets.format.manifest import Built, Part


class Destination(NamedTuple):
    """Where a collection or a recording goes."""

    location: str
    marker: str
    """A file that the driver has put there, and that every worker must be able to see."""
    part_steps: int | None


class RecordingSetup(NamedTuple):
    """Where a service records, and what its manifest says of how."""

    destination: Destination
    config: dict[str, object]
    settings: dict[str, object]
    seed: int
    """The workers' seed. It is the config's, unless that would repeat steps that the recording has."""


class ChunkRange(NamedTuple):
    """Chunks `seq` to `stop - 1` of one worker, all still to be written."""

    seq: int
    stop: int
    after: str | None = None
    """The name of the part that ends at `seq`, if there is one."""
    must_close: str | None = None
    """If the chunks fill a gap: the hash of the state that the part after the gap starts from."""


class Assignment(NamedTuple):
    """What one process of a worker is to write."""

    ranges: Sequence[ChunkRange]
    parts_known: int = 0
    """How many of its parts it need not report again."""


class SinkReport(NamedTuple):
    """What one process of a worker has written. Receiving it twice, or missing one, is harmless."""

    built: Built
    chunks: int
    nbytes: int
    """Both count an unfinished part."""
    n_parts: int
    parts: tuple[Part, ...]
    """The last of those `n_parts`."""
