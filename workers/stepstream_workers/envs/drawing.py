"""The canvas on which the built-in environments draw."""

from __future__ import annotations

import numpy as np

Colour = tuple[int, int, int]
Point = tuple[float, float]

PAPER, INK, ACCENT = (255, 255, 255), (40, 44, 52), (214, 108, 48)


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
