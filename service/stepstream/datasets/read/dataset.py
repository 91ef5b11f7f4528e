"""`open_dataset`: stored steps as the records that a live service gives."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import secrets
import zlib
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeVar

from stepstream.datasets.format import statistics
from stepstream.datasets.format.catalog import stored_sums
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.manifest import Manifest
from stepstream.datasets.format.store import Location
from stepstream.datasets.read.episodes import Episode, episode_pieces
from stepstream.datasets.read.iterators import DatasetIterator, in_pieces
from stepstream.datasets.read.members import Member, open_members
from stepstream.datasets.read.mixture import Mixture
from stepstream.datasets.read.shuffle import BUFFER_BYTES, ShuffleOptions
from stepstream.datasets.read.step_buffer import Rows, stateless
from stepstream.datasets.read.steps import step_pieces, written_unroll
from stepstream.datasets.read.transitions import Index, Transitions
from stepstream.support.arguments import fraction, whole
from stepstream_proto.layout import MAX_AGE
from stepstream_proto.records import GoalBatch, Sequence, StepBatch, Transition
from stepstream_proto.spec import LAYOUTS, Spec, stacked_leaves
from stepstream_proto.tree import Tree
from stepstream_proto.windows import WindowRule

if TYPE_CHECKING:
    import ray.data

T = TypeVar("T")
State = Mapping[str, object] | None


def open_dataset(
    path: Location | abc.Sequence[Location],
    n_frames: int | None = None,
    *,
    padding: str | None = None,
    layout: str | None = None,
    keys: abc.Sequence[str] | None = None,
    weights: Iterable[float] | None = None,
) -> Dataset:
    """Opens a dataset's folder or URL, or a list of them as one. It writes nothing, and needs no Ray or JAX.

    Several datasets must *fit*: the same shapes and action space. Floats may differ in width, and integers
    from 64 bits to 32 or more, if their values fit. Dtypes and stacking are the first's, and an `info` or
    `extras` entry that one lacks is zero. Keys, lanes and episode ids do not collide.

    Args:
        path: a folder or URL, or a list of them.
        n_frames: the frames in each observation's stack. None, here and in the next three, is as stored.
        padding: `"zero"` or `"repeat"`: what fills a stack at an episode's start.
        layout: `"flat"`, `"stacked"` or `"channels"`: a stack's shape.
        keys: the leaves to stack, as in `frame_stack.keys`. The others come as their newest frame.
        weights: each dataset's share of the shuffled rows. An epoch then has `len(data)` rows, and a dataset
            that runs out begins again. By default each step comes once.

    Raises:
        DatasetError: if there is no dataset, or a part is missing or of the wrong size.

    Example:
        ```python
        for batch in stepstream.open_dataset("data", n_frames=4).batches(256, n_step=3):
            ...
        ```
    """
    paths = [path] if isinstance(path, str) or not isinstance(path, abc.Sequence) else path
    if not paths:
        raise ValueError("the list of datasets is empty; give at least one folder")
    if any(isinstance(each, Dataset) for each in paths):
        raise ValueError("open_dataset takes folders or URLs; for one that is open, give its .path")
    shares = None if weights is None else _checked_weights(weights, len(paths))
    members, spec = open_members(paths)
    return Dataset(members, Stacking(n_frames, padding, layout, keys).over(spec), shares)


class Stacking(NamedTuple):
    """How a reader stacks frames. See `open_dataset`."""

    n_frames: int | None = None
    padding: str | None = None
    layout: str | None = None
    keys: abc.Sequence[str] | None = None

    def over(self, spec: Spec) -> Spec:
        """The spec with those of the four that are given. Raises ValueError for a bad one."""
        n_frames, padding, layout, keys = self
        for name, value, known in ("padding", padding, ("zero", "repeat")), ("layout", layout, LAYOUTS):
            if value is not None and value not in known:
                raise ValueError(f"{name}={value!r} must be {' or '.join(map(repr, known))}")
        if keys is not None:
            if not (isinstance(keys, list | tuple) and keys and all(isinstance(key, str) for key in keys)):
                raise ValueError(f"keys={keys!r} must be a list of the leaves to stack, such as ['pixels']")
            if not (n_frames or spec.n_frames):
                raise ValueError(f"keys={keys!r} names the leaves to stack, so give n_frames too")
            stacked_leaves(spec.frame, keys)
        return dataclasses.replace(
            spec,
            n_frames=spec.n_frames if n_frames is None else whole("n_frames", n_frames, 1, MAX_AGE + 1),
            padding=padding or spec.padding,
            layout=layout or spec.layout,
            stack_keys=tuple(keys) if keys else spec.stack_keys,
        )


class Dataset:
    """One dataset or several, with the steps that they had when opened. It pickles.

    Its readers return iterators that are independent of each other. Each has a `state()`, which the same
    reader takes as `start=`. Each also takes `like=`, an observation, to have the records' in its classes.
    `data[i]` is `data.transitions()[i]`.
    """

    def __init__(self, members: list[Member], spec: Spec, weights: list[float] | None = None) -> None:
        self._members, self._weights = members, weights
        self._catalogs = [member.catalog for member in members]
        self.spec = spec
        """Shapes and the action space, with observations stacked as this reader gives them."""
        self._length = sum(
            (stretch.stop - stretch.first_stacked(catalog.spec.depth, spec.depth)) * catalog.spec.envs
            for catalog in self._catalogs
            for stretch in catalog.stretches
        )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Index) -> Transition:
        return self._by_index[index]

    def __getitems__(self, indices: abc.Sequence[SupportsIndex]) -> list[Transition]:
        return self._by_index.__getitems__(indices)

    def __repr__(self) -> str:
        return f"Dataset({self.path!r}, steps={len(self):_}, obs={self.spec.obs})"

    @property
    def path(self) -> str:
        """Its folder or URL, without credentials; of several, all of them."""
        return ", ".join(member.label for member in self._members)

    @property
    def manifest(self) -> Manifest:
        """The content of its `_manifest.json`; of several datasets, the first's."""
        return self._catalogs[0].manifest

    @property
    def config(self) -> dict[str, Any]:
        """The config that it was made with, as plain data; of several datasets, the first's."""
        return self.manifest.config

    @property
    def complete(self) -> bool:
        """Whether it has all the steps that were asked for, or its recording was closed."""
        return all(catalog.complete for catalog in self._catalogs)

    @property
    def knows_action_space(self) -> bool:
        """Whether it was written with an action space. If not, `spec`'s is all that the dtype holds."""
        return any(member.knows_space for member in self._members)

    @property
    def n_episodes(self) -> int:
        """The episodes that ended. Each lane may also have one that did not."""
        return sum(part.lengths.count for catalog in self._catalogs for part in catalog.parts)

    @functools.cached_property
    def statistics(self) -> dict[str, statistics.ColumnStatistics]:
        """The `mean`, `std`, `min` and `max` of each stored column, by the column's name.

        They are for each element, or over all of an array of 1,024 or more. `obs` is over the frames that
        steps led to. `weights` do not count. It is empty if the first release wrote any of the rows.
        """
        sums = [stored_sums(catalog.store, catalog.parts) for catalog in self._catalogs if catalog.parts]
        shared = [{name: own for name, own in each.items() if all(name in s for s in sums)} for each in sums]
        return statistics.describe(Columns(self.spec), statistics.joined(shared))

    def verify(self) -> None:
        """Reads every file in full. Raises DatasetError if one is damaged, or contradicts the manifest."""
        for catalog in self._catalogs:
            catalog.raise_if_any(catalog.verify())

    def steps(
        self, *, gamma: float = 0.99, like: Tree = None, start: State = None
    ) -> DatasetIterator[StepBatch]:
        """Every chunk, worker after worker, each worker's in order. `gamma` is for their `transitions()`.

        A written dataset has no chunks of its own. Its one lane comes up to 4,096 steps at a time, fewer if
        they are large, and the last batch has the rest.
        """
        gamma = fraction("gamma", gamma)
        pieces = [functools.partial(step_pieces, member, self.spec, gamma) for member in self._members]
        unrolls = [written_unroll(self.spec) for member in self._members if member.is_written]
        return self._in_order(pieces, {"reader": "steps", "unroll": max(unrolls, default=None)}, start, like)

    def episodes(
        self, *, buffer_bytes: int = BUFFER_BYTES, like: Tree = None, start: State = None
    ) -> DatasetIterator[Episode]:
        """Every whole episode, worker after worker, and in order within a lane."""
        room, spec, count = whole("buffer_bytes", buffer_bytes, 1), stateless(self.spec), len(self._members)
        pieces = [
            functools.partial(episode_pieces, member, spec, room, (i, count))
            for i, member in enumerate(self._members)
        ]
        return self._in_order(pieces, {"reader": "episodes", "buffer_bytes": room}, start, like)

    def batches(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        seed: int | None = 0,
        epochs: int | None = 1,
        shard: tuple[int, int] = (0, 1),
        drop_last: bool = False,
        buffer_bytes: int = BUFFER_BYTES,
        like: Tree = None,
        start: State = None,
    ) -> DatasetIterator[Transition]:
        """Shuffled n-step Transitions. In each epoch, every step starts exactly one.

        A window is cut short at its episode's end and at its lane's last step; `discount` allows for both.

        Args:
            batch_size: the rows in a batch. Batches run on across epochs, so only the last can be short.
            n_step: the most steps that a transition's reward sums.
            gamma: the discount within that sum.
            seed: the same arguments give the same batches. None picks one.
            epochs: None is endless.
            shard: (index, count). Trainers that share a seed divide each epoch evenly, with no row twice.
            drop_last: leave out a short last batch, and give every shard the same number of batches.
            buffer_bytes: about how much is held at a time, and at least two row groups. A dataset that fits,
                in at most 256 row groups, is shuffled uniformly, and a larger one on two levels.
            like: an observation, whose classes the records' observations then have.
            start: an iterator's `state()`, to carry on where it was, and with its seed. The batch size and
                `epochs` may change; any other change to the order or to the dataset is refused.
        """
        options = _shuffle_options(seed, shard, drop_last, buffer_bytes, start)
        return self._shuffled("batches", batch_size, self._rows(n_step, gamma), options, epochs, start, like)

    def goal_batches(
        self,
        batch_size: int,
        gamma: float = 0.99,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        seed: int | None = 0,
        epochs: int | None = 1,
        shard: tuple[int, int] = (0, 1),
        drop_last: bool = False,
        buffer_bytes: int = BUFFER_BYTES,
        like: Tree = None,
        start: State = None,
    ) -> DatasetIterator[GoalBatch]:
        """Like `batches`, with a goal for each row from the same episode's future.

        An offset's chance is in proportion to `gamma ** offset`, up to the episode's last stored step, so
        `gamma=1` is uniform. `discount` is the transitions' own gamma. A row's whole future must be in the
        buffer, or row groups are read several times: raise `buffer_bytes`, or lower `gamma`.
        """
        rows = self._rows(n_step, fraction("discount", discount))._replace(
            goal_decay=fraction("gamma", gamma)
        )
        options = _shuffle_options(seed, shard, drop_last, buffer_bytes, start)
        return self._shuffled("goal_batches", batch_size, rows, options, epochs, start, like)

    def sequences(
        self,
        batch_size: int,
        length: int | None = None,
        period: int | None = None,
        *,
        gamma: float = 0.99,
        seed: int | None = 0,
        epochs: int | None = 1,
        shard: tuple[int, int] = (0, 1),
        drop_last: bool = False,
        buffer_bytes: int = BUFFER_BYTES,
        like: Tree = None,
        start: State = None,
    ) -> DatasetIterator[Sequence]:
        """Shuffled Sequences of `length` steps, one starting every `period` (by default `length`) of a lane.

        Without `length`, both are the collected config's `replay.sequence`. `first_state` is None unless
        that was set and `period` is a multiple of its period. The other arguments are those of `batches`.
        """
        if length is None:
            if not (collected := self.manifest.sequence):
                raise ValueError(
                    "give length, as in sequences(32, length=80): no replay.sequence was collected"
                )
            length, period = collected["length"], collected["period"] if period is None else period
        steps = whole("length", length, 1)
        period = steps if period is None else whole("period", period, 1)
        if steps > (longest := max(member.longest_lane for member in self._members)):
            raise ValueError(f"length={steps} is more than the {longest} steps that a lane has; lower it")
        has_states = all(member.has_states(self.spec, period) for member in self._members)
        rows = Rows(
            self.spec if has_states else stateless(self.spec),
            WindowRule(steps, period, cut=False),
            fraction("gamma", gamma),
        )
        options = _shuffle_options(seed, shard, drop_last, buffer_bytes, start)
        return self._shuffled("sequences", batch_size, rows, options, epochs, start, like)

    def transitions(
        self, *, n_step: int = 1, gamma: float = 0.99, buffer_bytes: int = BUFFER_BYTES, like: Tree = None
    ) -> Transitions:
        """The rows of `batches` by index, for a loader that does its own shuffling.

        A list or an array of indices gives a batch. That is quick while the dataset fits `buffer_bytes`, and
        single rows are while it fits with every stack written out. Beyond it, each row reads a row group.
        """
        if self._weights is not None:
            raise ValueError(
                "weights apply to shuffled batches, not to rows by index; use batches, or no weights"
            )
        return Transitions(
            self._members, self._rows(n_step, gamma), whole("buffer_bytes", buffer_bytes, 1), like
        )

    def to_ray(self, *, n_step: int = 1, gamma: float = 0.99) -> ray.data.Dataset:
        """Its transitions as a `ray.data.Dataset`, with a column for each leaf. Arrays are tensor columns."""
        return self.transitions(n_step=n_step, gamma=gamma).to_ray()

    @functools.cached_property
    def _by_index(self) -> Transitions:
        return self.transitions()

    def _rows(self, n_step: int, gamma: float) -> Rows:
        return Rows.transitions(self.spec, whole("n_step", n_step, 1), fraction("gamma", gamma))

    def _arguments(self, own: dict[str, object]) -> dict[str, object]:
        """What decides an iterator's items, beside its reader's own arguments."""
        steps = [catalog.steps for catalog in self._catalogs]
        hashes = "".join(part.sha256 for catalog in self._catalogs for part in catalog.parts)
        return own | {
            "steps": steps,
            "files": f"{zlib.crc32(hashes.encode()):08x}",
            "n_frames": self.spec.n_frames,
        }

    def _in_order(
        self,
        pieces: abc.Sequence[Callable[[], Iterator[Iterator[T]]]],
        arguments: dict[str, object],
        start: State,
        like: Tree,
    ) -> DatasetIterator[T]:
        items = functools.partial(in_pieces, pieces)
        return DatasetIterator(items, self._arguments(arguments), (0, 0), start, like, self.spec)

    def _shuffled(
        self,
        reader: str,
        size: int,
        rows: Rows,
        options: ShuffleOptions,
        epochs: int | None,
        start: State,
        like: Tree,
    ) -> DatasetIterator[Tree]:
        epochs = None if epochs is None else whole("epochs", epochs, 1)
        mixture = Mixture(self._members, self._weights, rows, options, epochs)
        items = functools.partial(mixture.batches, whole("batch_size", size, 1))
        if epochs is None or self._weights is not None:
            mixture.shuffles()  # so that one with nothing to repeat is refused now
        arguments: dict[str, object] = {
            "reader": reader,
            **options._asdict(),
            "shard": list(options.shard),
            "weights": self._weights,
            "n_step" if rows.windows.cut else "length": rows.windows.length,
            "period": rows.windows.period,
        }
        arguments |= {} if rows.goal_decay is None else {"gamma": rows.goal_decay}
        return DatasetIterator(items, self._arguments(arguments), (0,), start, like, self.spec)


def _shuffle_options(
    seed: object, shard: tuple[int, int], drop_last: bool, buffer_bytes: int, start: State
) -> ShuffleOptions:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ValueError(f"shard={shard!r} must be (index, count), as in (0, 4)")
    count, seed = (
        whole("shard's count", shard[1], 1),
        start.get("seed", seed) if isinstance(start, Mapping) else seed,
    )
    if seed is None and count > 1:
        raise ValueError(f"shard={shard!r} needs a seed that all the trainers share, not None")
    return ShuffleOptions(
        seed=secrets.randbits(53) if seed is None else whole("seed", seed, 0),
        shard=(whole("shard's index", shard[0], 0, count - 1), count),
        drop_last=bool(drop_last),
        buffer_bytes=whole("buffer_bytes", buffer_bytes, 1),
    )


def _checked_weights(weights: Iterable[float], count: int) -> list[float]:
    found = list(weights) if isinstance(weights, Iterable) else []
    are_numbers = all(isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf for weight in found)
    if len(found) != count or not are_numbers or not any(found):
        raise ValueError(
            f"weights={weights!r} must be {count} numbers, one for each dataset: none below 0, not all 0"
        )
    return [float(weight) for weight in found]
