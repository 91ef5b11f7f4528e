"""Pickles the pytree classes of a script or notebook so that they arrive as pytrees.

cloudpickle sends such a class by value: an empty class, and then its attributes. That loses its registration
with JAX, or worse: a base that registers its subclasses, as Equinox's and Flax's do, registers it without
fields. Here the empty class has its fields from the start, and is registered once it is whole.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

from stepstream_workers.suites.layers import put_together, suite_of, take_apart

Register = Callable[[type], Any]
_arrived: dict[int, type] = {}
"""By their ids in the sender, so that a class is one class though it comes in several pickles."""

log = logging.getLogger("stepstream")


def with_pytree_classes(pickler: Any) -> Any:
    """A subclass of cloudpickle's Pickler, or of Ray's copy of it."""

    def reducer_override(self: Any, value: Any) -> Any:
        if _forwards(value) and suite_of(value):
            bare, layers = take_apart(value)
            if layers:  # pickle would ask an empty wrapper for `__setstate__`, which it forwards for ever
                return put_together, (bare, layers)
        if isinstance(value, getattr(sys.modules.get("jax"), "custom_vjp", ())):
            return _blank, (type(value),), vars(value)  # its `__new__` cannot be called without arguments
        reduced = pickler.reducer_override(self, value)
        is_by_value = isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6
        if not (is_by_value and _is_registered(value)):
            return reduced
        make, arguments, state, _, _, set_state = reduced
        if _is_dataclass(value):
            fields = {each.name: (each.init, dict(each.metadata)) for each in dataclasses.fields(value)}
            bases = vars(value).get("__orig_bases__", value.__bases__)
            make, arguments = (
                _empty_class,
                (id(value), type(value), value.__name__, bases, value.__module__, fields),
            )
        return make, arguments, (set_state, state, _registration(value)), None, None, _finish

    return type("PytreePickler", (pickler,), {"reducer_override": reducer_override})


def _forwards(value: Any) -> bool:
    return not isinstance(value, type | types.ModuleType) and hasattr(type(value), "__getattr__")


def _is_dataclass(cls: Any) -> bool:
    return dataclasses.is_dataclass(cls)


def _blank(cls: type) -> Any:
    """An instance on which none of the class's own code has run."""
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    return builtin.__new__(cls)


def _is_registered(cls: type) -> bool:
    if "jax" not in sys.modules or (issubclass(cls, tuple) and not hasattr(cls, "tree_unflatten")):
        return False
    try:
        return not sys.modules["jax"].tree_util.all_leaves([_blank(cls)])
    except TypeError:  # it can have no instance
        return False


def _registration(cls: Any) -> Register | None:
    """What registers the class as it is registered here, if that can be told from the outside."""
    import jax

    if hasattr(cls, "tree_unflatten"):
        if hasattr(cls, "tree_flatten_with_keys"):
            return jax.tree_util.register_pytree_with_keys_class
        return jax.tree_util.register_pytree_node_class
    if register := _as_dataclass(cls):
        return register
    if not any(_is_registered(base) for base in cls.__mro__[1:]):  # whose own code registers it again
        log.warning(
            "workers will not know %s as a pytree, since JAX does not give back the functions that it was "
            "registered with. If they need it, use register_pytree_node_class or register_dataclass, or "
            "move it to a module",
            cls.__name__,
        )
    return None


def _as_dataclass(cls: Any) -> Register | None:
    """Flattens an instance whose fields are markers, to see which become leaves and which stay static."""
    import jax

    fields = dataclasses.fields(cls) if _is_dataclass(cls) else ()
    instance, markers = _blank(cls), {field.name: object() for field in fields}
    try:
        for name, marker in markers.items():
            object.__setattr__(instance, name, marker)
        structure: Any
        pairs, structure = jax.tree.flatten_with_path(instance)
    except Exception:  # its own flattening looks into the values
        return None
    _, static = structure.node_data()
    if static is instance:
        return jax.tree_util.register_static
    data = [name for (key, *_), leaf in pairs if markers.get(name := getattr(key, "name", "")) is leaf]
    meta = [name for name, marker in markers.items() if marker in jax.tree.leaves(static)]
    dropped = [field.name for field in fields if field.init and field.name not in data + meta]
    if len(data) != len(pairs) or not _is_dataclass(cls):
        return None
    return functools.partial(_register_dataclass, data, meta, dropped)


def _register_dataclass(data: list[str], meta: list[str], dropped: list[str], cls: type) -> None:
    import jax

    jax.tree_util.register_dataclass(cls, data, meta, dropped)


def _empty_class(
    identity: int,
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    module: str,
    fields: dict[str, tuple[bool, Any]],
) -> type:
    body = {key: dataclasses.field(init=init, metadata=m, kw_only=True) for key, (init, m) in fields.items()}
    body |= {"__module__": module, "__annotations__": dict.fromkeys(fields, Any)}
    if identity not in _arrived:
        _arrived[identity] = types.new_class(
            name, bases, {"metaclass": metaclass}, lambda own: own.update(body)
        )
    return _arrived[identity]


def _finish(cls: type, state: tuple[Callable[[type, Any], Any], Any, Register | None]) -> None:
    set_state, attributes, register = state
    set_state(cls, attributes)
    if register is not None and not _is_registered(cls):
        register(cls)
