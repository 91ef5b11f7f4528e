"""The forms of an action mask, which the random policy obeys and `check` checks.

An action is one *choice*, or an array of them, and each choice has some *options*. The mask may have:

    a row for each choice       [*action.shape, most options]; a Discrete's one row is its whole mask
    the rows end to end         [all options], as Stable-Baselines3 masks a MultiDiscrete
    an axis for each choice     [first's options, second's options, ...], which masks their combinations

Two choices of two options fit the first form and the last. They are rows only in a game of several agents.
"""

from __future__ import annotations

import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.spaces import Box, Discrete, Space


def choices(space: Space) -> tuple[Array, Array] | None:
    """Each choice's first option and number of options, in the action's shape. None if it is not discrete."""
    if isinstance(space, Discrete):
        return np.zeros((), space.dtype), np.array(space.n)
    if isinstance(space, Box) and space.dtype.kind in "iu":
        return space.low, np.asarray(space.high.astype(int) - space.low.astype(int) + 1)
    return None


def is_of_combinations(shape: tuple[int, ...], options: Array, has_agents: bool) -> bool:
    """Whether a mask of that shape has an axis for each choice. `options` are as `choices` gives them."""
    return options.ndim == 1 and shape == tuple(options) and not (has_agents and shape == (2, 2))


def option_places(shape: tuple[int, ...], options: Array) -> Array | None:
    """Where each option is in a flattened mask of rows, as `int[choices, most options]`, padded with -1.

    None if a mask of that shape has no rows for these choices.
    """
    counts, most = options.reshape(-1, 1), int(options.max())
    if shape == (*options.shape, most):
        starts = most * np.arange(len(counts))
    elif shape == (counts.sum(),):
        starts = np.cumsum(counts) - counts[:, 0]
    else:
        return None
    return np.where(np.arange(most) < counts, starts[:, None] + np.arange(most), -1)
