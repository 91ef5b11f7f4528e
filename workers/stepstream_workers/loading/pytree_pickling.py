"""Pickles the pytree classes of a script or notebook so that they arrive as pytrees.

cloudpickle sends such a class by value: an empty class, and then its attributes. That loses its registration
with JAX, or worse: a base that registers its subclasses, as Equinox's and Flax's do, registers it without
fields. Here the empty class has its fields from the start, and is registered once it is whole.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import logging
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

Register = Callable[[type], object]
_arrived: dict[int, type] = {}
"""The classes that have arrived, by their ids in the sender, so that one in several pickles is one class."""

_OWN_PICKLING = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__slots__"

log = logging.getLogger("stepstream")


def dumps(value: object, pickler: type[pickle.Pickler]) -> bytes:
    """The value, pickled by cloudpickle's Pickler or Ray's copy of it, with its pytree classes."""

    def reducer_override(self: pickle.Pickler, value: object) -> object:
        # pickle would ask an empty wrapper for `__setstate__`, which it forwards for ever; and it would call
        # the `__new__` of a `custom_vjp` without arguments.
        is_wrapper = _forwards(value) and type(value) not in self.dispatch_table
        if is_wrapper or isinstance(value, getattr(sys.modules.get("jax"), "custom_vjp", ())):
            return _blank, (type(value),), vars(value), None, None, _set_attributes
        reduced: Any = pickler.reducer_override(self, value)
        is_by_value = isinstance(reduced, tuple) and len(reduced) == 6
        if not (isinstance(value, type) and is_by_value and _is_registered(value)):
            return reduced
        make, arguments, state, _, _, set_state = reduced
        if dataclasses.is_dataclass(value):
            fields = {each.name: (each.init, dict(each.metadata)) for each in dataclasses.fields(value)}
            bases = vars(value).get("__orig_bases__", value.__bases__)
            make, arguments = (
                _empty_class,
                (id(value), type(value), value.__name__, bases, value.__module__, fields),
            )
        return make, arguments, (set_state, state, _registration(value)), None, None, _finish

    file = io.BytesIO()
    type("PytreePickler", (pickler,), {"reducer_override": reducer_override})(file).dump(value)
    return file.getvalue()


def _forwards(value: object) -> bool:
    """Whether it has a `__getattr__`, as a suite's wrappers do, and would be pickled as its `__dict__`."""
    cls = type(value)
    if not hasattr(cls, "__getattr__") or _builtin_base(cls) is not object:
        return False
    return not any(vars(base).get(name) for base in cls.__mro__[:-1] for name in _OWN_PICKLING)


def _set_attributes(instance: object, attributes: dict[str, object]) -> None:
    vars(instance).update(attributes)


def _builtin_base(cls: type) -> type[object]:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def _blank(cls: type) -> object:
    """An instance on which none of the class's own code has run."""
    return _builtin_base(cls).__new__(cls)


def _is_registered(cls: type) -> bool:
    """Whether JAX knows the class as a pytree."""
    if "jax" not in sys.modules or (issubclass(cls, tuple) and not hasattr(cls, "tree_unflatten")):
        return False
    try:
        return not sys.modules["jax"].tree_util.all_leaves([_blank(cls)])
    except TypeError:  # it can have no instance
        return False


def _registration(cls: type) -> Register | None:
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


def _as_dataclass(cls: type) -> Register | None:
    """What registers a dataclass again. An instance of markers shows which fields are leaves."""
    import jax

    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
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
    if len(data) != len(pairs) or not dataclasses.is_dataclass(cls):
        return None
    register = jax.tree_util.register_dataclass
    return functools.partial(register, data_fields=data, meta_fields=meta, drop_fields=dropped)


def _empty_class(
    identity: int,
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    module: str,
    fields: dict[str, tuple[bool, dict[str, object]]],
) -> type:
    body = {key: dataclasses.field(init=init, metadata=m, kw_only=True) for key, (init, m) in fields.items()}
    body |= {"__module__": module, "__annotations__": dict.fromkeys(fields, Any)}
    if identity not in _arrived:
        _arrived[identity] = types.new_class(
            name, bases, {"metaclass": metaclass}, lambda own: own.update(body)
        )
    return _arrived[identity]


def _finish(cls: type, state: tuple[Callable[[type, object], object], object, Register | None]) -> None:
    set_state, attributes, register = state
    set_state(cls, attributes)
    if register is not None and not _is_registered(cls):
        register(cls)
