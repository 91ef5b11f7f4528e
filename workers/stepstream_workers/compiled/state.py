"""A worker's lanes as the flat bytes of a resume state, and back.

The bytes are the leaves in order, the widest elements first. The rounding errors of the lanes' returns follow
them only if one is not zero, which takes a very long episode: stored states mostly end without them.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.codec import Array
from stepstream_workers.compiled.packing import Sections, as_bits
from stepstream_workers.compiled.scan import Lanes
from stepstream_workers.leaves import from_raw, raw, raw_shape
from stepstream_workers.loading.job import JobError


class StateCodec:
    """The codec for lanes of the shapes and dtypes of `like`. `nbytes` leaves out the rounding errors."""

    def __init__(self, like: Lanes) -> None:
        self.like = like
        self._leaves, self._structure = jax.tree.flatten(_without_errors(like))
        self._raw = [raw_shape(leaf) for leaf in self._leaves]
        self._order = sorted(range(len(self._raw)), key=lambda i: -self._raw[i].dtype.itemsize)
        self._keys = [i for i, leaf in enumerate(self._leaves) if leaf is not self._raw[i]]
        self.nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in self._raw)

    def encode(self, lanes: Lanes) -> Array:
        """For lanes that are in the host's memory."""
        leaves = jax.tree.leaves(_without_errors(lanes))
        for i in self._keys:
            leaves[i] = raw(leaves[i])
        return _join([np.asarray(leaves[i]) for i in self._order], np.asarray(lanes.agent.return_error))

    def to_sections(self, lanes: Lanes) -> Sections:
        """On the device: one flat array for each element width, to travel with a chunk's sections."""
        leaves = jax.tree.leaves(_without_errors(lanes))
        groups: dict[str, list[Any]] = {"state_errors": [lanes.agent.return_error.reshape(-1)]}
        for i in self._order:
            groups.setdefault(f"state{self._raw[i].dtype.itemsize}", []).append(as_bits(leaves[i], 0))
        return {name: jnp.concatenate(parts) for name, parts in groups.items()}

    def pop_encoded(self, sections: dict[str, Array]) -> Array:
        """On the host: removes what `to_sections` made, and returns the same bytes as `encode`."""
        parts = [sections.pop(name) for width in (8, 4, 2, 1) if (name := f"state{width}") in sections]
        return _join(parts, sections.pop("state_errors"))

    def decode(self, data: Array) -> Lanes:
        errors = np.zeros(self.like.agent.return_error.shape, np.float32)
        if data.size == self.nbytes + errors.nbytes:
            errors = data[self.nbytes :].view(np.float32).reshape(errors.shape)
        elif data.size != self.nbytes:
            raise JobError(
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
        lanes: Lanes = jax.tree.unflatten(self._structure, leaves)
        return lanes._replace(agent=lanes.agent._replace(return_error=jnp.array(errors)))


def _without_errors(lanes: Lanes) -> Lanes:
    return lanes._replace(agent=lanes.agent._replace(return_error=None))


def _join(parts: list[Array], errors: Array) -> Array:
    flat = [part.reshape(-1).view(np.uint8) for part in ([*parts, errors] if errors.any() else parts)]
    return flat[0] if len(flat) == 1 else np.concatenate(flat)
