"""Plays one episode with a worker's own source, and keeps enough of it to draw."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.last_info import SCORE
from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.source import Source
from stepstream_workers.stepping import LaneStep, take_step

MAX_FRAMES = 500
"""A longer episode keeps every second state, or every fourth, and so on."""


class PlayedEpisode(NamedTuple):
    """An episode's score, and the states to draw."""

    episode_return: float
    """The mean over agents, if each has its own."""
    length: int
    terminated: bool
    truncated: bool
    """Neither flag is set where the episode was stopped at `max_steps`."""
    states: list[Tree]
    """The first, every `stride`-th after it, and the last. For a host environment, their pictures."""
    stride: int
    agent_returns: tuple[float, ...]
    """Empty if rewards are scalars."""


class Player(abc.ABC):
    """Plays lane 0 of a source. A subclass says what to keep of a step, and how to draw that."""

    source: Source[Any]

    def play(self, max_steps: int) -> PlayedEpisode:
        """The first episode, or the first game of several lives, cut at `max_steps`. It closes the source."""
        states: list[Tree] = []
        stride, total = 1, np.zeros(self.source.spec.reward.shape)
        with contextlib.closing(self.source):
            self.source.start()
            for length in range(1, max_steps + 1):
                step = take_step(self.source)
                has_score = isinstance(step.info, dict) and SCORE in step.info
                total = step.info[SCORE]["return"][0] if has_score else total + step.reward[0]
                first, last = self._states(step)
                if length == 1:
                    as_picture(self._draw(first))  # a renderer that cannot work says so before a long episode
                    states.append(first)
                if length % stride == 0:
                    states.append(last)
                if len(states) > MAX_FRAMES + 1:
                    states, stride = states[::2], 2 * stride
                if has_ended := 0 in step.scores:
                    total = step.scores[0]
                    break
        states += [last] * bool(length % stride)
        flags = has_ended and bool(step.terminated[0]), has_ended and bool(step.truncated[0])
        each = total.tolist() if total.ndim else ()
        return PlayedEpisode(float(total.mean()), length, *flags, states, stride, tuple(each))

    def pictures(self, played: PlayedEpisode) -> Iterator[Array]:
        """`uint8[height, width, 3]` for each state that was kept."""
        return (as_picture(self._draw(state)) for state in played.states)

    @abc.abstractmethod
    def _states(self, step: LaneStep) -> tuple[Tree, Tree]:
        """What to keep of the episode's first state, if this is its first step, and of the state after it."""

    def _draw(self, state: Tree) -> object:
        """The picture of a state that was kept, which by default is a picture already."""
        return state


def job_to_play(job: Job, lanes: int) -> Job:
    """The job as an evaluation that takes a step at a time."""
    return dataclasses.replace(
        job,
        is_eval=True,
        keeps_score=True,
        workers=1,
        envs=lanes,
        unroll=1,
        state_period=None,
        dealt_weights=(),
    )


def as_picture(drawn: object) -> Array:
    """What `render` returned, if that is `uint8[height, width, 3]`."""
    picture = np.asarray(drawn)
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[-1] != 3 or not picture.size:
        is_array = hasattr(drawn, "shape")
        found = f"{picture.dtype}{list(picture.shape)}" if is_array else f"a {type(drawn).__name__}"
        raise JobError(f"env.render returned {found}; it must return uint8[height, width, 3]")
    return picture
