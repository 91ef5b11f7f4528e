"""Parameter trees (weights, or an environment's) as bytes, on the wire and in files."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np
import numpy.typing as npt

from stepstream_proto import codec, tree
from stepstream_proto.codec import Array, Buffer, DecodeError
from stepstream_proto.files import EnvelopeFormat
from stepstream_proto.spec import ArraySpec
from stepstream_proto.static import describe_static, is_key, is_numeric, static_leaves
from stepstream_proto.tensors import to_numpy
from stepstream_proto.tree import Structure, Tree

_FILE = EnvelopeFormat("params_version", version=1)
Signature = dict[tree.Path, ArraySpec]
"""The shape and dtype of each leaf of a tree."""
_PYTHON_DTYPES: dict[type, npt.DTypeLike] = {bool: np.bool_, int: np.int32, float: np.float32}
_PLAIN = bool, float, str, bytes
_paths = functools.lru_cache(maxsize=8)(Structure.paths)
_without = functools.lru_cache(maxsize=8)(Structure.without)


class _Stored(TypedDict):
    """A tree as it is packed."""

    structure: Structure
    leaves: list[Tree]


def encode_params(
    params: Tree, expected: Callable[[], Signature] = dict, on_nan: Callable[[str], None] | None = None
) -> Array:
    """A tree of JAX arrays, PyTorch tensors or Python numbers as bytes. Static leaves become None.

    As in JAX, a number takes on the dtype that is `expected` of it, if that is of its kind or a wider one,
    and otherwise has 32 bits. `on_nan` is given the first leaf's path that has a NaN.
    """
    stored = _as_arrays(params, expected)
    packed = codec.pack(stored)
    if on_nan is not None and _may_hold_nan(stored["leaves"], packed):
        for path, leaf in zip(_paths(stored["structure"]), stored["leaves"], strict=True):
            if np.isnan(leaf).any():
                on_nan(tree.label(path))
                break
    return packed


def _may_hold_nan(arrays: list[Array], packed: Array) -> bool:
    """False if none of the arrays has a NaN, by one pass over them all where their floats are float32."""
    dtypes = {array.dtype for array in arrays}
    if any(dtype.kind not in "biu" and dtype != np.float32 for dtype in dtypes):
        return True
    data = codec.array_bytes(packed)
    return math.isnan(data[: data.size // 4 * 4].view(np.float32).max(initial=0))


def decode_params(buffer: Buffer) -> Tree:
    """What `encode_params` was given, as a tree of views of `buffer`. Raises only DecodeError."""
    return _from_data(codec.unpack(buffer))


def encode_state(state: Tree) -> Array:
    """A learner's state as bytes. Unlike in weights, Python's numbers and text stay as they are."""

    def convert(path: tree.Path, leaf: Tree) -> object:
        if type(leaf) is int:
            return [hex(leaf)]  # of any size, as in a NumPy generator's state
        if type(leaf) not in _PLAIN and not is_numeric(leaf):
            raise ValueError(
                f"the leaf at {tree.label(path)} is a {type(leaf).__name__}, which cannot be saved; "
                "give its state as arrays, numbers and text, in dicts, lists and tuples"
            )
        return leaf if type(leaf) in _PLAIN else _to_numpy(path, leaf, dict)

    functions = frozenset(path for path, leaf in tree.items(state) if _is_function(leaf))
    stored = _store(*tree.flatten(state), convert, functions)
    return codec.pack({**stored, "static": describe_static(state)})


def decode_state(buffer: Buffer) -> tuple[Tree, dict[str, str]]:
    """What `encode_state` was given, in fresh arrays, and its static fields as text."""
    data = codec.unpack(np.array(buffer))
    structure = Structure.from_data(data["structure"])
    leaves = [int(leaf[0], 16) if isinstance(leaf, list) else leaf for leaf in data["leaves"]]
    stored = set(map(tree.label, structure.paths()))
    return structure.unflatten(leaves), {name: t for name, t in data["static"].items() if name not in stored}


def _is_function(leaf: object) -> bool:
    """Whether it is a function, and not an object that can be called but may have a state to lose."""
    return callable(leaf) and (hasattr(leaf, "__name__") or isinstance(leaf, functools.partial))


def _as_arrays(params: Tree, expected: Callable[[], Signature] = dict) -> _Stored:
    """The tree with NumPy arrays for leaves, and None for the static ones."""
    leaves, structure = tree.flatten(params)
    for leaf in leaves:  # all at once: from an accelerator, each would be a round trip of its own
        if hasattr(leaf, "copy_to_host_async"):
            leaf.copy_to_host_async()
    others = {
        path: leaf for path, leaf in zip(_paths(structure), leaves, strict=True) if not is_numeric(leaf)
    }
    # A function is static wherever it is. Only another object needs a look at the classes around it.
    static = others if all(map(callable, others.values())) else static_leaves(params)
    return _store(leaves, structure, lambda path, leaf: _to_numpy(path, leaf, expected), frozenset(static))


def _store(
    leaves: list[Tree],
    structure: Structure,
    convert: Callable[[tree.Path, Tree], object],
    left_out: frozenset[tree.Path],
) -> _Stored:
    items = zip(_paths(structure), leaves, strict=True)
    kept = [convert(path, leaf) for path, leaf in items if path not in left_out]
    return {"structure": _without(structure, left_out) if left_out else structure, "leaves": kept}


def _from_data(data: Mapping[str, Tree]) -> Tree:
    try:
        structure, leaves = Structure.from_data(data["structure"]), data["leaves"]
        if len(structure.paths()) != len(leaves) or not all(isinstance(a, np.ndarray) for a in leaves):
            raise ValueError("its arrays do not fit its tree")
        return structure.unflatten(leaves)
    except (KeyError, TypeError, ValueError, IndexError, RecursionError) as error:
        raise DecodeError(f"not a parameter tree: {error}") from error


def signature(params: Tree) -> Signature:
    """The shape and dtype of each leaf, by its path."""
    return {path: ArraySpec.of(leaf) for path, leaf in tree.items(params)}


def check_same(found: Signature, expected: Signature, what: str) -> None:
    """Raises ValueError naming the first leaf that is missing, new, or of another shape or dtype."""
    for path in {**expected, **found}:
        if found.get(path) != expected.get(path):
            strays = [f" (but something at {tree.label(new)})" for new in found if new not in expected]
            got = found.get(path, "".join(["nothing", *strays[:1]]))
            widths = {getattr(side.get(path), "dtype", np.dtype(bool)).itemsize for side in (found, expected)}
            hint = " (workers follow the script's jax_enable_x64)" if widths == {4, 8} else ""
            raise ValueError(
                f"{what} differ at {tree.label(path)}: got {got}, expected "
                f"{expected.get(path, 'nothing')}; the tree, shapes and dtypes must stay those of "
                f"version 0{hint}"
            )


def save_params(path: str | os.PathLike[str], params: Tree) -> None:
    """Writes a tree of arrays, with a checksum. The file appears whole or not at all."""
    _FILE.write(path, _as_arrays(params))


def load_params(path: str | os.PathLike[str]) -> Tree:
    """Reads what `save_params` wrote, as NumPy arrays. Nothing is unpickled or imported."""
    try:
        return _from_data(_FILE.decode(np.fromfile(path, np.uint8)))
    except DecodeError as error:
        raise DecodeError(f"{os.fspath(path)} is not a sound file from save_params: {error}") from None


def _to_numpy(path: tree.Path, leaf: Tree, expected: Callable[[], Signature]) -> Array:
    own = getattr(leaf, "dtype", None)
    if isinstance(own, np.dtype) and own.kind in "biuf" and hasattr(leaf, "__array__"):
        return np.asarray(leaf)
    dtype = _PYTHON_DTYPES.get(type(leaf))
    if dtype and (spec := expected().get(path)) and np.result_type(spec.dtype, leaf) == spec.dtype:
        dtype = spec.dtype
    if is_key(leaf):  # which travels as its raw words
        leaf = sys.modules["jax"].random.key_data(leaf)
    try:
        array = to_numpy(leaf) if dtype is None else np.asarray(leaf, dtype)
        codec.dtype_named(array.dtype.name)
    except OverflowError:
        raise ValueError(f"the leaf at {tree.label(path)} is {leaf}, too large for 32 bits") from None
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the leaf at {tree.label(path)} is a {type(leaf).__name__}, not a numeric array"
        ) from error
    return array
