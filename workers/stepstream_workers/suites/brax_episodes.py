"""Brax's EpisodeWrapper and the states that it steps, which MuJoCo Playground uses too."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from brax.envs.wrappers import training

from stepstream_workers.envs.settings import time_limit
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.adapter import SuiteStep
from stepstream_workers.suites.layers import Layer

_EPISODE_BOOKKEEPING = "steps", "truncation", "episode_done"


def episode_limit(layers: list[Layer]) -> int | None:
    """The number of actions that the EpisodeWrapper among `layers` allows, if there is one."""
    timers = [layer.attributes for layer in layers if _is_timer(layer)]
    if len(timers) > 1:
        raise JobError(
            "there are two EpisodeWrappers (brax.envs.create and wrap_for_brax_training each add one); "
            "leave one out"
        )
    if not timers:
        return None
    return time_limit("EpisodeWrapper", math.ceil(timers[0]["episode_length"] / timers[0]["action_repeat"]))


def with_episode_limit(layers: list[Layer], max_steps: int) -> list[Layer]:
    """The layers, with an EpisodeWrapper that allows that many actions."""

    def timed(layer: Layer) -> Layer:
        length = max_steps * layer.attributes["action_repeat"]
        return layer._replace(attributes=layer.attributes | {"episode_length": length})

    return [timed(layer) if _is_timer(layer) else layer for layer in layers]


def step_of(state: Any, has_timer: bool) -> SuiteStep:
    """The step that led to a state. Its info is the metrics, and the scalars in `state.info`."""
    numbers = {name: value for name, value in state.info.items() if getattr(value, "shape", None) == ()}
    info = {name: numbers[name] for name in numbers if name not in _EPISODE_BOOKKEEPING} | state.metrics
    if not has_timer:
        return SuiteStep(state.obs, state, state.reward, state.done, info)
    truncated = jnp.asarray(state.info.get("truncation", False), bool)
    return SuiteStep(state.obs, state, state.reward, (state.done != 0) & ~truncated, info, truncated)


def _is_timer(layer: Layer) -> bool:
    return issubclass(layer.cls, training.EpisodeWrapper)
