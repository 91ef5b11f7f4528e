"""Brings a chunk from an accelerator to the host in one asynchronous copy.

The ends section has room for every step to end an episode, and is mostly empty. Its first rows travel with
the other sections; only a chunk with more ends than that costs a second copy.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream_proto.codec import Array, aligned
from stepstream_proto.layout import Layout
from stepstream_proto.spec import ArraySpec
from stepstream_workers.packing import Sections


class Parcel:
    """The places of a chunk's sections in one flat `uint32` buffer."""

    def __init__(self, layout: Layout, state: Mapping[str, ArraySpec]) -> None:
        self._ends = layout.ends
        self._rows = -(-layout.spec.chunk_steps // 16)
        self._specs = layout.fixed | dict(state) | layout.ends.shaped(self._rows)

    def pack(self, sections: Sections) -> Any:
        """On the device."""
        parts = []
        for name, spec in self._specs.items():
            flat = sections[name][: spec.shape[0]].reshape(-1)
            flat = jnp.pad(flat, (0, (aligned(spec.nbytes) - spec.nbytes) // spec.dtype.itemsize))
            if spec.dtype.itemsize < 4:
                flat = flat.reshape(-1, 4 // spec.dtype.itemsize)
            parts.append(lax.bitcast_convert_type(flat, np.uint32).reshape(-1))
        return jnp.concatenate(parts)

    def unpack(self, packed: Any, on_device: Sections) -> dict[str, Array]:
        """On the host: views of the one buffer, but for ends that did not fit it."""
        data, offset, sections = np.asarray(packed).view(np.uint8), 0, {}
        for name, spec in self._specs.items():
            sections[name] = data[offset : offset + spec.nbytes].view(spec.dtype).reshape(spec.shape)
            offset += aligned(spec.nbytes)
        if (n_ends := int(sections["ends_before"][-1])) > self._rows:
            rows = 1 << (n_ends - 1).bit_length()  # each length of slice compiles once
            sections |= {name: np.asarray(on_device[name][:rows]) for name in self._ends.sections}
        return sections
