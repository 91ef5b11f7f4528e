"""An episode's running length and return, in 32 bits each, for episodes of any length.

The length stops at MAX_LENGTH, so it never wraps round to look like an episode's start. The return is a plain
float32 sum while that is accurate. From then on each addition's rounding error is carried to the next, since
a plain sum drifts, and at 2**24 no longer grows by 1.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.layout import MAX_LENGTH

PLAIN_STEPS, PLAIN_RETURN = 4096, 2.0**24
"""Within both, no error is carried. Datasets chain their parts by hashes of a state that holds this sum."""


def count_step(length: jax.Array) -> jax.Array:
    """The length after one more step. It is read as unsigned, since a stored one may have overflowed."""
    return jnp.minimum(length.astype(np.uint32), MAX_LENGTH - 1).astype(np.int32) + 1


def add_reward(
    total: jax.Array, error: jax.Array, reward: jax.Array, length: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The return with the `length`-th reward, and what rounding has left out of it, agent by agent."""
    plain = total + reward
    added = plain - total
    error += (total - (plain - added)) + (reward - added)
    is_carried = (
        (length > PLAIN_STEPS) | (jnp.maximum(abs(total), abs(plain)) >= PLAIN_RETURN)
    ) & jnp.isfinite(error)
    error = jnp.where(is_carried, error, np.float32(0))
    total = plain + error
    return total, jnp.where(is_carried, error - (total - plain), np.float32(0))
