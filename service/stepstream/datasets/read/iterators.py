"""The iterator that every reader of a dataset returns. It gives its state, and suits PyTorch's DataLoader."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from stepstream_proto.like import observations_like
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree

T = TypeVar("T")
Position = tuple[int, ...]


class Pass(NamedTuple):
    """One process's part in one pass of a DataLoader over an iterator's items."""

    process: int = 0
    processes: int = 1
    number: int = 0
    """Each number gives shuffled rows another order. It changes no shard's or process's share of them."""


Items = Callable[[Position, Pass], Iterator[tuple[T, Position]]]
"""The items after a position, each with the position after it."""


class DatasetIterator(Generic[T]):
    """An iterator that knows where it is. After an error or an interrupt, it carries on from there.

    It is an iterable dataset for PyTorch. Each pass of a `DataLoader` gives all its items, and shuffled rows
    in a new order; with workers, that order follows PyTorch's seed as well as the reader's.

    `arguments` are all that decide its items, as plain data, and `first` is the position before any.
    """

    def __init__(
        self,
        items: Items[T],
        arguments: dict[str, object],
        first: Position,
        start: Mapping[str, object] | None,
        like: Tree,
        spec: Spec,
    ) -> None:
        observations_like(like, spec)  # so that a wrong one is refused now
        self._items, self._arguments, self._like, self._spec = items, arguments, like, spec
        self._position, self._pass = (first, 0) if start is None else self._place_in(start, len(first))
        self._running: tuple[int, Iterator[tuple[T, Position]]] | None = None
        """With the process that began it: its threads do not survive a fork."""
        self._has_ended = False

    @property  # type: ignore[misc]
    def __class__(self) -> type[DatasetIterator[T]]:
        """Becomes an IterableDataset when `isinstance` asks, since PyTorch may be imported after this."""
        if (torch_data := sys.modules.get("torch.utils.data")) is not None:
            torch_data.IterableDataset.register(DatasetIterator)
        return DatasetIterator

    def state(self) -> dict[str, object]:
        """Plain data, fit for JSON. A reader that is given it as `start=` yields what this one has yet to."""
        return self._arguments | {"position": list(self._position), "pass": self._pass}

    def close(self) -> None:
        """Frees its memory, and ends the iteration. Dropping the iterator does as much."""
        self._running = os.getpid(), iter(())

    def __iter__(self) -> Iterator[T]:
        """Itself, as for any iterator. Only a DataLoader gets a new pass, or its worker a part of one."""
        torch_data = sys.modules.get("torch.utils.data")
        worker = torch_data and torch_data.get_worker_info()
        if not worker or worker.dataset is not self:
            # Others rely on an iterator staying at its end, as in `while rows := list(islice(it, 9))`.
            if self._has_ended and sys._getframe(1).f_globals.get("__name__", "").startswith(
                "torch.utils.data"
            ):
                self._position, self._pass = (0,) * len(self._position), self._pass + 1
                self._running, self._has_ended = None, False
            return self
        if any(self._position):
            raise ValueError(
                "an iterator that has begun, or was given start=, cannot go to a DataLoader's workers; use "
                "num_workers=0, as it reads on threads of its own"
            )
        self._pass += 1  # a worker that persists has one seed in all its passes
        items = self._items(
            self._position, Pass(worker.id, worker.num_workers, self._pass << 64 | worker.seed)
        )
        return map(observations_like(self._like, self._spec), (item for item, _ in items))

    def __next__(self) -> T:
        if self._running is None or self._running[0] != os.getpid():
            self._convert: Callable[[T], T] = observations_like(self._like, self._spec)
            self._running = os.getpid(), self._items(self._position, Pass(number=self._pass))
        try:
            item, self._position = next(self._running[1])
        except StopIteration:
            self._has_ended = True
            raise
        except BaseException:
            self._running = None
            raise
        return self._convert(item)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_running": None, "_convert": None}

    def _place_in(self, start: Mapping[str, object], length: int) -> tuple[Position, int]:
        """The position and the pass that a state has. Raises ValueError if it is another iterator's."""
        position = start.get("position") if isinstance(start, Mapping) else None
        if not isinstance(position, list | tuple) or not all(type(n) is int and n >= 0 for n in position):
            raise ValueError("start= must be what an iterator's state() gave")
        for name, value in self._arguments.items():
            if start.get(name) != value:
                why = (
                    "the dataset has changed since"
                    if name in ("steps", "files")
                    else "give the same arguments"
                )
                raise ValueError(
                    f"start= is of an iterator with {name}={start.get(name)!r}, not {value!r}; {why}"
                )
        if len(position) != length or type(number := start.get("pass", 0)) is not int or number < 0:
            raise ValueError("start= must be what an iterator's state() gave")
        return tuple(position), number


def in_pieces(
    members: Sequence[Callable[[], Iterator[Iterator[T]]]], start: Position, part: Pass
) -> Iterator[tuple[T, Position]]:
    """`Items` of each member's pieces, which read nothing until they are begun.

    A position is a piece, and how many of its items were given.
    """
    first, skipped = start
    pieces = enumerate(piece for pieces_of in members for piece in pieces_of())
    for index, piece in itertools.islice(pieces, first + part.process, None, part.processes):
        for given, item in enumerate(piece, 1):
            if index > first or given > skipped:
                yield item, (index, given)
