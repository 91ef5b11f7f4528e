"""The dtypes of a tree's leaves: typed keys, which travel as their raw words, and weak types."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto import params as wire
from stepstream_proto import tree
from stepstream_proto.spec import ArraySpec


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def raw(leaf: Any) -> Any:
    """A typed key's words; any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def raw_shape(leaf: Any) -> Any:
    """The shape and dtype of `raw(leaf)`, for a leaf that may be no more than a shape and dtype itself."""
    return jax.eval_shape(raw, leaf) if is_key(leaf) else leaf


def from_raw(words: Any, like: Any) -> Any:
    """Undoes `raw`."""
    return jax.random.wrap_key_data(words, impl=like.dtype._impl) if is_key(like) else words


def strong(values: Any) -> Any:
    """Python numbers and weakly typed arrays as arrays of a fixed dtype, without compiling anything."""

    def fix(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and is_key(leaf):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind in "OUS":
            raise ValueError(
                f"params and states may hold only arrays and numbers, not a {type(leaf).__name__}"
            )
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(fix, values)


def cast(values: Any, like: Any) -> Any:
    def one(leaf: Any, target: Any) -> Any:
        return leaf if is_key(target) else jax.lax.convert_element_type(leaf, target.dtype)

    return jax.tree.map(one, values, like)


def specs(values: Any) -> Any:
    return tree.map_leaves(lambda leaf: ArraySpec.of(raw_shape(leaf)), values)


def conform(plain: Any, like: Any, what: str) -> Any:
    """The leaves of a decoded tree, in the node types of `like`. Refuses any other change."""
    wire.check_same(wire.signature(plain), dict(tree.items(specs(like))), what)
    by_path = dict(tree.items(plain))
    leaves = [from_raw(by_path[path], old) for path, old in tree.items(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
