"""The dtypes of a tree's leaves: typed keys, which travel as their raw words, and weak types."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto import codec, tree
from stepstream_proto import params as wire
from stepstream_proto.like import typed_key
from stepstream_proto.pytrees import Action, Params
from stepstream_proto.spaces import Space, parts
from stepstream_proto.spec import ArraySpec
from stepstream_proto.static import Numbers, is_numeric, static_leaves
from stepstream_proto.static import is_key as is_key
from stepstream_proto.tree import Tree
from stepstream_workers.keys import spread
from stepstream_workers.loading.job import JobError, as_job_error

KEY = jax.ShapeDtypeStruct((2,), np.uint32)
"""A lane's key, to trace with."""


def shape_of(leaf: Tree, *leading: int) -> jax.ShapeDtypeStruct:
    """A leaf's shape and dtype, after any `leading` axes."""
    return jax.ShapeDtypeStruct((*leading, *leaf.shape), leaf.dtype)


def raw(leaf: Tree) -> Tree:
    """A typed key's words; any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def raw_shape(leaf: Tree) -> Tree:
    """The shape and dtype of `raw(leaf)`, for a leaf that may be no more than a shape and dtype itself."""
    return jax.eval_shape(raw, leaf) if is_key(leaf) else leaf


def from_raw(words: Tree, like: Tree) -> Tree:
    """A typed key of its words, where `like` is one; any other leaf as it is."""
    return typed_key(words, like) if is_key(like) else words


def as_default_key(key: jax.Array) -> jax.Array:
    """A lane's two words as a raw key of the implementation that JAX is set to, which may have more."""
    words = _key_words(jax.config.jax_default_prng_impl)  # type: ignore[attr-defined]
    return key if words == 2 else jnp.concatenate([spread(key, np.arange(1, words), jnp)[:, 1], key[:1]])


@functools.cache
def _key_words(impl: str) -> int:
    return int(jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=impl))).size)


def strong(values: Tree) -> Tree:
    """Python numbers and weakly typed arrays as arrays of a fixed dtype, without compiling anything."""

    def fix(leaf: Tree) -> Tree:
        if isinstance(leaf, jax.Array) and is_key(leaf):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind in "OUS":
            raise JobError(f"params and states may hold only arrays and numbers, not a {type(leaf).__name__}")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(fix, values)


def numpy_weights(params: Params) -> Tree:
    """A HostPolicy's params as a learner's would arrive: NumPy arrays, each of its own dtype."""
    with as_job_error():
        plain = dict(tree.items(wire.decode_params(wire.encode_params(params))))
    return tree.builder_like(params)(plain[path] for path, _ in tree.items(params))


def split_static(params: Params, numbers: Numbers) -> tuple[Tree, Callable[[Tree], Tree]]:
    """`params` with None for each leaf that is no number, and a function that puts the static leaves back."""
    if not (static := static_leaves(params, numbers)):
        return params, lambda arrays: arrays
    items, build = tree.items(params), tree.builder_like(params)

    def join(arrays: Tree) -> Tree:
        leaves = dict(tree.items(arrays)) | static
        return build(leaves[path] for path, _ in items)

    return build(None if path in static and not is_numeric(leaf) else leaf for path, leaf in items), join


def cast(values: Tree, like: Tree) -> Tree:
    """`values` in the dtypes of `like`."""

    def one(leaf: Tree, target: Tree) -> Tree:
        return leaf if is_key(target) else jax.lax.convert_element_type(leaf, target.dtype)

    return jax.tree.map(one, values, like)


def specs(values: Tree) -> Tree:
    """An ArraySpec for each leaf, as it travels."""
    return tree.map_leaves(lambda leaf: ArraySpec.of(raw_shape(leaf)), values)


def zero_action(space: Space) -> Action:
    """Zeros of an action's shapes and dtypes."""
    return tree.map_leaves(
        lambda part: np.zeros(part.shape, jax.dtypes.canonicalize_dtype(part.dtype)), parts(space)
    )


class ParamsDecoder:
    """Decodes trees of parameters into the node types of `like`, and refuses any other change.

    One version's header is the next one's, so where each leaf lies is worked out once.
    """

    def __init__(self, like: Tree, what: str) -> None:
        self._like, self._what, self._structure = like, what, jax.tree.structure(like)
        self._keys = {i: leaf for i, leaf in enumerate(jax.tree.leaves(like)) if is_key(leaf)}
        self._header: object = None
        self._places: list[tuple[tuple[int, ...], np.dtype[np.generic], int]] = []

    def decode(self, encoded: codec.Buffer) -> Tree:
        """The tree, with NumPy leaves that are aligned so that JAX on a CPU uses them where they are."""
        data = codec.empty_bytes(len(encoded))
        data[:] = np.frombuffer(encoded, np.uint8)
        if self._header is None or codec.header(data) != self._header:
            plain = wire.decode_params(data)
            with as_job_error():
                wire.check_same(wire.signature(plain), dict(tree.items(specs(self._like))), self._what)
            by_path = dict(tree.items(plain))
            found = [by_path[path] for path, _ in tree.items(self._like)]
            self._places = [(a.shape, a.dtype, a.ctypes.data - data.ctypes.data) for a in found]
            self._header = codec.header(data)
        leaves = [np.ndarray(shape, dtype, data.data, offset) for shape, dtype, offset in self._places]
        for i, like in self._keys.items():
            leaves[i] = from_raw(leaves[i], like)
        return jax.tree.unflatten(self._structure, leaves)
