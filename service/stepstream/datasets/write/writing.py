"""`write_dataset`: episodes from anywhere as a dataset.

They lie end to end in one lane, in chunks of one step, so no length needs rounding and no step is left out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from stepstream.datasets.format.catalog import save_manifest
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.manifest import Built, Manifest, Part
from stepstream.datasets.format.parts import PART_BYTES, PartWriter, Series, Steps
from stepstream.datasets.format.store import Location, Store
from stepstream.datasets.read.dataset import Dataset, open_dataset, restacked
from stepstream.datasets.read.members import UNKNOWN_SPACE
from stepstream.datasets.write.outside_episodes import Checked, EpisodeChecker
from stepstream.datasets.write.provenance import library_versions
from stepstream.errors import ConfigError
from stepstream.support.arguments import whole
from stepstream_proto.chunk import ResumeState
from stepstream_proto.layout import Layout
from stepstream_proto.spaces import as_space

_DEVICE = "outside"
_NO_STATE = np.empty(0, np.uint8)


def write_dataset(
    out: Location,
    episodes: Iterable[object],
    *,
    action_space: object = None,
    source: str | None = None,
    part_steps: int | None = None,
    n_frames: int | None = None,
    padding: str | None = None,
    layout: str | None = None,
) -> Dataset:
    """Writes whole episodes as they come, and returns the dataset. It needs neither Ray nor JAX.

    The first episode decides the shapes and dtypes, and rewards become float32. An episode is refused for a
    wrong length or shape, a NaN in `obs`, `act` or `reward`, a discrete action outside its space, a flag
    before its last step, or no flag at that step.

    Args:
        out: a new or empty folder, or a URL.
        episodes: each a dict or an object, such as an `Episode`. It has `obs` (T + 1 entries), and `act`,
            `reward`, `is_terminated` and `is_truncated` (T each), and may have `info`, `extras` and
            `policy_version` (T each).
        action_space: one of stepstream's or Gymnasium's. Without it, any space of that shape fits the data.
        source: what `inspect` says the episodes came from.
        part_steps: the steps in one file, rounded up to whole episodes. By default, 256 MiB of rows.
        n_frames: how many frames readers stack by default. Each entry of `obs` is still one frame.
        padding: readers' default, as for `open_dataset`.
        layout: readers' default, as for `open_dataset`.

    Raises:
        ValueError: for a bad episode, by its index and field. After any error, the episodes before it are
            a dataset that is not `complete`.

    Example:
        ```python
        good = (each for each in stepstream.open_dataset("data").episodes() if each.reward.sum() > 400)
        stepstream.write_dataset("expert", good)
        ```
    """
    if (
        isinstance(episodes, Mapping | str)
        or hasattr(episodes, "is_terminated")
        or not isinstance(episodes, Iterable)
    ):
        raise ValueError(f"episodes is a {type(episodes).__name__}; give a list or a generator of episodes")
    part_steps = None if part_steps is None else whole("part_steps", part_steps, 1)
    return write_episodes(
        out, episodes, action_space, {"env.id": source}, part_steps, (n_frames, padding, layout)
    )


def write_episodes(
    out: Location,
    episodes: Iterable[object],
    action_space: object,
    settings: dict[str, object],
    part_steps: int | None = None,
    stacking: tuple[int | None, str | None, str | None] = (None, None, None),
) -> Dataset:
    """Does the work of `write_dataset`. `settings` are what the manifest says of the episodes' source."""
    store, checker = Store(out), EpisodeChecker(None if action_space is None else as_space(action_space))
    settings = settings | ({UNKNOWN_SPACE: None} if action_space is None else {})
    with store.claimed("folder"):
        if names := store.names():
            raise ConfigError(
                f"{store.label} is not empty (it has {names[0]!r}); choose an empty or new folder"
            )
        checked = map(checker.check, itertools.count(), episodes)
        if (first := next(checked, None)) is None or checker.spec is None:
            raise ValueError("episodes is empty; a dataset needs at least one")
        spec = restacked(checker.spec, *stacking)
        built = Built(spec.to_data(), "", "", library_versions(), _DEVICE)
        manifest = Manifest.new("write", {}, settings, built, workers=1, chunks=1)
        save_manifest(store, manifest, [], complete=False)
        series, parts, is_complete = Series(store, Layout(spec), 0, 1, _DEVICE), list[Part](), False
        try:
            _write_parts(series, first, checked, part_steps or PART_BYTES // Columns(spec).row_bytes, parts)
            is_complete = True
        except Exception as error:
            error.add_note(f"The episodes before it are in {store.label}; delete that to begin again.")
            raise
        finally:
            manifest = manifest.model_copy(update={"chunks": parts[-1].stop if parts else 1})
            save_manifest(store, manifest, parts, complete=is_complete)
    return open_dataset(out)


def _write_parts(
    series: Series, episode: Checked | None, rest: Iterator[Checked], part_steps: int, parts: list[Part]
) -> None:
    """Writes `episode` and the rest, and adds each part to `parts`. A part ends with an episode."""
    writer, last = None, None
    while episode is not None:
        if writer is None:
            seq = parts[-1].stop if parts else 0
            opening = [leaf[None, :1].repeat(series.layout.spec.depth, axis=1) for leaf in episode.obs]
            writer = PartWriter(series, seq, opening, np.array([seq]))
        following = None
        try:
            following = next(rest, None)
        finally:  # if the next episode is refused, this one is the last
            with writer.file.discarded_on_error():
                _add_episode(writer, episode, following)
            if following is None or writer.steps >= part_steps:
                writer.flush()
                stop = writer.seq + writer.steps
                last, writer = writer.commit(last, ResumeState(stop, 0, 0, _NO_STATE), f"step {stop}"), None
                parts.append(last.part)
        episode = following


def _add_episode(writer: PartWriter, episode: Checked, following: Checked | None) -> None:
    """Adds the episode's steps. Its `init_obs` is the following episode's first frame, or zeros."""
    obs = [leaf[1:] for leaf in episode.obs]
    by_step = [episode.flags, episode.policy_version, episode.reward, *obs, *episode.values]
    totals = [
        np.zeros(1, np.uint8),
        episode.reward.sum(axis=0, dtype=np.float64)[None],
        np.array([len(episode.flags)]),
    ]
    init_obs = (
        [leaf[:1].copy() for leaf in following.obs] if following else [np.zeros_like(o[:1]) for o in obs]
    )
    start = 0
    while start < len(episode.flags):
        stop = start + writer.room
        by_end = [leaf if stop >= len(episode.flags) else leaf[:0] for leaf in (*totals, *init_obs)]
        writer.add(Steps([leaf[None, start:stop] for leaf in by_step], by_end))
        start = stop
