"""A window: the consecutive steps of one lane that make one sampled row.

A window is *complete*, and so may be sampled, once all its steps are stored. An n-step transition's window
stops at its episode's end, so it may be complete with fewer; a sequence's runs on across ends. In a lane
without gaps the complete windows are therefore those that start before some step, `complete_before`.

The functions are plain arithmetic, so they take Python ints or arrays, and Numba compiles them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.step_ids import Ints


class WindowRule(NamedTuple):
    """A window starts every `period` steps of a lane, and has `length` steps."""

    length: int
    period: int
    cut: bool
    """Whether a window stops at its episode's end."""


def steps_to_start(t: Ints, period: int) -> Ints:
    """How many steps after a lane's step `t` the next window starts: 0 if one starts at `t`."""
    return -t % period


def complete_before(rule: WindowRule, stop: int | Array, after_end: int | Array) -> Any:
    """The first step of a lane whose window is not complete, given the lane's steps before `stop`.

    `after_end` is the step that follows the latest of them to end an episode, or 0 if none does.
    """
    return np.maximum(stop - rule.length + 1, after_end * rule.cut)
