"""Values for kwargs that are hard to compare between processes. A number changes each of them.

As a script, this stores a checkpoint's settings and a dataset's for `kwargs(1)`, in the given file.
`released_settings.json` is what it stored on release 944eafd, and is never written again.
"""

import dataclasses
import functools
import json
import math
import sys
import types
from pathlib import Path

import numpy as np

from stepstream import load_config
from stepstream.datasets.write.settings import settings_of
from stepstream.runtime.jobs import job_of


class Plain:
    def __init__(self, value):
        self.value, self.itself = value, self


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Scaler(Plain):
    def __call__(self):
        return self.value


@dataclasses.dataclass
class Box:
    value: object


def ramp(n, size):
    return np.where(np.arange(size) == size // 2, n, 0)


def kwargs(n):
    words = {"north", "south", "east", "west", "up", "down", f"level {n}"}
    return {
        "nan": math.nan if n == 1 else math.inf,
        "nested_nan": [{"a": np.array([np.nan, -np.inf, n])}],
        "object": Plain(n),
        "slots": Slotted(n),
        "callable_object": Scaler(n),
        "nested_object": {"a": [(Plain({"b": Plain(n)}),)]},
        "object_key": {Plain(0): n},
        "set": words,
        "set_of_sets": frozenset({frozenset(words), frozenset("abcdef"), (1, "a")}),
        "dataclass": Box(n),
        "dataclass_with_set": Box(words),
        "dataclass_with_object": Box(Plain(n)),
        "dataclass_with_lambda": Box((lambda: 0, n)),
        "dataclass_with_long_array": Box(ramp(n, 2000)),
        "dataclass_with_close_floats": Box(np.array([1 + n * 1e-12])),
        "namespace": types.SimpleNamespace(a=Plain(n)),
        "array": ramp(n, 50),
        "partial": functools.partial(ramp, Plain(0), size=n),
        "function": (lambda: 0) if n == 1 else ramp,
        "generator": np.random.default_rng(n),
        "text": f"{{a, b}} at 0x10, {n}",
    }


def config_of(values):
    wrappers = [{"id": "a:b", "kwargs": {"nan": math.nan, "object": Plain(0)}}]
    return load_config({"env": {"kwargs": values, "wrappers": wrappers}})


if __name__ == "__main__":
    from fingerprint_values import config_of, kwargs  # So that the classes are not of `__main__`.

    config = config_of(kwargs(1))
    stored = {"checkpoint": config.to_dict(), "dataset": settings_of(config, job_of(config))}
    Path(sys.argv[1]).write_text(json.dumps(stored) + "\n")
