"""A dataset's transitions by index, for PyTorch's DataLoader and Grain, and in pieces, for Ray Data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, SupportsIndex

import numpy as np

from stepstream.datasets.read.loader import Load, load_segments
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.shuffle import Rows, Shuffle, ShuffleOptions
from stepstream.datasets.read.step_buffer import place_bytes
from stepstream.replay.sampling.blocks import BlockType
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.like import observations_like
from stepstream_proto.records import Transition
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    import ray.data

_PIECE_BYTES = 64 << 20
"""The `buffer_bytes` for which pieces are cut. It is fixed, since it decides what an index means."""
_BLOCK_BYTES = 16 << 20


class Transitions:
    """One n-step Transition for each step, in a fixed order. It pickles, and threads may share it.

    A row is read with its *piece*, a row group or a few. The last `buffer_bytes` of those are kept.
    """

    def __init__(self, members: Sequence[Member], rows: Rows, buffer_bytes: int, like: Tree = None) -> None:
        observations_like(like, rows.spec)  # so that a wrong one is refused now
        self._rows, self._like, self._room = rows, like, buffer_bytes // place_bytes(rows.spec)
        self._labels = [member.label for member in members]
        shuffles = (
            Shuffle(member, rows, ShuffleOptions(0, (0, 1), False, _PIECE_BYTES)) for member in members
        )
        self._pieces = [(shuffle, segment) for shuffle in shuffles for segment in shuffle.segments]
        self._firsts = np.cumsum([0, *(len(segment.chosen) for _, segment in self._pieces)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __repr__(self) -> str:
        spec, (n_step, *_), gamma, _ = self._rows
        return f"Transitions({self._labels}, {n_step=}, {gamma=}, obs={spec.obs})"

    def __getitem__(self, index: SupportsIndex) -> Transition:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Transition]:
        """A DataLoader asks for a whole batch with this."""
        leaves, structure = tree.flatten(self._take(np.array([*map(operator.index, indices)], np.int64)))
        build, convert = structure.builder(), observations_like(self._like, self._rows.spec)
        return [convert(build(iter(row))) for row in zip(*leaves, strict=True)]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_load", "_kind")}

    @property
    def n_pieces(self) -> int:
        return len(self._pieces)

    def to_ray(self) -> ray.data.Dataset:
        """The rows as a Ray Dataset. Each piece is read by a task, so each node must reach the files."""
        import ray.data

        def read(batch: dict[str, Array]) -> Iterator[dict[str, Array]]:
            for piece in batch["id"].tolist():
                yield from self.columns(piece)

        pieces = ray.data.range(self.n_pieces, override_num_blocks=max(1, self.n_pieces))
        return pieces.map_batches(read, batch_size=None)

    def columns(self, piece: int) -> Iterator[dict[str, Array]]:
        """A piece's rows, some at a time, with an array for each leaf, such as `next_obs.position`."""
        shuffle, segment = self._pieces[piece]
        load, kind = load_segments(shuffle, [segment]), self._kind
        step = max(1, _BLOCK_BYTES // kind.row_bytes)
        for places in np.split(load.places, range(step, len(load.places), step)):
            load.read(block := kind.block(len(places)), np.arange(block.n), places)
            yield {".".join(path): leaf for path, leaf in tree.items(block.finish().record) if leaf.size}

    def _take(self, indices: Array) -> Transition:
        if (outside := indices[(indices < -len(self)) | (indices >= len(self))]).size:
            raise IndexError(f"index {outside[0]} is outside the dataset's {len(self):,} transitions")
        indices = indices % max(1, len(self))
        block, pieces = self._kind.block(len(indices)), np.searchsorted(self._firsts, indices, "right") - 1
        for piece in np.unique(pieces).tolist():
            at, load = np.flatnonzero(pieces == piece), self._load(piece)
            load.read(block, at, load.places[indices[at] - self._firsts[piece]])
        record: Transition = block.finish().record
        return record

    @functools.cached_property
    def _kind(self) -> BlockType:
        return self._rows.block_type()

    @functools.cached_property
    def _load(self) -> Callable[[int], Load]:
        """Gives a piece by its index, and keeps as many of the last as `buffer_bytes` holds."""
        pieces, kept = self._pieces, max(1, self.n_pieces * self._room // max(1, len(self)))
        return functools.lru_cache(kept)(lambda index: load_segments(pieces[index][0], [pieces[index][1]]))
