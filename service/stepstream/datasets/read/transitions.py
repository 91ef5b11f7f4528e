"""A dataset's transitions by index, for PyTorch's DataLoader and Grain, and in pieces, for Ray Data."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, SupportsIndex

import numpy as np

from stepstream.datasets.read.loader import load_segments
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.shuffle import Shuffle, ShuffleOptions
from stepstream.datasets.read.step_buffer import Rows, place_bytes
from stepstream.replay.sampling.blocks import Block
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.like import observations_like
from stepstream_proto.records import Transition
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    import ray.data

Index = SupportsIndex | Sequence[SupportsIndex] | Array

_FIRST = np.zeros(1, np.int64)
_PIECE_BYTES = 64 << 20
"""The `buffer_bytes` for which pieces are cut. It is fixed, since it decides what an index means."""
_BLOCK_BYTES = 16 << 20


class Transitions:
    """One n-step Transition for each step, in a fixed order. It pickles, and threads may share it.

    A row is read with its *piece*, a row group or a few. The last `buffer_bytes` of those are kept.
    A gather costs far more than one row's bytes, so if all rows fit `buffer_bytes` with their stacks, a
    single index has its whole piece gathered, once.
    """

    def __init__(self, members: Sequence[Member], rows: Rows, buffer_bytes: int, like: Tree = None) -> None:
        self._arguments = members, rows, buffer_bytes, like
        self._convert: Callable[[Transition], Transition] = observations_like(like, rows.spec)
        self._kind, options = rows.block_type(), ShuffleOptions(0, (0, 1), False, _PIECE_BYTES)
        shuffles = (Shuffle(member, rows, options) for member in members)
        self._pieces = pieces = [(shuffle, [segment]) for shuffle in shuffles for segment in shuffle.segments]
        self._firsts = [0, *itertools.accumulate(len(segment.chosen) for _, (segment,) in pieces)]
        kept = max(1, len(pieces) * (buffer_bytes // place_bytes(rows.spec)) // max(1, len(self)))
        self._load = functools.lru_cache(kept)(lambda piece: load_segments(*pieces[piece]))
        self._is_small = len(self) * self._kind.row_bytes <= buffer_bytes
        self._gathered: dict[int, list[Array]] = {}
        """By piece, the leaves of all its rows."""

    def __reduce__(self) -> tuple[type[Transitions], tuple[object, ...]]:
        return Transitions, self._arguments

    def __len__(self) -> int:
        return self._firsts[-1]

    def __repr__(self) -> str:
        members, (spec, (n_step, *_), gamma, _), *_ = self._arguments
        return f"Transitions({[member.label for member in members]}, {n_step=}, {gamma=}, obs={spec.obs})"

    def __getitem__(self, index: Index) -> Transition:
        """One row; or for a list or an array of indices, a batch of them, which is far quicker a row."""
        try:
            place, firsts = operator.index(index), self._firsts  # type: ignore[arg-type]
        except TypeError:
            return self._convert(self._kind.record(self._take(index)))
        if not -firsts[-1] <= place < firsts[-1]:
            raise self._outside(place)
        piece = bisect.bisect_right(firsts, place := place % firsts[-1]) - 1
        row = place - firsts[piece]
        if self._is_small:
            columns = self._gathered.get(piece) or self._gather(piece)
            leaves = [column[row].copy() if column.ndim > 1 else column[row] for column in columns]
        else:
            load = self._load(piece)
            load.read(block := self._kind.block(1), _FIRST, load.places[row : row + 1])
            leaves = [leaf[0] for leaf in block.finish().leaves]
        return self._convert(self._kind.record(leaves))

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Transition]:
        """A DataLoader asks for a whole batch with this."""
        rows = self._kind.structure.rows(iter(self._take(indices)), len(indices))
        return [*map(self._convert, rows)]

    def to_ray(self) -> ray.data.Dataset:
        """The rows as a Ray Dataset. Each piece is read by a task, so each node must reach the files."""
        import ray.data

        def read(batch: dict[str, Array]) -> Iterator[dict[str, Array]]:
            for block in itertools.chain.from_iterable(map(self._blocks, batch["id"].tolist())):
                yield {".".join(path): leaf for path, leaf in tree.items(block.record) if leaf.size}

        pieces = ray.data.range(len(self._pieces), override_num_blocks=max(1, len(self._pieces)))
        return pieces.map_batches(read, batch_size=None)

    def _blocks(self, piece: int) -> Iterator[Block]:
        """A piece's rows, some at a time."""
        load, step = load_segments(*self._pieces[piece]), max(1, _BLOCK_BYTES // self._kind.row_bytes)
        for places in np.split(load.places, range(step, len(load.places), step)):
            load.read(block := self._kind.block(len(places)), np.arange(block.n), places)
            yield block.finish()

    def _take(self, given: object) -> list[Array]:
        """The leaves of a batch of those rows."""
        indices = np.asarray(given)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(f"an index must be an integer, or a list of integers; not {reprlib.repr(given)}")
        if (outside := indices[(indices < -len(self)) | (indices >= len(self))]).size:
            raise self._outside(outside[0])
        indices = indices.astype(np.int64) % max(1, len(self))
        block, pieces = self._kind.block(len(indices)), np.searchsorted(self._firsts, indices, "right") - 1
        for piece in np.unique(pieces).tolist():
            at, load = np.flatnonzero(pieces == piece), self._load(piece)
            load.read(block, at, load.places[indices[at] - self._firsts[piece]])
        return block.finish().leaves

    def _gather(self, piece: int) -> list[Array]:
        """Gathers a piece into one table, where a row's values lie side by side, and keeps its columns."""
        fields = [("", leaf.dtype, leaf.shape[1:]) for leaf in self._kind.block(0).leaves]
        table = np.empty(self._firsts[piece + 1] - self._firsts[piece], np.dtype(fields, align=True))
        columns, start = [table[name] for name in table.dtype.names or ()], 0
        for block in self._blocks(piece):
            for column, leaf in zip(columns, block.leaves, strict=True):
                column[start : start + block.n] = leaf
            start += block.n
        return self._gathered.setdefault(piece, columns)

    def _outside(self, index: int) -> IndexError:
        return IndexError(f"index {index} is outside the dataset's {len(self):,} transitions")
