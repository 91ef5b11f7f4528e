"""What an environment's `render` needs: its own state, and for the built-in ones a canvas."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from stepstream_workers.loading.job import JobError

Colour = tuple[int, int, int]
Point = tuple[float, float]

PAPER, INK, ACCENT = (255, 255, 255), (40, 44, 52), (214, 108, 48)


def find_state(state: Any, cls: type) -> Any:
    """The first `cls` in `state`, which wrappers may have put inside states of their own."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, cls)):
        if isinstance(node, cls):
            return node
    raise JobError(
        f"a wrapper's state, a {type(state).__name__}, does not hold the environment's {cls.__name__}; "
        "keep that in it, or give the wrapped environment a `render` of its own"
    )


class Canvas:
    """A picture that is `span` units wide, with `centre` in its middle and y pointing up."""

    def __init__(self, height: int, width: int, span: float, centre: Point = (0, 0)) -> None:
        self.pixels = np.full((height, width, 3), PAPER, np.uint8)
        self._x = centre[0] + (np.arange(width) - (width - 1) / 2) * span / width
        self._y = centre[1] - (np.arange(height)[:, None] - (height - 1) / 2) * span / width

    def line(self, start: Point, end: Point, thickness: float, colour: Colour) -> None:
        """Draws a line with round ends, which is a disc where they are the same."""
        x, y, dx, dy = self._x - start[0], self._y - start[1], end[0] - start[0], end[1] - start[1]
        along = np.clip((x * dx + y * dy) / (dx * dx + dy * dy or 1), 0, 1)
        self.pixels[np.hypot(x - along * dx, y - along * dy) <= thickness / 2] = colour
