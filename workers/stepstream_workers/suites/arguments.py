"""The checks of the name and the kwargs that a suite's `make` is given."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp

from stepstream_workers.loading.ids import nearest
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.settings import field_names, time_limit


def check_name(suite: str, name: str, names: Iterable[str], refused: Mapping[str, str] | None = None) -> str:
    """The whole id, if the suite has that name. `refused` says why each other one is unsupported."""
    if refused and name in refused:
        raise JobError(f"{suite}/{name} is not supported: {refused[name]}")
    if name not in names:
        raise JobError(f"{suite} has no environment {name!r}; {nearest(name, names)}")
    return f"{suite}/{name}"


def pop_limit(id: str, kwargs: dict[str, object], own_name: str = "max_steps") -> int | None:
    """Takes the time limit out of `kwargs`, where it may be `max_steps` or go by the suite's own name."""
    given = [kwargs.pop(name) for name in {"max_steps", own_name} if name in kwargs]
    if len(given) > 1:
        raise JobError(f"{id}: max_steps and {own_name} are the same setting; give one")
    return time_limit(id, given[0]) if given else None


def constructor_arguments(cls: type) -> list[str]:
    """The names that a constructor takes, with those of the base classes that it passes `**kwargs` to."""
    found: list[str] = []
    for constructor in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        _, *parameters = inspect.signature(constructor).parameters.values()
        found += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return found


def blaming_kwargs(id: str, kwargs: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
    """Blames `kwargs`, if there are any, for an error in a constructor that does not check its arguments."""
    given = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in kwargs.items())
    return blaming(f"{id} cannot be made with {given}") if kwargs else contextlib.nullcontext()


@contextlib.contextmanager
def blaming(cause: str, hint: Callable[[Exception], str] = lambda error: "") -> Iterator[None]:
    """Turns any error in a suite's code into a JobError that begins with its likely cause."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        raise JobError(f"{cause}: {type(error).__name__}: {error}\n{hint(error)}".rstrip()) from error


def with_fields(id: str, record: Any, kwargs: Mapping[str, Any]) -> Any:
    """A copy of a dataclass with those `kwargs` that are its fields. A float field stays a float."""
    changes = {name: kwargs[name] for name in field_names(record) if name in kwargs}
    for name, value in changes.items():
        default = getattr(record, name)
        if isinstance(default, Real) and not isinstance(value, Real | jax.Array):
            raise JobError(f"{id}: {name}={value!r} is not a number")
        if isinstance(default, float):
            changes[name] = float(value)
        elif isinstance(value, list):  # as a config file spells tuples and arrays
            changes[name] = tuple(value) if isinstance(default, tuple) else jnp.asarray(value)
    return dataclasses.replace(record, **changes)
