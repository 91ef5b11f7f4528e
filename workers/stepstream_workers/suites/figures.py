"""Pixels from the Matplotlib figures that some suites draw. Only drawing imports Matplotlib."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from stepstream_proto.codec import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_pixels(figure: Figure, *, close: bool = False) -> Array:
    """A figure as `uint8[height, width, 3]`, whatever its backend. `close` makes pyplot forget it."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own = figure.canvas
    try:
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]
    finally:
        figure.set_canvas(own)
        if close:
            pyplot.close(figure)
