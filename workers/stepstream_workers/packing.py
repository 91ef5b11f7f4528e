"""Writes values into a chunk's sections on the device, and a worker's state to and from bytes."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import Column
from stepstream_workers.leaves import from_raw, is_key, raw, raw_shape

Sections = dict[str, Any]


def as_bits(leaf: Any, leading: int) -> Any:
    """The same bits as unsigned integers, with all axes after the `leading` ones made one."""
    leaf = jnp.asarray(raw(leaf))
    unsigned = np.dtype(f"u{leaf.dtype.itemsize}")
    bits = leaf.astype(unsigned) if leaf.dtype == bool else lax.bitcast_convert_type(leaf, unsigned)
    return bits.reshape(*leaf.shape[:leading], math.prod(leaf.shape[leading:]))


def _pairs(columns: Any, values: Any) -> list[tuple[Column, Any]]:
    pairs = zip(tree.leaves(columns), jax.tree.leaves(values), strict=True)
    return [(column, leaf) for column, leaf in pairs if column.spec.size]


def write(
    sections: Sections, columns: Any, values: Any, corner: tuple[Any, ...], axis: int | None
) -> Sections:
    """Puts `values`, in place, with their first record at `corner`.

    The values have the section's leading axes, but for `axis`, along which they are one record long.
    """
    sections = dict(sections)
    for column, leaf in _pairs(columns, values):
        bits = as_bits(leaf, len(corner) - (axis is not None))
        bits = bits if axis is None else jnp.expand_dims(bits, axis)
        start = [jnp.asarray(index, np.int32) for index in (*corner, column.offset)]
        section = sections[column.section]
        sections[column.section] = lax.dynamic_update_slice(
            section, bits, start, allow_negative_indices=False
        )
    return sections


def scatter(sections: Sections, columns: Any, values: Any, rows: Any) -> Sections:
    """Puts each of `values` at its row. Rows past the end are dropped."""
    sections = dict(sections)
    for column, leaf in _pairs(columns, values):
        place = sections[column.section].at[rows, column.offset : column.offset + column.spec.size]
        sections[column.section] = place.set(as_bits(leaf, 1), mode="drop")
    return sections


class StateCodec:
    """A tree of device arrays as flat bytes: its leaves in order, the widest elements first."""

    def __init__(self, like: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(like)
        self._raw = [raw_shape(leaf) for leaf in self._leaves]
        self._order = sorted(range(len(self._raw)), key=lambda i: -self._raw[i].dtype.itemsize)
        self._keys = [i for i, leaf in enumerate(self._leaves) if is_key(leaf)]
        self.nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in self._raw)

    def split(self, state: Any) -> Sections:
        """On the device: one flat array for each element width."""
        leaves = jax.tree.leaves(state)
        groups: dict[str, list[Any]] = {}
        for i in self._order:
            groups.setdefault(f"state{self._raw[i].dtype.itemsize}", []).append(as_bits(leaves[i], 0))
        return {name: jnp.concatenate(parts) for name, parts in groups.items()}

    def take(self, sections: dict[str, Array]) -> Array:
        """On the host: removes what `split` made from `sections`, and joins it."""
        parts = [
            sections.pop(name).view(np.uint8)
            for width in (8, 4, 2, 1)
            if (name := f"state{width}") in sections
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def join(self, state: Any) -> Array:
        """The same bytes as `split` and `take` give, for a state that is in the host's memory."""
        leaves = jax.tree.leaves(state)
        for i in self._keys:
            leaves[i] = raw(leaves[i])
        return np.concatenate([np.asarray(leaves[i]).reshape(-1).view(np.uint8) for i in self._order])

    def restore(self, data: Array) -> Any:
        if data.size != self.nbytes:
            raise ValueError(
                f"the saved state has {data.size} bytes, but this environment and policy keep {self.nbytes}; "
                "resume with the code and settings that saved it"
            )
        leaves: list[Any] = [None] * len(self._raw)
        offset = 0
        for i in self._order:
            plain = self._raw[i]
            size = plain.size * plain.dtype.itemsize
            leaf = jnp.array(data[offset : offset + size].view(plain.dtype).reshape(plain.shape))
            leaves[i] = from_raw(leaf, self._leaves[i])
            offset += size
        return jax.tree.unflatten(self._structure, leaves)
