"""Changing an environment's config and params, whatever kind of record holds them."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError


def override(name: str, config: Any, params: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Sets fields of a built-in environment's two NamedTuples. Every param becomes a float32."""
    check_kwargs(name, kwargs, config._fields + params._fields)
    for key, value in kwargs.items():
        if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
            raise JobError(f"{name}: {key}={value!r} is not a number")
    config = config._replace(**{key: kwargs[key] for key in config._fields if key in kwargs})
    config = config._replace(max_steps=time_limit(name, config.max_steps))
    return config, params._make(np.float32(kwargs.get(key, getattr(params, key))) for key in params._fields)


def time_limit(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) < 2**31 or value % 1:
        raise JobError(f"{name}: max_steps={value!r} is no time limit; give a whole number, 1 to 2**31 - 1")
    return int(float(value))


def scaled(key: Any, params: Any, names: tuple[str, ...]) -> Any:
    """Multiplies each named field by its own uniform draw from 0.8 to 1.2."""
    factors = jax.random.uniform(key, (len(names),), np.float32, 0.8, 1.2)
    return params._replace(**{name: getattr(params, name) * factors[i] for i, name in enumerate(names)})


def with_max_steps(config: Any, max_steps: int) -> Any:
    """A copy of `config` with another time limit, also where `max_steps` is a property over a nested one."""
    fields = _fields(config)
    if "max_steps" in fields:
        return _replace(config, max_steps=max_steps)
    for name in fields:
        if hasattr(getattr(config, name), "max_steps"):
            changed = _replace(config, **{name: with_max_steps(getattr(config, name), max_steps)})
            if changed.max_steps == max_steps:
                return changed
    try:
        return _replace(config, max_steps=max_steps)  # an attribute of the class, say
    except (AttributeError, TypeError, ValueError):
        raise JobError(
            f"cannot change the time limit from {config.max_steps} to {max_steps}, since max_steps is no "
            f"field of {type(config).__name__}; make it one, or set the limit through env.kwargs"
        ) from None


def _fields(record: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(record):
        return tuple(field.name for field in dataclasses.fields(record))
    return tuple(getattr(record, "_fields", ()))


def _replace(record: Any, **changes: Any) -> Any:
    if hasattr(record, "_replace"):
        return record._replace(**changes)
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return dataclasses.replace(record, **changes)
    if isinstance(record, type):  # copy.copy would return the class itself
        return type(record.__name__, (record,), changes)
    record = copy.copy(record)
    for name, value in changes.items():
        setattr(record, name, value)
    return record
