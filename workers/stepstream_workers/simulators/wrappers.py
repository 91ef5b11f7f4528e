"""What a worker must know of an environment's wrappers, and what it slips in between them."""

from __future__ import annotations

from collections.abc import Iterator

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from stepstream_proto.last_info import score_entry
from stepstream_proto.tree import Tree

_SCALING_REWARDS = gymnasium.wrappers.ClipReward, gymnasium.wrappers.NormalizeReward
_KEEPING_TOTALS = "RecordEpisodeStatistics", "Monitor"
"""Gymnasium's and Stable-Baselines3's. They report an episode only if they see it end."""


def layers(env: gymnasium.Env | VectorEnv) -> Iterator[gymnasium.Wrapper | VectorWrapper]:
    """Its wrappers, from the outside in."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


def with_true_totals(env: gymnasium.Env | VectorEnv, limit: int | None) -> gymnasium.Env | VectorEnv:
    """The same environment, whose totals are right although rewards are scaled, or a worker has a `limit`."""
    if isinstance(env.unwrapped, SyncVectorEnv):
        env.unwrapped.envs = [with_true_totals(each, limit) for each in env.unwrapped.envs]
    if isinstance(env, VectorEnv):
        return env
    if scaling := [layer for layer in layers(env) if isinstance(layer, _SCALING_REWARDS)]:
        scaling[-1].env = _Scored(scaling[-1].env)
    keeping = [layer for layer in layers(env) if type(layer).__name__ in _KEEPING_TOTALS]
    if limit is None or not keeping:
        return env
    counted = _Counted(env)
    keeping[-1].env = _Cut(keeping[-1].env, counted, limit)
    return counted


def running_statistics(env: gymnasium.Env | VectorEnv, attribute: str) -> bool:
    """Whether a wrapper keeps running statistics in that attribute, and has not been told to stop."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv) and running_statistics(base.envs[0], attribute):
        return True
    if isinstance(base, AsyncVectorEnv) and _can_stop(base, attribute):
        return any(base.get_attr("update_running_mean"))
    return any(
        attribute in vars(layer) and getattr(layer, "update_running_mean", True) for layer in layers(env)
    )


def has_attribute(env: gymnasium.Env | VectorEnv, name: str) -> bool:
    """Whether a single environment has it under any wrappers, or those of Gymnasium's vectors do."""
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return any(env.unwrapped.call("has_wrapper_attr", name))
    return isinstance(env, gymnasium.Env) and env.has_wrapper_attr(name)


def _can_stop(env: AsyncVectorEnv, attribute: str) -> bool:
    return has_attribute(env, attribute) and has_attribute(env, "update_running_mean")


class _Scored(gymnasium.Wrapper):  # type: ignore[misc]
    """Tells the sum of its episode's rewards, before outer wrappers scale them."""

    def reset(self, **kwargs: Tree) -> Tree:
        self._total, self._length = 0.0, 0
        return self.env.reset(**kwargs)

    def step(self, action: Tree) -> Tree:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._total, self._length = self._total + np.squeeze(reward).astype(float), self._length + 1
        return obs, reward, terminated, truncated, info | score_entry(self._total, self._length)


class _Counted(gymnasium.Wrapper):  # type: ignore[misc]
    """Counts its episode's steps, as the worker does."""

    steps = 0

    def reset(self, **kwargs: Tree) -> Tree:
        self.steps = 0
        return self.env.reset(**kwargs)

    def step(self, action: Tree) -> Tree:
        self.steps += 1
        return self.env.step(action)


class _Cut(gymnasium.Wrapper):  # type: ignore[misc]
    """Truncates with the worker, by the steps of an outer wrapper: one between may repeat actions."""

    def __init__(self, env: gymnasium.Env, counted: _Counted, limit: int) -> None:
        super().__init__(env)
        self._counted, self._limit = counted, limit

    def step(self, action: Tree) -> Tree:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated or self._counted.steps >= self._limit, info
