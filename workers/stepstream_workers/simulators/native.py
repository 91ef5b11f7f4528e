"""What the vector environments of `ale/` and `envpool/` share: both step their lanes on threads, in C++."""

from __future__ import annotations

import abc
from collections.abc import Mapping

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from stepstream_proto.codec import Array
from stepstream_proto.last_info import score_entry
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError

Stepped = tuple[Tree, Array, Array, Array, dict[str, Tree]]
"""Observations, rewards, terminations, truncations and `info`, with a row for each lane."""
_REFUSED = {
    "batch_size": "all of a worker's lanes step together; for more at once, raise workers.count",
    "stack_num": "set frame_stack.n_frames, which stores each frame once",
}
_MOST = 2**31 - 1
_RANGES = {
    **dict.fromkeys(("frameskip", "frame_skip", "frame_stack", "img_height", "img_width"), (1, _MOST)),
    **dict.fromkeys(("max_episode_steps", "max_num_frames_per_episode"), (1, _MOST)),
    **dict.fromkeys(("noop_max", "num_threads"), (0, _MOST)),
    **dict.fromkeys(("repeat_action_probability", "continuous_action_threshold"), (0, 1)),
}


def check_settings(
    id: str, kwargs: Mapping[str, Tree], defaults: Mapping[str, object], refused: Mapping[str, str]
) -> None:
    """Refuses `env.kwargs` that are unknown, that `refused` has a reason against, or that would crash C++."""
    refused = {**_REFUSED, **refused}
    for key in kwargs.keys() & refused:
        raise JobError(f"{id} takes no {key}; {refused[key]}")
    check_kwargs(id, kwargs, defaults.keys() - refused)
    for key, value in kwargs.items():
        kind = type(defaults[key])
        if kind in (bool, int, float) and type(value) is not kind and (kind, type(value)) != (float, int):
            raise JobError(f"{id}: {key}={value!r} is no {kind.__name__}")
        if key in _RANGES and not _RANGES[key][0] <= value <= _RANGES[key][1]:
            raise JobError(f"{id}: {key}={value!r} is not from {_RANGES[key][0]} to {_RANGES[key][1]}")


class NativeVector(VectorEnv, abc.ABC):  # type: ignore[misc]
    """A VectorEnv in DISABLED mode, whose `info` has the same arrays at every step.

    With `episodic_life`, a fall in `info["lives"]` ends the episode, and the next begins where the game
    stands. With that or `clips`, `info` gives the whole game's true score.
    """

    unstored: tuple[str, ...] = ()
    """The entries of `info` that a step stores only if `env.info` names them."""
    has_one_seed = False
    """Whether it reads only the first lane's seed, and gives the others the numbers that follow."""
    _seen: tuple[Tree, dict[str, Tree]]
    """Every lane's latest observation and `info`."""

    def __init__(
        self, num_envs: int, obs: gymnasium.Space, actions: gymnasium.Space, episodic_life: bool, clips: bool
    ) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space, self.observation_space = obs, batch_space(obs, num_envs)
        self.single_action_space, self.action_space = actions, batch_space(actions, num_envs)
        self._episodic_life, self._clips, self._keeps_score = episodic_life, clips, episodic_life or clips
        self._scores, self._lengths = np.zeros((2, num_envs))
        self._goes_on = np.zeros(num_envs, bool)

    def reset(self, *, seed: int | Array | None = None, options: dict[str, Array] | None = None) -> Tree:
        """Starts the next episodes of `reset_mask`. A seed makes all lanes anew, which may take seconds."""
        if seed is None and options:
            return self.begin(np.flatnonzero(options["reset_mask"]))
        lanes, self._goes_on[:] = np.arange(self.num_envs), False
        return self.begin(lanes, seed + lanes if isinstance(seed, int) else seed)

    def begin(self, lanes: Array, seeds: Array | None = None) -> Tree:
        """Starts those lanes' next episodes. Returns every lane's observation and `info`."""
        if self._keeps_score:
            lanes = lanes[~self._goes_on[lanes]]
            self._scores[lanes] = self._lengths[lanes] = 0
        if lanes.size:
            self._new_games(lanes, seeds)
        return self._seen

    def step(self, actions: Array) -> Stepped:
        self.send(actions)
        return self.recv()

    def send(self, actions: Array) -> None:
        """Begins a step. It refuses an action that the game lacks, at which C++ would crash or hang."""
        space, actions = self.single_action_space, np.asarray(actions)
        if isinstance(space, gymnasium.spaces.Discrete):
            is_legal = (actions >= space.start) & (actions < space.start + space.n)
        else:
            is_legal = np.isfinite(actions)
        if not is_legal.all():
            raise JobError(f"the policy chose the action {actions[~is_legal][0]}, which is not in {space}")
        self._send(actions)

    def recv(self) -> Stepped:
        """Waits for the step's results."""
        obs, reward, terminated, truncated, info = self._receive()
        lives, self._seen = self._seen[1].get("lives", 0), (obs, dict(info))  # a wrapper may add to `info`
        if not self._keeps_score:
            return obs, reward, terminated, truncated, info
        self._scores += reward
        self._lengths += 1
        if self._episodic_life:
            lost = (info["lives"] > 0) & (info["lives"] < lives) & ~(terminated | truncated)
            terminated, self._goes_on = terminated | lost, lost.copy()
            for lane in np.flatnonzero(
                lost
            ).tolist():  # now, since the game may end before the next life begins
                self._goes_on[lane] = self._next_life(lane)
        score = score_entry(self._scores.copy(), self._lengths.copy(), self._goes_on.copy())
        return obs, reward.clip(-1, 1) if self._clips else reward, terminated, truncated, info | score

    def _show(self, lanes: Array, obs: Tree, info: dict[str, Tree]) -> None:
        """Sets what `reset` returns for those lanes. Arrays that were given out stay as they are."""
        if len(lanes) < self.num_envs:
            obs, info = _with_rows(self._seen[0], lanes, obs), _with_rows(self._seen[1], lanes, info)
        self._seen = obs, info

    @abc.abstractmethod
    def _new_games(self, lanes: Array, seeds: Array | None) -> None:
        """Starts a game in each of those lanes, and shows it. With seeds, they are all the lanes."""

    @abc.abstractmethod
    def _next_life(self, lane: int) -> bool:
        """Starts the lane's next life, and shows it. Returns False if the game has ended meanwhile."""

    @abc.abstractmethod
    def _send(self, actions: Array) -> None: ...

    @abc.abstractmethod
    def _receive(self) -> Stepped:
        """The step's results, with true rewards, and a termination only where the game is over."""


def _with_rows(values: Tree, lanes: Array, rows: Tree) -> Tree:
    if isinstance(values, dict):
        return {name: _with_rows(each, lanes, rows[name]) for name, each in values.items()}
    values = values.copy()
    values[lanes] = rows
    return values
