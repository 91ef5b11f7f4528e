"""Finds a step that resets by itself, which shows only in a sample of episodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stepstream.checking.findings import Finding, warning
from stepstream_proto.codec import Array

Leaves = dict[str, Array]  # by path

_NEARLY_ALL = 0.9
_SOME = 0.25
_LEAST_ENDINGS = 8


class Ending(NamedTuple):
    """One lane's last step."""

    state_before: Leaves
    state_after: Leaves
    frame_before: Leaves
    frame_after: Leaves


def self_reset_faults(states: Leaves, frames: Leaves, groups: Iterable[list[Ending]]) -> Iterator[Finding]:
    """Finds a step that resets, by comparing groups of endings with sampled resets' `states` and `frames`.

    A step has reset if its observation looks like a reset's, and most of the state's leaves that had moved
    away from a reset's values are back among them. With the observation alone, it may have.
    """
    for endings in groups:
        if len(endings) < _LEAST_ENDINGS:
            continue
        before = _shares_like(states, [ending.state_before for ending in endings])
        after = _shares_like(states, [ending.state_after for ending in endings])
        seen_before, seen_after = (
            min(_shares_like(frames, seen).values(), default=1)
            for seen in ([e.frame_before for e in endings], [e.frame_after for e in endings])
        )
        if seen_after < _NEARLY_ALL:
            continue
        moved = [path for path in states if 1 - before[path] >= _SOME]
        back = [path for path in moved if after[path] >= _NEARLY_ALL]
        if 2 * len(back) > len(moved):
            yield Finding(
                "self-reset",
                f"env.step resets by itself: when an episode ends, state{back[0]} is back at its start, so "
                "the final observation is lost. Return the state that the action led to; stepstream resets",
            )
        elif 1 - seen_before >= _NEARLY_ALL:
            yield warning(
                "self-reset",
                "an episode's last observation looks like a reset's, though the one before does not. If "
                "env.step puts the next episode's there, the final observation is lost",
            )


def _shares_like(resets: Leaves, samples: list[Leaves]) -> dict[str, float]:
    return {path: _share_like(leaf, np.stack([s[path] for s in samples])) for path, leaf in resets.items()}


def _share_like(resets: Array, samples: Array) -> float:
    """The share of `samples` that lie, element by element, in the range of `resets`."""
    known, held_out = np.array_split(_rows(resets), 2)
    margin = np.ptp(known, axis=0) / 8
    low, high = known.min(0) - margin, known.max(0) + margin
    usual, strays = (np.sum((rows < low) | (rows > high), axis=1) for rows in (held_out, _rows(samples)))
    # In a large leaf, such as a random map, a few elements of every reset are new.
    return float(np.mean(strays <= np.quantile(usual, 0.97)))


def _rows(leaf: Array) -> Array:
    return np.nan_to_num(leaf.reshape(len(leaf), -1).astype(np.float32), posinf=1e30, neginf=-1e30)
