"""The static parts of a model: what is compiled into a program, and so never travels with its arrays.

They are the fields that a pytree class keeps out of its leaves, and the leaves that are no arrays, such as an
Equinox layer's activation. Each side has its own copy, so the two are compared as text.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import sys
from collections.abc import Iterator, Mapping, Set
from typing import Literal

import numpy as np

from stepstream_proto import tree
from stepstream_proto.tree import Path, Tree

Numbers = tuple[type, ...]
"""The types of the Python numbers in an Equinox module that count as static."""
_SCALARS = bool, int, str, type(None)
_DEEPEST = 6
"""How far into a static value its text looks."""


def is_numeric(leaf: object) -> bool:
    """Whether it is a Python number, or an array of any library's."""
    return (hasattr(leaf, "dtype") and not callable(leaf)) or isinstance(leaf, (int, float, complex))


def is_key(leaf: object) -> bool:
    """Whether it is a typed key of JAX's, as `jax.random.key` makes, or the shape and dtype of one."""
    dtype = getattr(leaf, "dtype", None)
    return not isinstance(dtype, np.dtype) and str(dtype).startswith("key<")


def static_leaves(params: Tree, numbers: Numbers = ()) -> dict[Path, object]:
    """The leaves that are functions, other objects in a pytree class, or Equinox's numbers of those types."""
    return {path: value for path, value, kind in _parts(params, numbers) if kind == "static leaf"}


def describe_static(params: Tree, numbers: Numbers = ()) -> dict[str, str]:
    """Each static field and leaf as text, by its path."""
    return {tree.label(path): _text(value) for path, value, kind in _parts(params, numbers) if kind != "leaf"}


def check_static(params: Tree, expected: Mapping[str, str], what: str) -> None:
    """Raises ValueError naming the first static part that differs. One that `params` lacks does not."""
    if not expected:
        return
    found = {tree.label(path): value for path, value, _ in _parts(params, ())}
    for name, text in expected.items():
        if name in found and _text(found[name]) != text and not _repeats(found[name], text):
            raise ValueError(
                f"{what} differ at {name}, which is static: got {_text(found[name])}, expected {text}; "
                "only arrays can change, so set it back or make it an array"
            )


def _repeats(value: Tree, text: str) -> bool:
    """Whether it is that number once for each lane, as a time limit is in parameters made under `vmap`."""
    return getattr(value, "ndim", 0) == 1 and set(map(_text, np.unique(value))) == {text}


def _parts(
    node: Tree, numbers: Numbers, path: Path = (), around: tuple[Tree, ...] = ()
) -> Iterator[tuple[Path, object, Literal["leaf", "static leaf", "static field"]]]:
    """What a tree is made of, each part with its path. `around` are the nodes that hold this one."""
    children = tree.children(node)
    if children is None:
        is_held = type(node) in numbers and any(map(_is_equinox_module, around))
        is_object = not is_numeric(node) and (callable(node) or any(map(_is_registered, around)))
        yield path, node, "static leaf" if is_held or is_object else "leaf"
        return
    if len(path) > tree.MAX_DEPTH:
        tree.check_finite(around[0])
    if _is_registered(node):
        held = set(map(id, children.values()))
        is_numbered = all(isinstance(key, int) for key in children)
        for name, value in _attributes(node).items():
            # A class may flatten to other keys than its attributes' names, and may copy its containers.
            is_child = name in children or (is_numbered and id(value) in held)
            is_internal = name.startswith("_") and ("__" in name or type(value) not in (int, float, str))
            if not (is_child or is_internal or _holds_any(value, held)):
                yield (*path, name), value, "static field"
    for key, child in children.items():
        yield from _parts(child, numbers, (*path, str(key)), (*around, node))


def _is_registered(node: object) -> bool:
    return node is not None and not isinstance(node, (dict, list, tuple))


def _is_equinox_module(node: object) -> bool:
    return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))


def _holds_any(value: object, held: set[int]) -> bool:
    if type(value) in _SCALARS:
        return False
    return any(id(leaf) in held for leaf in tree.leaves(value) if hasattr(leaf, "shape"))


def _attributes(node: object) -> Mapping[str, object]:
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return getattr(node, "__dict__", {})


def _text(value: object, depth: int = _DEEPEST) -> str:
    """A value as text that is the same in every process: no address, and no module, such as `__main__`."""
    if not depth:
        return "..."
    if type(value) in _SCALARS or isinstance(value, (enum.Enum, str, bytes, range, np.dtype)):
        return repr(value)
    inner = functools.partial(_text, depth=depth - 1)
    if is_numeric(value) and not is_key(value):
        array = np.asarray(value)
        if array.ndim:
            return f"array {hashlib.sha256(array.tobytes()).hexdigest()[:8]}"
        return f"{array.item():.7g}" if array.dtype.kind == "f" else f"{array.item()}"  # as it may travel
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(inner, value))})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{inner(key)}: {inner(item)}' for key, item in value.items()))}}}"
    if isinstance(value, functools.partial):
        return f"partial{inner((value.func, value.args, value.keywords))}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__}{inner(_attributes(value))}"
    return str(getattr(value, "__name__", type(value).__name__))
