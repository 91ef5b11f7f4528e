"""Settings as data that JSON can hold, which is the same in every process that has the same settings.

An object in `kwargs` becomes text. Where its `repr` would not do, because that holds an address, lists a set
in no fixed order, or leaves part of the object out, the text ends in a hash of the object's content.
"""

import enum
import functools
import hashlib
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
HASHED = re.compile(r"(?s)(.*) \(content ([0-9a-f]{16})\)")
_UNRELIABLE = re.compile(r"0x[0-9a-fA-F]{6}|\{|\.\.\.|[aA]rray|tensor")
_SCALARS = (type(None), bool, int, float, str)


def plain(value: object) -> object:
    """`value` as lists, dicts and scalars. A function becomes its name, whatever its code."""
    if isinstance(value, enum.Enum):
        return ADDRESS.sub("", repr(value))
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {str(k) if isinstance(k, str) else ADDRESS.sub("", str(k)): plain(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if callable(value):
        return _name(value) if hasattr(value, "__qualname__") else _with_hash(_name(value), value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    text = repr(value)
    return _with_hash(ADDRESS.sub("", text), value) if _UNRELIABLE.search(text) else text


def unordered(text: str) -> str:
    """A `repr` without its addresses, and with the items between each pair of braces sorted."""
    text, count = ADDRESS.sub("", text), 1
    while count:
        text, count = re.subn(r"{([^{}]*)}", lambda hit: f"<{';'.join(sorted(hit[1].split(', ')))}>", text)
    return text


def _name(function: object) -> str:
    """A function's `module:qualname`, or that of an object's class."""
    if isinstance(function, functools.partial):
        return _name(function.func)
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}"


def _with_hash(text: str, root: object) -> str:
    """Adds a hash of all that `root` holds. Objects are numbered as they are met, so each is visited once."""
    met, numbers, digest = [root], {id(root): 0}, hashlib.sha256()
    for value in met:
        for part in _parts(value):
            if type(part) not in _SCALARS and numbers.setdefault(id(part), len(met)) == len(met):
                met.append(part)
            digest.update(f"{part if type(part) in _SCALARS else [numbers[id(part)]]!a},".encode())
        digest.update(b";")
    return f"{text} (content {digest.hexdigest()[:16]})"


def _parts(value: Any) -> Sequence[object]:
    """What `value` consists of, in an order that is the same in every process."""
    if isinstance(value, bytes | os.PathLike):
        return [repr(value)]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if callable(value) and hasattr(value, "__qualname__"):
        return [_name(value)]
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Set):  # Only their text can put the items in order.
        return sorted(unordered(repr(item)) for item in value)
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: unordered(repr(item[0])))
    if hasattr(value, "tobytes") and getattr(value, "dtype", object) != object:  # noqa: E721
        return [f"{value.dtype}{value.shape}", hashlib.sha256(value.tobytes()).hexdigest()]
    if hasattr(value, "tolist"):
        return [value.tolist()]
    if not callable(value) and not _UNRELIABLE.search(text := repr(value)):
        return [text]
    try:  # What pickle would send to a worker, so `__getstate__` can leave out whatever is no setting.
        return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]
    except Exception:  # Starting the workers reports what cannot be pickled.
        return [_name(value)]
