"""Finds a step that resets by itself, which shows only in a sample of episodes.

Each sample is one lane's `state` and `obs`, as `named_leaves` gives them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepstream.checking.findings import Finding, warning
from stepstream.checking.values import Leaves
from stepstream_proto.codec import Array

_NEARLY_ALL = 0.9
_SOME = 0.25
_LEAST_STARTS = 32
_LEAST_ENDINGS = 8


def self_reset_faults(starts: list[Leaves], endings: list[tuple[Leaves, Leaves]]) -> Iterator[Finding]:
    """Compares episodes' `starts` with what came before and after their last steps.

    A step has reset if its observation looks like a reset's, and most of the state's leaves that had moved
    away from a reset's values are back among them. With the observation alone, it may have.
    """
    if len(starts) < _LEAST_STARTS or len(endings) < _LEAST_ENDINGS:
        return
    before, after = (
        {name: _share_like(_rows(starts, name), _rows(samples, name)) for name in starts[0]}
        for samples in zip(*endings, strict=True)
    )
    obs = [name for name in before if name.startswith("obs")]
    if any(after[name] < _NEARLY_ALL for name in obs):
        return
    moved = [name for name in before if name not in obs and 1 - before[name] >= _SOME]
    back = [name for name in moved if after[name] >= _NEARLY_ALL]
    if 2 * len(back) > len(moved):
        yield Finding(
            "self-reset",
            f"env.step resets by itself: when an episode ends, {back[0]} is back at its start, so "
            "the final observation is lost. Return the state that the action led to; stepstream resets",
        )
    elif any(1 - before[name] >= _NEARLY_ALL for name in obs):
        yield warning(
            "self-reset",
            "an episode's last observation looks like a reset's, though the one before does not. If "
            "env.step puts the next episode's there, the final observation is lost",
        )


def _share_like(resets: Array, samples: Array) -> float:
    """The share of the rows of `samples` that lie, element by element, in the range of `resets`."""
    known, held_out = np.array_split(resets, 2)
    margin = np.ptp(known, axis=0) / 8
    low, high = known.min(0) - margin, known.max(0) + margin
    usual, strays = (np.sum((rows < low) | (rows > high), axis=1) for rows in (held_out, samples))
    # In a large leaf, such as a random map, a few elements of every reset are new.
    return float(np.mean(strays <= np.quantile(usual, 0.97)))


def _rows(samples: Sequence[Leaves], name: str) -> Array:
    """One leaf of each sample, as a row of finite floats."""
    rows = np.stack([sample[name].ravel() for sample in samples]).astype(np.float32)
    return np.nan_to_num(rows, posinf=1e30, neginf=-1e30)
