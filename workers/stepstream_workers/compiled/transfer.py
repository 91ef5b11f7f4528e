"""How a chunk gets from an accelerator to the host: as one buffer, to pinned memory, while the next computes.

The ends section has room for every step to end an episode, and is mostly empty. So a copy takes only its
first rows: as many as the last 64 chunks have needed. A chunk with more ends than that costs a second copy.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream_proto.codec import Array, aligned
from stepstream_proto.layout import Layout
from stepstream_proto.spec import ArraySpec
from stepstream_workers import compiler
from stepstream_workers.compiled.packing import Sections, shapes
from stepstream_workers.nans import has_nan

END_SHARES = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
"""The sizes of a copy, by the share of its steps that may end an episode. Each is one small program."""
MAY_HAVE_NAN = "may_have_nan"
"""A further section, by which an accelerator spares the host from searching every chunk."""
_RECENT_CHUNKS = 64
_HEADROOM = 1.125


class Copy(NamedTuple):
    """A packed chunk on its way to the host."""

    rows: int
    """How many of the ends it has room for."""
    buffer: jax.Array


class PackedCopy:
    """Packs a chunk's `buffers` into one on the device, and copies that to the host.

    `pinned` and `end_shares` may be changed before `compile`, to time their alternatives.
    """

    def __init__(self, layout: Layout, buffers: dict[str, ArraySpec]) -> None:
        self._layout, self._buffers = layout, buffers
        self.pinned = any(memory.kind == "pinned_host" for memory in jax.devices()[0].addressable_memories())
        self.end_shares: tuple[float, ...] = END_SHARES
        self.second_copies = 0
        self._recent_ends: collections.deque[int] = collections.deque(maxlen=_RECENT_CHUNKS)
        self._packers: dict[int, Callable[..., jax.Array]] = {}

    def compile(self) -> None:
        for rows in {math.ceil(share * self._layout.spec.chunk_steps) for share in self.end_shares}:
            self._packers[rows] = compiler.compiled(
                functools.partial(self._pack, rows), shapes(self._buffers)
            )

    def begin(self, sections: Sections) -> Copy:
        """Starts to copy a chunk that may still be computing. It never waits."""
        wanted = _HEADROOM * max(self._recent_ends, default=math.inf)
        rows = min((rows for rows in self._packers if rows >= wanted), default=max(self._packers))
        return Copy(rows, self._start_copy(self._packers[rows](sections)))

    def finish(self, sections: Sections, copy: Copy) -> dict[str, Array]:
        """Waits for the sections on the host. The ends may have unused rows."""
        data, offset, on_host = _arrived(copy.buffer).view(np.uint8), 0, {}
        for name, spec in self._places(copy.rows).items():
            on_host[name] = data[offset : offset + spec.nbytes].view(spec.dtype).reshape(spec.shape)
            offset += aligned(spec.nbytes)
        self._recent_ends.append(int(on_host["ends_before"][-1]))
        if self._recent_ends[-1] > copy.rows:
            # Whole, since a kernel that sliced them would wait behind the next chunk's.
            copies = {name: self._start_copy(sections[name]) for name in self._layout.ends.sections}
            on_host |= {name: _arrived(whole) for name, whole in copies.items()}
            del on_host[MAY_HAVE_NAN]  # which spoke only for the first rows
            self.second_copies += 1
        return on_host

    def _places(self, rows: int) -> dict[str, ArraySpec]:
        """The packed buffer's parts, in order."""
        flag = {MAY_HAVE_NAN: ArraySpec((1,), np.dtype(np.uint32))}
        return self._buffers | self._layout.ends.shaped(rows) | flag

    def _pack(self, rows: int, sections: Sections) -> jax.Array:
        sections = sections | {name: sections[name][:rows] for name in self._layout.ends.sections}
        sections[MAY_HAVE_NAN] = has_nan(sections, self._layout).astype(np.uint32)
        # XLA copies a section once more to change its width, so the buffer has that of the largest.
        width = max(self._layout.fixed.values(), key=lambda spec: spec.nbytes).dtype.itemsize
        parts = []
        for name, spec in self._places(rows).items():
            padding = (aligned(spec.nbytes) - spec.nbytes) // spec.dtype.itemsize
            flat = jnp.pad(sections[name].reshape(-1), (0, padding))
            if spec.dtype.itemsize < width:
                flat = flat.reshape(-1, width // spec.dtype.itemsize)
            parts.append(lax.bitcast_convert_type(flat, np.dtype(f"u{width}")).reshape(-1))
        return jnp.concatenate(parts)

    def _start_copy(self, array: jax.Array) -> jax.Array:
        if self.pinned:
            array = jax.device_put(array, array.sharding.with_memory_kind("pinned_host"), may_alias=False)
        else:
            array.copy_to_host_async()  # through a staging buffer, and then one thread's copy
        return array


def _arrived(copy: jax.Array) -> Array:
    """The copy's values, once they are there. Of pinned memory, NumPy gets a view."""
    return np.asarray(copy.block_until_ready())
