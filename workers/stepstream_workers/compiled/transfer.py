"""How a chunk reaches the host: as views on a CPU, and from an accelerator in one asynchronous copy.

The ends section has room for every step to end an episode, and is mostly empty. So a copy takes only its
first rows: as many as recent chunks have needed. A chunk with more ends than that costs a second copy.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream_proto.codec import Array, aligned
from stepstream_proto.layout import Layout
from stepstream_proto.spec import ArraySpec
from stepstream_workers.compiled.packing import Sections
from stepstream_workers.compiled.scan import Lanes, device_sections
from stepstream_workers.compiled.state import StateCodec
from stepstream_workers.nans import has_nan

END_SHARES = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
"""The sizes of a copy, by the share of its steps that may end an episode. Each is one small program."""
MAY_HAVE_NAN = "may_have_nan"
"""A further section, by which an accelerator spares the host from searching every chunk."""
_RECENT_CHUNKS = 64
_HEADROOM = 1.125


class Transfer(Protocol):
    """A way from the device to the host."""

    keeps_lanes: bool
    """Whether `finish` reads the lanes, which the next chunk then must not overwrite."""

    def compile(self) -> None: ...

    def begin(self, sections: Sections, lanes: Lanes) -> Any:
        """Starts on a chunk that may still be computing, and returns what `finish` needs. It never waits."""

    def finish(self, sections: Sections, begun: Any) -> tuple[dict[str, Array], Array]:
        """Waits for the sections and the resume state's bytes. The ends may have unused rows."""


class Views:
    """The transfer of a CPU, whose buffers NumPy reads where they are."""

    keeps_lanes = True

    def __init__(self, codec: StateCodec) -> None:
        self._codec = codec

    def compile(self) -> None:
        """There is nothing to compile."""

    def begin(self, sections: Sections, lanes: Lanes) -> Lanes:
        return lanes

    def finish(self, sections: Sections, begun: Lanes) -> tuple[dict[str, Array], Array]:
        return {name: np.asarray(part) for name, part in sections.items()}, self._codec.encode(begun)


class PackedCopy:
    """The transfer of an accelerator: it packs a chunk into one buffer, and copies that to pinned memory.

    `pinned` and `end_shares` may be changed before `compile`, to time their alternatives.
    """

    keeps_lanes = False

    def __init__(self, layout: Layout, codec: StateCodec) -> None:
        self._layout, self._codec = layout, codec
        self.pinned = any(memory.kind == "pinned_host" for memory in jax.devices()[0].addressable_memories())
        self.end_shares: tuple[float, ...] = END_SHARES
        self.second_copies = 0
        self._recent_ends: collections.deque[int] = collections.deque(maxlen=_RECENT_CHUNKS)
        state = jax.eval_shape(codec.to_sections, codec.like)
        self._fixed = layout.fixed | {name: ArraySpec.of(part) for name, part in state.items()}
        self._fixed[MAY_HAVE_NAN] = ArraySpec((1,), np.dtype(np.uint32))
        self._packers: dict[int, Any] = {}

    def compile(self) -> None:
        sections = shapes(device_sections(self._layout))
        for rows in {math.ceil(share * self._layout.spec.chunk_steps) for share in self.end_shares}:
            pack = jax.jit(functools.partial(self._pack, rows))
            self._packers[rows] = pack.lower(sections, self._codec.like).compile()

    def begin(self, sections: Sections, lanes: Lanes) -> tuple[int, Any]:
        wanted = _HEADROOM * max(self._recent_ends, default=math.inf)
        rows = min((rows for rows in self._packers if rows >= wanted), default=max(self._packers))
        return rows, self._start_copy(self._packers[rows](sections, lanes))

    def finish(self, sections: Sections, begun: tuple[int, Any]) -> tuple[dict[str, Array], Array]:
        rows, packed = begun
        data, offset, on_host = _arrived(packed).view(np.uint8), 0, {}
        for name, spec in self._places(rows).items():
            on_host[name] = data[offset : offset + spec.nbytes].view(spec.dtype).reshape(spec.shape)
            offset += aligned(spec.nbytes)
        self._recent_ends.append(int(on_host["ends_before"][-1]))
        if self._recent_ends[-1] > rows:
            # Whole, since a kernel that sliced them would wait behind the next chunk's.
            copies = {name: self._start_copy(sections[name]) for name in self._layout.ends.sections}
            on_host |= {name: _arrived(copy) for name, copy in copies.items()}
            del on_host[MAY_HAVE_NAN]  # which spoke only for the first rows
            self.second_copies += 1
        return on_host, self._codec.pop_encoded(on_host)

    def _places(self, rows: int) -> dict[str, ArraySpec]:
        return self._fixed | self._layout.ends.shaped(rows)

    def _pack(self, rows: int, sections: Sections, lanes: Lanes) -> Any:
        sections, parts = sections | self._codec.to_sections(lanes), []
        ends = {name: sections[name][:rows] for name in self._layout.ends.sections}
        sections[MAY_HAVE_NAN] = has_nan(sections | ends, self._layout).astype(np.uint32)[None]
        # XLA copies a section once more to change its width, so the buffer has that of the largest.
        width = max(self._layout.fixed.values(), key=lambda spec: spec.nbytes).dtype.itemsize
        for name, spec in self._places(rows).items():
            flat = sections[name][: spec.shape[0]].reshape(-1)
            flat = jnp.pad(flat, (0, (aligned(spec.nbytes) - spec.nbytes) // spec.dtype.itemsize))
            if spec.dtype.itemsize < width:
                flat = flat.reshape(-1, width // spec.dtype.itemsize)
            parts.append(lax.bitcast_convert_type(flat, np.dtype(f"u{width}")).reshape(-1))
        return jnp.concatenate(parts)

    def _start_copy(self, array: Any) -> Any:
        if self.pinned:
            return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"), may_alias=False)
        array.copy_to_host_async()  # through a staging buffer, and then one thread's copy
        return array


def shapes(specs: dict[str, ArraySpec]) -> Sections:
    return {name: jax.ShapeDtypeStruct(spec.shape, spec.dtype) for name, spec in specs.items()}


def _arrived(copy: Any) -> Array:
    """Of pinned memory, NumPy gets a view."""
    return np.asarray(copy.block_until_ready())
