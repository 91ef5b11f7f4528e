"""What a worker must know of an environment's wrappers, and what it slips in between them.

A score is the sum of the rewards that reach the innermost wrapper that keeps totals or scales rewards. Any
other wrapper may define the task, so without one of those, it is the sum of the learner's rewards.
"""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Collection, Iterator

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from stepstream_proto.last_info import score_entry
from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import JobError
from stepstream_workers.simulators.fields import lane_info
from stepstream_workers.simulators.stepping import CUT, NUMBERS, autoreset_mode

_STEPS_TO_END_A_GAME = 200_000
_KEEPING_TOTALS = "RecordEpisodeStatistics", "Monitor"
"""Gymnasium's and Stable-Baselines3's. They report an episode only if they see it end."""
_SCALING_REWARDS = "ClipReward", "NormalizeReward", "ClipRewardEnv"
_KEEPING_REWARDS = *_KEEPING_TOTALS, "ObservationWrapper", "ActionWrapper", "FrameStackObservation"

log = logging.getLogger("stepstream")


def layers(env: gymnasium.Env | VectorEnv) -> Iterator[gymnasium.Wrapper | VectorWrapper]:
    """Its wrappers, from the outside in."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


def with_true_totals(
    env: gymnasium.Env | VectorEnv, limit: int | None, is_wrapped: bool = False
) -> gymnasium.Env | VectorEnv:
    """The environment, whose `info` gives the score, and whose wrappers see the worker's `limit`.

    `is_wrapped`: it is a lane of a vector that has wrappers of its own.
    """
    base, scoring = env.unwrapped, _scoring_layer(env, limit, is_wrapped)
    if isinstance(base, SyncVectorEnv):
        base.envs = [with_true_totals(each, limit, env is not base) for each in base.envs]
    elif isinstance(base, AsyncVectorEnv):
        is_wrapped = env is not base
        with contextlib.closing(base.env_fns[0]()) as lane:  # as the vector itself does, to learn its spaces
            is_scored = _scoring_layer(lane, limit, is_wrapped) is not None
        if is_scored:
            env = remade(env, lambda each: with_true_totals(each, limit, is_wrapped), autoreset_mode(env))
    if scoring is None:
        return env
    if isinstance(env, VectorEnv):
        scoring.env = VectorTally(scoring.env, limit or np.inf)
        return env
    scoring.env = _Tally(scoring.env)
    return _Scored(env, scoring.env, limit or np.inf)


def remade(env: VectorEnv, wrap: Callable[[gymnasium.Env], gymnasium.Env], mode: AutoresetMode) -> VectorEnv:
    """The same wrappers over a new AsyncVectorEnv in that mode, each of whose environments is wrapped."""
    log.warning(
        "an AsyncVectorEnv is made again from its env_fns, for exact steps and true scores, so what set_attr "
        "or call has changed since is lost; make such changes in the env_fns"
    )
    old, wrappers = env.unwrapped, list(layers(env))
    old.close()
    makers = [lambda make=make: wrap(make()) for make in old.env_fns]
    names = "shared_memory", "copy", "context", "daemon", "worker", "observation_mode"
    new = AsyncVectorEnv(makers, autoreset_mode=mode, **{name: getattr(old, name) for name in names})
    if not wrappers:
        return new
    wrappers[-1].env = new
    return env


def _scoring_layer(
    env: gymnasium.Env | VectorEnv, limit: int | None, is_wrapped: bool
) -> gymnasium.Wrapper | VectorWrapper | None:
    """The wrapper that the score's rewards reach, unless the learner's are sure to be the same."""
    wrappers = list(layers(env))
    found = [layer for layer in wrappers if _is_one_of(layer, _KEEPING_TOTALS + _SCALING_REWARDS)]
    if not found:
        return None
    outer = wrappers[: wrappers.index(found[-1]) + 1]
    is_same = all(_is_one_of(layer, _KEEPING_REWARDS) for layer in outer)
    return None if is_same and limit is None and not is_wrapped else found[-1]


def _is_one_of(wrapper: object, names: Collection[str]) -> bool:
    return any(kind.__name__ in names for kind in type(wrapper).__mro__)


def restarts_at_lost_life(env: gymnasium.Env | VectorEnv) -> bool:
    """Whether Gymnasium's AtariPreprocessing ends each game with its first life."""
    name = "terminal_on_life_loss"
    if not has_attribute(env, name):
        return False
    return any(env.unwrapped.get_attr(name) if isinstance(env, VectorEnv) else [env.get_wrapper_attr(name)])


def running_statistics(env: gymnasium.Env | VectorEnv, attribute: str) -> bool:
    """Whether a wrapper keeps running statistics in that attribute, and has not been told to stop."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv) and running_statistics(base.envs[0], attribute):
        return True
    if isinstance(base, AsyncVectorEnv) and all(
        has_attribute(base, name) for name in (attribute, "update_running_mean")
    ):
        return any(base.get_attr("update_running_mean"))
    return any(
        attribute in vars(layer) and getattr(layer, "update_running_mean", True) for layer in layers(env)
    )


def has_attribute(env: gymnasium.Env | VectorEnv, name: str) -> bool:
    """Whether a single environment has it under any wrappers, or those of Gymnasium's vectors do."""
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return any(env.unwrapped.call("has_wrapper_attr", name))
    return isinstance(env, gymnasium.Env) and env.has_wrapper_attr(name)


class _Tally(gymnasium.Wrapper):  # type: ignore[misc]
    """Sums a game's rewards, before outer wrappers change them. It truncates the game once it `is_cut`."""

    games, total, is_cut, is_over = 0, 0.0, False, True

    def reset(self, **kwargs: Tree) -> Tree:
        self.games += 1
        self.total, self.is_cut, self.is_over = 0.0, False, False
        return self.env.reset(**kwargs)

    def step(self, action: Tree) -> Tree:
        obs, reward, terminated, truncated, info = self.env.step(action)
        earned = float(reward) if isinstance(reward, NUMBERS) else np.squeeze(reward).astype(float)
        self.total = self.total + earned
        self.is_over = terminated or truncated or self.is_cut
        return obs, reward, terminated, truncated or self.is_cut, info


class _Scored(gymnasium.Wrapper):  # type: ignore[misc]
    """Gives a tally's score in `info`. It counts steps as the worker does: a wrapper between may repeat them.

    A wrapper between may also end an episode at each lost life, and keep its `reset` from the game. Only that
    reset shows whether the game goes on, so it is made at once.
    """

    def __init__(self, env: gymnasium.Env, tally: _Tally, limit: float) -> None:
        super().__init__(env)
        self._tally, self._limit = tally, limit
        self._steps = self._length = 0
        """Of the episode, and of the game."""
        self._first: Tree = None
        """What an early reset returned."""

    def reset(self, **kwargs: Tree) -> Tree:
        first, self._first, self._steps = self._first, None, 0
        if first is not None:
            return first
        games, self._length = self._tally.games, 0
        for _ in range(_STEPS_TO_END_A_GAME):
            first = self.env.reset(**kwargs)
            if self._tally.games != games:
                return first
            self._tally.is_cut = True  # an unfinished game must end before a wrapper of lives will reset it
            self.env.step(self.action_space.sample())
        raise JobError(f"a wrapper keeps reset from the game in {self.env}; have it pass on a truncation")

    def step(self, action: Tree) -> Tree:
        tally = self._tally
        self._steps += 1
        self._length += 1
        tally.is_cut = self._steps >= self._limit
        obs, reward, terminated, truncated, info = self.env.step(action)
        total, length, goes_on = tally.total, self._length, False
        if terminated and not (truncated or tally.is_over):
            obs, reward, info = copy.deepcopy((obs, reward, info))
            games, self._first = tally.games, self.env.reset()
            goes_on = tally.games == games
            self._length *= goes_on
        return obs, reward, terminated, truncated, info | score_entry(total, length, goes_on)


class VectorTally(VectorWrapper):  # type: ignore[misc]
    """Gives each lane's score in `info`, unless the lane gives its own, and truncates it at the limit."""

    def __init__(self, env: VectorEnv, limit: float) -> None:
        super().__init__(env)
        self._limit, self._resets_itself = limit, autoreset_mode(env) is AutoresetMode.SAME_STEP
        self._totals, self._lengths = np.zeros((2, env.num_envs))
        self._is_new = np.ones(env.num_envs, bool)

    def reset(self, *, seed: Tree = None, options: dict[str, Tree] | None = None) -> Tree:
        self._is_new |= (options or {}).get("reset_mask", True)
        return self.env.reset(seed=seed, options=copy.copy(options))  # from which a vector pops the mask

    def step(self, actions: Tree) -> Tree:
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        self._totals = (np.where(self._is_new, 0, self._totals.T) + np.transpose(rewards)).T
        self._lengths = np.where(self._is_new, 0, self._lengths) + 1
        ended, at_limit = np.logical_or(terminated, truncated), self._lengths >= self._limit
        self._is_new = ended | at_limit
        own = score_entry(self._totals, self._lengths, np.zeros_like(ended))
        if self._resets_itself and at_limit.any():
            own[CUT] = at_limit & ~ended
        is_list = isinstance(infos, list)
        infos = [lane_info(own, lane) | info for lane, info in enumerate(infos)] if is_list else own | infos
        return obs, rewards, terminated, np.logical_or(truncated, at_limit), infos
