"""A source's own copy of the process-wide state that simulators and policies draw from and set.

A worker on Ray has a process to itself. Inline it shares one with the learner and the other workers, so an
environment that calls `np.random.seed`, or a policy that calls `torch.set_num_threads`, would change theirs.
"""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable

import numpy as np


class OwnGlobals:
    """Inside `with`, Python's, NumPy's and PyTorch's global generators and PyTorch's modes are its own."""

    def __init__(self) -> None:
        self._other: list[Callable[[], object]] = []
        """What restores the state that is not in force."""

    def _swap(self, *_: object) -> None:
        now: list[Callable[[], object]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
        ]
        if torch := sys.modules.get("torch"):
            now += [
                functools.partial(torch.set_rng_state, torch.get_rng_state()),
                functools.partial(_set_threads, torch.get_num_threads()),
                functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            ]
        for restore in self._other:
            restore()
        self._other = now

    __enter__ = __exit__ = _swap


def _set_threads(count: int) -> None:
    if (torch := sys.modules["torch"]).get_num_threads() != count:  # setting it empties PyTorch's caches
        torch.set_num_threads(count)


def seed_globals(*numbers: int) -> None:
    """Seeds the global generators from those numbers. Call it only inside an OwnGlobals."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
