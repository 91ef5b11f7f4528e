"""Finds the lanes that ended, without a scan over all lanes (which XLA runs slowly on a CPU)."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SMALL = 128
"""Up to this many words, comparing all with all is faster than a running sum or a search."""


class EndedLanes:
    """`done: bool[envs]` as a bit set, with a running count for each word of 32 lanes."""

    def __init__(self, done: jax.Array) -> None:
        self._envs = done.shape[0]
        bits = jnp.pad(done, (0, -self._envs % 32)).reshape(-1, 32).astype(np.uint32)
        self._words = jnp.sum(bits << np.arange(32, dtype=np.uint32)[None], axis=1, dtype=np.uint32)
        self._counts = _count(self._words)
        if (n := len(self._words)) <= _SMALL:
            self._through = jnp.sum(jnp.where(np.tri(n, dtype=bool), self._counts[None], 0), 1, np.int32)
        else:
            self._through = jnp.cumsum(self._counts, dtype=np.int32)
        self.count = self._through[-1]

    def ranks(self) -> jax.Array:
        """`int32[envs]`: how many lower lanes ended."""
        lower = (np.uint32(1) << np.arange(32, dtype=np.uint32)) - np.uint32(1)
        ranks = (self._through - self._counts)[:, None] + _count(self._words[:, None] & lower[None])
        return ranks.reshape(-1)[: self._envs]

    def lanes(self, ranks: jax.Array) -> jax.Array:
        """The ended lane of each rank; `envs` or more where the rank is `count` or more."""
        method = "compare_all" if len(self._words) <= _SMALL else "scan_unrolled"
        index = jnp.searchsorted(self._through, ranks, side="right", method=method).astype(np.int32)
        word = self._words.at[index].get(mode="clip")
        rank = ranks - (self._through - self._counts).at[index].get(mode="clip")
        bit = jnp.zeros(ranks.shape, np.uint32)
        for half in (16, 8, 4, 2, 1):
            below = _count(word & ((np.uint32(1) << (bit + half)) - 1))
            bit = jnp.where(below <= rank, bit + half, bit)
        return index * 32 + bit.astype(np.int32)


def _count(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(np.int32)
