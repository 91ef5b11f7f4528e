"""Times one worker's unroll, and searches for the sizes at which it is fastest."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import psutil

from stepstream.checking.plan import Sizes
from stepstream.config import Config
from stepstream.config.checks import least_capacity
from stepstream_workers.building import source_of
from stepstream_workers.envs import Environment
from stepstream_workers.loading.job import Job

_TIMED_S = 0.5
_LONGEST_CHUNK_S = 3.0
_SEND_S = 0.001  # a call through Ray
_TUNED_CHUNK_S = 5 * _SEND_S
_TUNED_CHUNK_BYTES = 64 << 20
_TUNED_ENVS = range(16, 1 << 18)
_TUNED_UNROLL = 1024
_WORTH_IT = 1.1  # more lanes cost memory and make the weights staler


class Speed(NamedTuple):
    """The measured rate of one worker's unroll, without Ray or replay."""

    envs: int
    unroll: int
    steps_per_s: float
    device: str


class Tuning(NamedTuple):
    """The sizes that were timed, and the settings to use."""

    trials: list[Speed]
    overrides: dict[str, int]
    """For `--set`, or for `overrides=`."""


def measure(job: Job, env: Environment, envs: int, unroll: int) -> Speed:
    """The rate of one worker of the job, at those sizes."""
    period = unroll if job.state_period == job.unroll else job.state_period
    sized = dataclasses.replace(job, envs=envs, unroll=unroll, state_period=period)
    with contextlib.closing(source_of(sized, env=env)) as source:
        return Speed(envs, unroll, source.measure(_TIMED_S), jax.devices()[0].device_kind)


def measurable(sizes: Sizes, envs: int, unroll: int, least_steps_per_s: float) -> tuple[int, int]:
    """The same sizes, or smaller ones where a chunk would take too long or too much of this machine."""
    while unroll > 1 and (
        envs * unroll > _LONGEST_CHUNK_S * least_steps_per_s or not _fits(sizes, envs, unroll)
    ):
        unroll //= 2
    while envs > 1 and not _fits(sizes, envs, unroll):
        envs //= 2
    return envs, unroll


def tune(config: Config, sizes: Sizes, first: Speed, time_sizes: Callable[[int, int], Speed]) -> Tuning:
    """Suggests the fewest lanes that are about as fast as any, in chunks just long enough to send cheaply."""
    trials = {(first.envs, first.unroll): first}

    def trial(envs: int, steps_per_s: float) -> Speed | None:
        unroll = _tuned_unroll(sizes, envs, steps_per_s)
        if envs not in _TUNED_ENVS or not _fits(sizes, envs, unroll):
            return None
        if (envs, unroll) not in trials:
            trials[envs, unroll] = time_sizes(envs, unroll)
        return trials[envs, unroll]

    best = start = trial(max(first.envs, _TUNED_ENVS.start), first.steps_per_s) or first
    while (
        more := trial(best.envs * 4, best.steps_per_s)
    ) and more.steps_per_s > _WORTH_IT * best.steps_per_s:
        best = more
    if best is start:
        top = best.steps_per_s
        while (fewer := trial(best.envs // 4, top)) and _WORTH_IT * fewer.steps_per_s >= top:
            best, top = fewer, max(top, fewer.steps_per_s)
    if _sent_per_s(first) > _sent_per_s(best) * (_WORTH_IT if first.envs > best.envs else 1 / _WORTH_IT):
        best = first
    return Tuning(list(trials.values()), _overrides(config, best))


def _sent_per_s(speed: Speed) -> float:
    return 1 / (1 / speed.steps_per_s + _SEND_S / (speed.envs * speed.unroll))


def _tuned_unroll(sizes: Sizes, envs: int, steps_per_s: float) -> int:
    """An unroll that is cheap to send, and eight times the stack that each chunk repeats."""
    unroll = 8
    while unroll < _TUNED_UNROLL and sizes.chunk_bytes(envs, 2 * unroll) <= _TUNED_CHUNK_BYTES:
        if unroll >= max(32, 8 * sizes.spec.depth) and envs * unroll >= _TUNED_CHUNK_S * steps_per_s:
            break
        unroll *= 2
    return unroll


def _overrides(config: Config, speed: Speed) -> dict[str, int]:
    """The settings for those sizes, with a larger capacity if the one set would not hold their chunks."""
    overrides = {"workers.envs": speed.envs, "workers.unroll": speed.unroll}
    workers = config.workers.model_copy(update={"envs": speed.envs, "unroll": speed.unroll})
    least = least_capacity(config.model_copy(update={"workers": workers}))
    if "capacity" in config.replay.model_fields_set and config.replay.capacity < least:
        overrides["replay.capacity"] = least
    return overrides


def _fits(sizes: Sizes, envs: int, unroll: int) -> bool:
    """Whether those sizes leave three quarters of the device's free memory for working space."""
    stats = jax.devices()[0].memory_stats() or {}
    return bool(
        4 * sizes.device_bytes(envs, unroll) <= stats.get("bytes_limit", psutil.virtual_memory().available)
    )
