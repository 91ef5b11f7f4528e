"""Changing an environment's config and params, whatever kind of record holds them."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np

from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError

Config = TypeVar("Config")
Fields = TypeVar("Fields", bound=NamedTuple)
OtherFields = TypeVar("OtherFields", bound=NamedTuple)


def override(
    name: str, config: Fields, params: OtherFields, kwargs: Mapping[str, float]
) -> tuple[Fields, OtherFields]:
    """Sets fields of a built-in environment's two NamedTuples. Every param becomes a float32."""
    check_kwargs(name, kwargs, config._fields + params._fields)
    for key, value in kwargs.items():
        if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
            raise JobError(f"{name}: {key}={value!r} is not a number")
    settings = config._asdict() | params._asdict() | dict(kwargs)
    settings["max_steps"] = time_limit(name, settings["max_steps"])
    numbers = (np.float32(settings[key]) for key in params._fields)
    return config._make(settings[key] for key in config._fields), params._make(numbers)


def time_limit(name: str, value: object) -> int:
    """The value as a number of steps. `name` says in an error whose limit it is."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) < 2**31 or value % 1:
        raise JobError(f"{name}: max_steps={value!r} is no time limit; give a whole number, 1 to 2**31 - 1")
    return int(float(value))


def scaled(key: jax.Array, params: Fields, names: tuple[str, ...]) -> Fields:
    """Multiplies each named field by its own uniform draw from 0.8 to 1.2."""
    factors = jax.random.uniform(key, (len(names),), np.float32, 0.8, 1.2)
    return params._replace(**{name: getattr(params, name) * factors[i] for i, name in enumerate(names)})


def with_max_steps(config: Config, max_steps: int) -> Config:
    """A copy of `config` with another time limit, also where `max_steps` is a property over a nested one."""
    fields = field_names(config)
    if "max_steps" in fields:
        return _replace(config, max_steps=max_steps)
    for name in fields:
        if hasattr(getattr(config, name), "max_steps"):
            changed = _replace(config, **{name: with_max_steps(getattr(config, name), max_steps)})
            if getattr(changed, "max_steps", None) == max_steps:
                return changed
    try:
        return _replace(config, max_steps=max_steps)  # an attribute of the class, say
    except (AttributeError, TypeError, ValueError):
        raise JobError(
            f"cannot change the time limit to {max_steps}, since max_steps is no "
            f"field of {type(config).__name__}; make it one, or set the limit through env.kwargs"
        ) from None


def field_names(record: object) -> tuple[str, ...]:
    """The fields of a dataclass or a named tuple. Anything else has none."""
    if dataclasses.is_dataclass(record):
        return tuple(field.name for field in dataclasses.fields(record))
    return tuple(getattr(record, "_fields", ()))


def _replace(record: Config, **changes: object) -> Config:
    if hasattr(record, "_replace"):
        return cast(Config, record._replace(**changes))
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return dataclasses.replace(record, **changes)
    if isinstance(record, type):  # copy.copy would return the class itself
        return cast(Config, type(record.__name__, (record,), changes))
    record = copy.copy(record)
    for name, value in changes.items():
        setattr(record, name, value)
    return record
