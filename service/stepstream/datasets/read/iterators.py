"""The iterator that every reader of a dataset returns. It gives its state, and suits PyTorch's DataLoader."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from stepstream_proto.like import observations_like
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree

T = TypeVar("T")
Position = tuple[int, ...]
Items = Callable[[Position, tuple[int, int]], Iterator[tuple[T, Position]]]
"""The items after a position, each with the position after it; for the i-th of n processes."""
_WHOLE = 0, 1

log = logging.getLogger("stepstream")


class DatasetIterator(Generic[T]):
    """An iterator that knows where it is. After an error or an interrupt, it carries on from there.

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
        self._position = first if start is None else self._position_in(start, len(first))
        self._running: tuple[int, Iterator[tuple[T, Position]]] | None = None
        """With the process that began it: its threads do not survive a fork."""
        self._has_ended = False
        if (torch_data := sys.modules.get("torch.utils.data")) is not None:
            torch_data.IterableDataset.register(DatasetIterator)

    def state(self) -> dict[str, object]:
        """Plain data, fit for JSON. A reader that is given it as `start=` yields what this one has yet to."""
        return self._arguments | {"position": list(self._position)}

    def close(self) -> None:
        """Frees its memory, and ends the iteration. Dropping the iterator does as much."""
        self._running = os.getpid(), iter(())

    def __iter__(self) -> Iterator[T]:
        """Itself; but in a DataLoader's worker, a new pass over that worker's part of it."""
        torch_data = sys.modules.get("torch.utils.data")
        worker = torch_data and torch_data.get_worker_info()
        if not worker or worker.dataset is not self:
            if torch_data and self._has_ended:
                log.warning("this iterator has ended, so another pass gives nothing; ask for all the epochs=")
            return self
        if any(self._position) and worker.num_workers > 1:
            raise ValueError(
                "an iterator that has begun, or was given start=, cannot be divided among a DataLoader's "
                "workers; use num_workers=0, as it reads on threads of its own"
            )
        return map(
            observations_like(self._like, self._spec),
            (item for item, _ in self._items(self._position, (worker.id, worker.num_workers))),
        )

    def __next__(self) -> T:
        if self._running is None or self._running[0] != os.getpid():
            self._convert = observations_like(self._like, self._spec)
            self._running = os.getpid(), self._items(self._position, _WHOLE)
        try:
            item, self._position = next(self._running[1])
        except StopIteration:
            self._has_ended = True
            raise
        except BaseException:
            self._running = None
            raise
        converted: T = self._convert(item)
        return converted

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_running": None, "_convert": None}

    def _position_in(self, start: Mapping[str, object], length: int) -> Position:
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
        if len(position) != length:
            raise ValueError("start= must be what an iterator's state() gave")
        return tuple(position)


def in_pieces(
    pieces: Sequence[Callable[[], Iterator[T]]], start: Position, part: tuple[int, int]
) -> Iterator[tuple[T, Position]]:
    """`Items` of pieces that are read one after another. A position is a piece, and its items given."""
    first, skipped = start
    for index in range(first + part[0], len(pieces), part[1]):
        for given, item in enumerate(pieces[index](), 1):
            if index > first or given > skipped:
                yield item, (index, given)
