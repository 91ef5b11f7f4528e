"""Pictures as a looping GIF."""

from __future__ import annotations

import io
from collections.abc import Iterable

from PIL import Image

from stepstream_proto.codec import Array

MAX_SIDE = 480
"""In pixels. A larger picture is shrunk to it, and a small one enlarged by a whole factor."""


def encode_gif(pictures: Iterable[Array], fps: float) -> bytes:
    """A GIF of `uint8[height, width, 3]` pictures. Each is held in memory at one byte a pixel."""
    frames: list[Image.Image] = []
    for picture in pictures:
        image = Image.fromarray(picture)
        size = frames[0].size if frames else _fitted(*image.size)
        resample = Image.Resampling.NEAREST if size[0] >= image.width else Image.Resampling.LANCZOS
        frames.append(image.resize(size, resample).quantize(method=Image.Quantize.FASTOCTREE))
    out = io.BytesIO()
    frames[0].save(
        out, "GIF", save_all=True, append_images=frames[1:], duration=round(1000 / fps, -1), loop=0
    )
    return out.getvalue()


def _fitted(width: int, height: int) -> tuple[int, int]:
    longest = max(width, height)
    scale = MAX_SIDE // longest or MAX_SIDE / longest
    return max(1, round(width * scale)), max(1, round(height * scale))
