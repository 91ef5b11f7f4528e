"""`write_dataset`: episodes from anywhere as a dataset.

They lie end to end in one lane, in chunks of one step, so no length needs rounding and no step is left out.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stepstream.datasets.format.catalog import save_manifest
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.encoder import Cells
from stepstream.datasets.format.manifest import Built, Manifest, Part
from stepstream.datasets.format.sidecar import FRESH, Sidecar
from stepstream.datasets.format.store import Location, Store
from stepstream.datasets.read.dataset import Dataset, checked_stacking, open_dataset
from stepstream.datasets.read.members import UNKNOWN_SPACE
from stepstream.datasets.write.outside_episodes import Checked, EpisodeChecker
from stepstream.datasets.write.parts import PART_BYTES, EpisodeTotals, PartFile
from stepstream.datasets.write.provenance import library_versions
from stepstream.datasets.write.rows import group_span
from stepstream.errors import ConfigError
from stepstream.support.arguments import whole
from stepstream_proto.chunk import ResumeState
from stepstream_proto.codec import Array
from stepstream_proto.spaces import as_space
from stepstream_proto.spec import Spec

_DEVICE = "outside"
_NO_STATE = np.empty(0, np.uint8)


def write_dataset(
    out: Location,
    episodes: Iterable[Any],
    *,
    action_space: Any = None,
    source: str | None = None,
    part_steps: int | None = None,
    n_frames: int | None = None,
    padding: str | None = None,
    layout: str | None = None,
) -> Dataset:
    """Writes whole episodes as they come, and returns the dataset. It needs neither Ray nor JAX.

    Args:
        out: a new or empty folder, or a URL.
        episodes: each a dict or an object, such as an `Episode`. It has `obs` (T + 1 entries), and `act`,
            `reward`, `is_terminated` and `is_truncated` (T each), and may have `info` and `extras` (T each).
        action_space: one of stepstream's or Gymnasium's. Without it, any space of that shape fits the data.
        source: what `inspect` says the episodes came from.
        n_frames, padding, layout: how readers stack by default. Each entry of `obs` is still one frame.

    Raises:
        ValueError: for a bad episode, by its index and field. After any error, the episodes before it are
            a dataset that is not `complete`.
    """
    if (
        isinstance(episodes, Mapping | str)
        or hasattr(episodes, "is_terminated")
        or not isinstance(episodes, Iterable)
    ):
        raise ValueError(f"episodes is a {type(episodes).__name__}; give a list or a generator of episodes")
    part_steps = None if part_steps is None else whole("part_steps", part_steps, 1)
    stacking = checked_stacking(n_frames, padding, layout)
    store, checker = Store(out), EpisodeChecker(None if action_space is None else as_space(action_space))
    settings = {"env.id": source} | ({UNKNOWN_SPACE: None} if action_space is None else {})
    with store.claimed("folder"):
        if names := store.names():
            raise ConfigError(
                f"{store.label} is not empty (it has {names[0]!r}); choose an empty or new folder"
            )
        checked = map(checker.check, episodes)
        if (first := next(checked, None)) is None or checker.spec is None:
            raise ValueError("episodes is empty; a dataset needs at least one")
        writer, is_complete = (
            _Writer(store, dataclasses.replace(checker.spec, **stacking), settings, part_steps),
            False,
        )
        try:
            for episode in itertools.chain([first], checked):
                writer.add(episode)
            is_complete = True
        except Exception as error:
            error.add_note(f"The episodes before it are in {store.label}; delete that to begin again.")
            raise
        finally:
            writer.finish(complete=is_complete)
    return open_dataset(out)


class _Writer:
    """Cuts episodes into row groups. A part ends with an episode, so each on disk is whole."""

    def __init__(self, store: Store, spec: Spec, settings: dict[str, Any], part_steps: int | None) -> None:
        self._store, self._spec, self._columns = store, spec, Columns(spec)
        self._span = group_span(spec, self._columns.row_bytes)
        self._part_steps = part_steps or PART_BYTES // self._columns.row_bytes
        built = Built(spec.to_data(), "", "", library_versions(), _DEVICE)
        self._manifest = Manifest.new("write", {}, settings, built, workers=1, chunks=1)
        self._parts: list[Part] = []
        self._last: Sidecar | None = None
        self._file: PartFile | None = None
        self._held: list[list[Array]] = []
        """Steps that are in no row group yet: the dense columns, and then `init_obs`."""
        self._newest: Checked | None = None
        """It waits for the next episode, whose first frame is its `init_obs`."""
        self._t = self._written = 0
        self._has_failed = False
        self._save(complete=False)

    def add(self, episode: Checked) -> None:
        self._has_failed = True  # until it returns: an error here leaves a row group half written
        if self._newest is not None:
            self._hold(self._newest, [leaf[:1] for leaf in episode.obs])
            if self._t - self._seq >= self._part_steps:
                self._commit()
        self._newest, self._has_failed = episode, False

    def finish(self, *, complete: bool) -> None:
        if self._has_failed and self._file is not None:
            self._file.pending.discard()
        elif not self._has_failed and self._newest is not None:
            self._hold(self._newest, [np.zeros_like(leaf[:1]) for leaf in self._newest.obs])
            self._commit()
        self._save(complete=complete)

    @property
    def _seq(self) -> int:
        return self._last.part.stop if self._last else 0

    def _hold(self, episode: Checked, init_obs: list[Array]) -> None:
        if self._file is None:
            self._file = PartFile(self._store, self._columns, 0, self._last.sums if self._last else {})
            self._opening, self._ends = (
                [leaf[None, :1].repeat(self._spec.depth, axis=1) for leaf in episode.obs],
                list[tuple[Any, ...]](),
            )
        steps = len(episode.reward)
        dense = np.full(steps, self._t), episode.reward, episode.is_terminated, episode.is_truncated
        self._held.append([*dense, *(leaf[1:] for leaf in episode.obs), *episode.values, *init_obs])
        self._ends.append((episode.reward.sum(axis=0, dtype=np.float64), steps, episode.is_terminated[-1]))
        self._t += steps
        if self._t - self._written >= self._span:
            self._write_groups(self._t - (self._t - self._written) % self._span)

    def _write_groups(self, stop: int) -> None:
        """Writes the steps before `stop`, and holds on to the rest."""
        assert self._file is not None
        c, joined = self._columns, [np.concatenate(leaves) for leaves in zip(*self._held, strict=True)]
        dense_columns = c.episode, c.reward, c.terminated, c.truncated, *c.obs, *c.values
        dense, init_obs = joined[: len(dense_columns)], joined[len(dense_columns) :]
        while rows := min(self._span, stop - self._written):
            done, zeros = (dense[2][:rows] | dense[3][:rows]) != 0, np.broadcast_to(np.int32(0), rows)
            ends = int(done.sum())
            group = {column.name: Cells(zeros) for column in (c.worker, c.lane, c.version)}
            group[c.t.name] = Cells(np.arange(self._written, self._written + rows))
            group |= {
                column.name: Cells(leaf[:rows]) for column, leaf in zip(dense_columns, dense, strict=True)
            }
            group |= {
                column.name: Cells(leaf[:ends], done)
                for column, leaf in zip(c.init_obs, init_obs, strict=True)
            }
            self._file.add(rows, group)
            dense, init_obs = [leaf[rows:] for leaf in dense], [leaf[ends:] for leaf in init_obs]
            self._written += rows
        self._held = [[leaf.copy() for leaf in (*dense, *init_obs)]]

    def _commit(self) -> None:
        assert self._file is not None
        self._write_groups(self._t)
        totals, (returns, lengths, terminated) = (
            EpisodeTotals(self._spec.agents),
            map(np.array, zip(*self._ends, strict=True)),
        )
        totals.add(returns, lengths)
        totals.terminated = int(terminated.sum())
        hashes = self._last.part.closes if self._last else FRESH, f"step {self._t}"
        record = totals.record(0, range(self._seq, self._t), self._span, hashes, _DEVICE)
        sidecar = Sidecar(record, self._opening, ResumeState(self._t, 0, 0, _NO_STATE), np.array([self._t]))
        self._last, self._file = self._file.commit(sidecar), None
        self._parts.append(self._last.part)

    def _save(self, *, complete: bool) -> None:
        manifest = self._manifest.model_copy(update={"chunks": max(1, self._seq)})
        save_manifest(self._store, manifest, self._parts, complete=complete)
