"""Plain trees, as they come off the wire, back in the user's own classes."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Collection, Container
from typing import TypeVar

import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.static import is_key, is_numeric
from stepstream_proto.tensors import is_tensor, tensor_like, to_numpy
from stepstream_proto.tree import Path, Tree

Record = TypeVar("Record")

_OBSERVATION_FIELDS = "obs", "next_obs", "init_obs", "first_obs", "goal_obs"
_RECORD_FIELDS = "step", "transitions"
_AS_IT_IS = "; for a part that changes its form, put None in like"


def as_like(stored: Tree, like: Tree, what: str, own: Container[str] = ()) -> Tree:
    """`stored` in the classes of `like`, with leaves matched by path.

    Each leaf is of the kind that `like` has there: a JAX array or typed key, a tensor, a Python number, or
    else a NumPy array. Where `like` has None or an empty container, `stored` comes as it is. Static parts are
    those of `like`, as are the leaves that `own` labels. What `like` holds twice, as NNX's tied layers, is
    one object again.
    """
    built: dict[int, tuple[Tree, Tree, Tree]] = {}

    def convert(stored: Tree, like: Tree, path: Path) -> Tree:
        if (children := tree.children(like)) is None:
            if stored is None and (tree.label(path) in own or not is_numeric(like)):
                return like
            if stored is None and type(like) in (bool, int, float):
                return None
        elif not children and type(like) in (dict, list, tuple, type(None)) and tree.leaves(stored):
            return stored
        found = tree.children(stored)
        if children is None and found is None:
            return _as(like, stored, path, what)
        named, theirs = ({str(key): each for key, each in (side or {}).items()} for side in (children, found))
        if children is None or found is None:
            _check_paths(_leaf_paths(stored, path), _leaf_paths(like, path), what)
        _check_paths(_only_in(theirs, named, path), _only_in(named, theirs, path), what)
        made = tree.maker(like)([convert(theirs.get(k), child, (*path, k)) for k, child in named.items()])
        if isinstance(like, dict | list | tuple | None):
            return made
        _, first_stored, first = built.setdefault(id(like), (like, stored, made))
        pairs = zip(tree.leaves(first_stored), tree.leaves(stored), strict=False)
        return first if first is made or all(np.array_equal(*pair) for pair in pairs) else made

    tree.check_finite(like, "like=")
    return stored if like is None else convert(stored, like, ())


def _only_in(children: dict[str, Tree], others: Container[str], path: Path) -> list[Path]:
    return [p for key in children if key not in others for p in _leaf_paths(children[key], (*path, key))]


def _leaf_paths(node: Tree, prefix: Path) -> list[Path]:
    return [(*prefix, *path) for path, leaf in tree.items(node) if not callable(leaf)]


def observations_like(like: Tree, spec: Spec) -> Callable[[Record], Record]:
    """A function that gives a record with its observations in the classes of `like`. It copies no array."""
    if like is None:
        return lambda record: record
    stored, own = tree.flatten(spec.obs)[1].paths(), tree.flatten(like)[1].paths()
    _check_paths(stored, own, "the observations", "")
    order, build = [stored.index(path) for path in own], tree.builder_like(like)

    def convert(record: Tree) -> Tree:
        fields = record._asdict()
        for name in fields.keys() & _OBSERVATION_FIELDS:
            fields[name] = build(map(tree.leaves(fields[name]).__getitem__, order))
        for name in fields.keys() & _RECORD_FIELDS:
            fields[name] = convert(fields[name])
        return record._replace(**fields)

    return convert


def _check_paths(stored: Collection[Path], own: Collection[Path], what: str, fix: str = _AS_IT_IS) -> None:
    lacking, surplus = sorted(set(stored) - set(own)), sorted(set(own) - set(stored))
    if lacking or surplus:
        faults = [f"has nothing at {tree.label(path)}" for path in lacking[:1]]
        faults += [f"has a leaf at {tree.label(path)} that they lack" for path in surplus[:1]]
        raise ValueError(f"like= does not fit {what}: it {' and '.join(faults)}{fix}")


def _as(like: Tree, value: Tree, path: Path, what: str) -> Tree:
    """A stored leaf as a leaf of the kind of `like`."""
    if not (is_numeric(like) and is_numeric(value)):
        return value
    if isinstance(like, enum.Enum):
        return type(like)(np.asarray(value).item())
    if type(like) in (bool, int, float) and not np.ndim(value):
        # A float travels in 32 bits, and one that has not changed should not come back rounded.
        return like if type(like) is float and like == value else np.asarray(value).item()
    jax = sys.modules.get("jax")
    if jax and is_key(like):
        return typed_key(_checked(jax.eval_shape(jax.random.key_data, like), value, path, what), like)
    if is_tensor(like):
        return tensor_like(_checked(to_numpy(like), value, path, what), like)
    array = _checked(like if hasattr(like, "dtype") else np.asarray(like), value, path, what)
    if jax and isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return jax.device_put(array, like.sharding if getattr(like, "committed", True) else None)
    return array


def typed_key(words: Tree, like: Tree) -> Tree:
    """Raw words as a key of the same implementation as `like`."""
    jax = sys.modules["jax"]
    impls = []  # `like` may be only a shape and dtype, and key_impl wants an array
    jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), like)
    return jax.random.wrap_key_data(words, impl=impls[0])


def _checked(like: Tree, value: Tree, path: Path, what: str) -> Array:
    array = value if isinstance(value, np.ndarray) else np.asarray(value, np.result_type(like.dtype, value))
    if (found := ArraySpec.of(array)) != (own := ArraySpec.of(like)):
        raise ValueError(
            f"like= does not fit {what}: it has {own} at {tree.label(path)}, and they {found}{_AS_IT_IS}"
        )
    return array
