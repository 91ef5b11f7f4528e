"""`write_dataset`: episodes from anywhere as a dataset.

They lie end to end in one lane, in chunks of one step, so no length needs rounding and no step is left out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stepstream.datasets.format.catalog import save_manifest
from stepstream.datasets.format.columns import Columns
from stepstream.datasets.format.manifest import Built, Manifest, Part
from stepstream.datasets.format.parts import PART_BYTES, PartWriter, Series, Steps
from stepstream.datasets.format.sidecar import NO_STATE
from stepstream.datasets.format.store import Location, Store
from stepstream.datasets.read.dataset import Dataset, Stacking, open_dataset
from stepstream.datasets.read.members import UNKNOWN_SPACE
from stepstream.datasets.write.outside_episodes import Checked, EpisodeChecker
from stepstream.datasets.write.provenance import library_versions
from stepstream.errors import ConfigError
from stepstream.support.arguments import whole
from stepstream_proto.chunk import ResumeState
from stepstream_proto.layout import Layout
from stepstream_proto.spaces import as_space

_DEVICE = "outside"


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
    keys: Sequence[str] | None = None,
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
        keys: readers' default, as for `open_dataset`.

    Raises:
        ValueError: for a bad episode, by its index and field. After any error, the episodes before it are
            a dataset that is not `complete`.

    Example:
        ```python
        good = (each for each in stepstream.open_dataset("data").episodes() if each.reward.sum() > 400)
        stepstream.write_dataset("expert", good)
        ```
    """
    part_steps = None if part_steps is None else whole("part_steps", part_steps, 1)
    stacking = Stacking(n_frames, padding, layout, keys)
    return write_episodes(out, episodes, action_space, {"env.id": source}, stacking, part_steps)


def write_episodes(
    out: Location,
    episodes: Iterable[object],
    action_space: object,
    settings: dict[str, object],
    stacking: Stacking,
    part_steps: int | None = None,
) -> Dataset:
    """Does the work of `write_dataset`. `settings` are what the manifest says of the episodes' source."""
    store, checker = Store(out), EpisodeChecker(None if action_space is None else as_space(action_space))
    checked = checker.checked(episodes)
    settings = settings | ({UNKNOWN_SPACE: None} if action_space is None else {})
    with store.claimed("folder"):
        if names := store.names():
            raise ConfigError(
                f"{store.label} is not empty (it has {names[0]!r}); choose an empty or new folder"
            )
        if (first := next(checked, None)) is None or checker.spec is None:
            raise ValueError("episodes is empty; a dataset needs at least one")
        spec = stacking.over(checker.spec)
        built = Built(spec.to_data(), "", "", library_versions(), _DEVICE)
        manifest = Manifest.new("write", {}, settings, built, workers=1, chunks=1)
        save_manifest(store, manifest, [], complete=False)
        series, parts, is_complete = Series(store, Layout(spec), 0, 1, _DEVICE), list[Part](), False
        part_steps = part_steps or max(1, PART_BYTES // Columns(spec).row_bytes)
        try:
            _write_parts(series, first, checked, part_steps, parts)
            is_complete = True
        except Exception as error:
            error.add_note(f"The episodes before it are in {store.label}; delete that to begin again.")
            raise
        finally:
            save_manifest(store, manifest, parts, complete=is_complete)
    return open_dataset(out)


def _write_parts(
    series: Series, episodes: Checked | None, rest: Iterator[Checked], part_steps: int, parts: list[Part]
) -> None:
    """Writes `episodes` and the rest, and adds each part to `parts`. A part ends with an episode."""
    writer, last = None, None
    while episodes is not None:
        following = None
        try:
            following = next(rest, None)
        finally:  # if the next episode is refused, these are the last
            steps, stops, start = _steps_of(episodes, following), episodes.lengths.cumsum(), 0
            while start < stops[-1]:
                running = int(stops.searchsorted(start, "right"))
                if writer is None:
                    seq, depth = last.part.stop if last else 0, series.layout.spec.depth
                    opening = [leaf[None, running, None].repeat(depth, axis=1) for leaf in episodes.first]
                    writer = PartWriter(series, seq, opening, np.array([seq]))
                # Up to the end of the row group, of the episode that fills the part, or of the last of these.
                final = max(running, int(stops[:-1].searchsorted(start + part_steps - writer.steps)))
                stop = min(start + writer.room, int(stops[final]))
                ends = slice(running, stops.searchsorted(stop, "right"))
                with writer.file.discarded_on_error():
                    writer.add(
                        Steps(
                            [each[:, start:stop] for each in steps.by_lane],
                            [each[ends] for each in steps.by_end],
                        )
                    )
                if stop == stops[final] and (writer.steps >= part_steps or following is None):
                    end = writer.seq + writer.steps
                    last = writer.commit(last, ResumeState(end, 0, 0, NO_STATE), f"step {end}")
                    parts.append(last.part)
                    writer = None
                start = stop
        episodes = following


def _steps_of(episodes: Checked, following: Checked | None) -> Steps:
    """The episodes as one lane's steps. An end's `init_obs` is the next episode's first frame, or zeros."""
    by_step = [episodes.flags, episodes.policy_version, episodes.reward, *episodes.obs, *episodes.values]
    lengths = episodes.lengths
    returns = np.add.reduceat(episodes.reward, lengths.cumsum() - lengths, dtype=np.float64)
    after = following.first if following else [np.zeros_like(leaf[:1]) for leaf in episodes.first]
    init_obs = (np.concatenate([own[1:], then[:1]]) for own, then in zip(episodes.first, after, strict=True))
    return Steps(
        [leaf[None] for leaf in by_step], [np.zeros(len(lengths), np.uint8), returns, lengths, *init_obs]
    )
