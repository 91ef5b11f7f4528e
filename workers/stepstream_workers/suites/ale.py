"""Atari 2600 games, on the Arcade Learning Environment's own threaded vector environment."""

from __future__ import annotations

import inspect
from typing import Any

import gymnasium
import numpy as np
from ale_py import Action, ALEVectorInterface, AtariVectorEnv, roms
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from stepstream_proto.codec import Array
from stepstream_proto.last_info import score_entry
from stepstream_proto.tree import Tree
from stepstream_workers import device
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.arguments import check_name

DEFAULTS: dict[str, float] = {"repeat_action_probability": 0.25, "reward_clipping": False}
"""Where they are not ALE's own: sticky actions, as in Machado et al. (2018), and the game's true score."""
_INFO = "lives", "episode_frame_number"
_REFUSED = {
    "stack_num": "set frame_stack.n_frames, which stores each frame once",
    "autoreset_mode": "the worker resets each game itself",
    "batch_size": "all lanes step together",
    "life_loss_info": "set episodic_life",
}


def names() -> list[str]:
    """The games, less those that need two players."""
    return [
        name for name in roms.get_all_rom_ids() if name not in ("combat", "joust", "maze_craze", "warlords")
    ]


def make(name: str, num_envs: int = 1, **kwargs: Any) -> Atari:
    """That many lanes of a game. `kwargs` are those of ALE's `AtariVectorEnv`."""
    id = check_name("ale", name, names())
    for key in kwargs.keys() & _REFUSED:
        raise JobError(f"{id} takes no {key}; {_REFUSED[key]}")
    known = inspect.signature(AtariVectorEnv).parameters
    check_kwargs(id, kwargs, [key for key in known if key not in ("game", *_REFUSED)])
    for key, value in kwargs.items():
        kind = type(known[key].default)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise JobError(f"{id}: {key}={value!r} is no {kind.__name__}")
        least, most = (
            (0, 1) if kind is float else (int(key.startswith(("img_", "frameskip", "max_"))), 2**31 - 1)
        )
        if key != "thread_affinity_offset" and not least <= value <= most:
            raise JobError(f"{id}: {key}={value!r} is not from {least} to {most}")
    kwargs = DEFAULTS | {"num_threads": min(num_envs, device.own_threads())} | kwargs
    return Atari(name, num_envs, **kwargs)


class Atari(AtariVectorEnv):  # type: ignore[misc]
    """ALE's vector environment with single frames, in DISABLED mode: reset ended games through `reset_mask`.

    With `episodic_life`, a lost life ends the episode, and the next begins where the game stands, after a
    press of FIRE. That and `reward_clipping` are done here, since a reset of ALE's always starts a new game,
    and `info` must still give the whole game's true score.
    """

    def __init__(
        self,
        game: str,
        num_envs: int,
        *,
        episodic_life: bool = False,
        reward_clipping: bool = False,
        **kwargs: float,
    ) -> None:
        self.metadata = dict(AtariVectorEnv.metadata)
        kwargs |= {"stack_num": 1, "reward_clipping": False}
        alone = kwargs | {"num_threads": 1, "thread_affinity_offset": -1}
        self._fire: int | None = None
        """The action that begins each life, if any."""
        if episodic_life and kwargs.get("use_fire_reset", True):
            super().__init__(game, 1, **alone)
            actions = self.ale.get_action_set()
            self._fire = actions.index(Action.FIRE) if Action.FIRE in actions else None
        if self._fire is None:
            super().__init__(game, num_envs, **kwargs)
        else:
            others = [AtariVectorEnv(game, 1, **alone).ale for _ in range(num_envs - 1)]
            self.ale: Any = _SeparateGames([self.ale, *others])
            self.num_envs = self.batch_size = num_envs
            self.action_space = batch_space(self.single_action_space, num_envs)
        self.autoreset_mode = self.metadata["autoreset_mode"] = AutoresetMode.DISABLED
        self.single_observation_space: gymnasium.Space
        frame = self.single_observation_space.shape[1:]
        self.single_observation_space = gymnasium.spaces.Box(0, 255, frame, np.uint8)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._episodic_life, self._clips = episodic_life, reward_clipping
        self._scores, self._lengths = np.zeros((2, num_envs))
        self._goes_on = np.zeros(num_envs, bool)

    def reset(
        self, *, seed: int | Array | None = None, options: dict[str, Array] | None = None
    ) -> tuple[Array, dict[str, Array]]:
        """Starts the lanes' next episodes. A seed loads the game anew, at 0.2 s a lane."""
        fresh = np.ones(self.num_envs, bool)
        if options and "reset_mask" in options:
            fresh = options["reset_mask"] & ~self._goes_on
            options = {"reset_mask": fresh}
        if fresh.any():
            self._scores[fresh], self._lengths[fresh], self._goes_on[fresh] = 0, 0, False
            self._note(*super().reset(seed=seed, options=options))
            self._press_fire(fresh)  # sticky actions swallow a quarter of ALE's own presses
        return self._last

    def step(self, actions: Array) -> tuple[Tree, ...]:
        self.send(actions)
        return self.recv()

    def send(self, actions: Array) -> None:
        """Begins a step. It refuses an action that the game lacks, which ALE would never answer."""
        space, actions = self.single_action_space, np.asarray(actions)
        is_legal = np.isfinite(actions) if self.continuous else (actions >= 0) & (actions < space.n)
        if not is_legal.all():
            raise JobError(f"the policy chose the action {actions[~is_legal][0]}, which is not in {space}")
        super().send(actions)

    def recv(self) -> tuple[Tree, ...]:
        obs, reward, terminated, truncated, info = super().recv()
        lives = self._last[1]["lives"]
        obs, info = self._note(obs, info)
        if not (self._episodic_life or self._clips):
            return obs, reward, terminated, truncated, info
        self._scores += reward
        self._lengths += 1
        if self._episodic_life:
            lost = (info["lives"] > 0) & (info["lives"] < lives) & ~(terminated | truncated)
            # Now, and not at the reset, since the game may end with that press.
            self._goes_on = lost & ~self._press_fire(lost)
            terminated = terminated | lost
        score = score_entry(self._scores.copy(), self._lengths.copy(), self._goes_on.copy())
        return obs, reward.clip(-1, 1) if self._clips else reward, terminated, truncated, info | score

    def _press_fire(self, lanes: Array) -> Array:
        """One step of FIRE in the marked lanes, outside any episode. Returns where it ended the game."""
        if self._fire is None or not lanes.any():
            return np.zeros_like(lanes)
        obs, reward, terminated, truncated, info = self.ale.step_only(np.flatnonzero(lanes), self._fire)
        self._scores[lanes] += reward[lanes]
        self._note(obs, info)
        ended: Array = lanes & (terminated | truncated)
        return ended

    def _note(self, obs: Array, info: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        self._last = obs[:, 0], {name: info[name] for name in _INFO}
        return self._last


class _SeparateGames:
    """ALE's vector interface over one of its own for each lane, so that a lane can take a step alone."""

    def __init__(self, games: list[ALEVectorInterface]) -> None:
        self._games = games
        self._results: list[Tree] = [None] * len(games)

    def reset(self, lanes: Array, seeds: Array) -> tuple[Array, dict[str, Array]]:
        for lane, seed in zip(lanes, seeds, strict=True):
            obs, info = self._games[lane].reset([0], [seed])
            self._results[lane] = obs, np.zeros(1, np.int32), *np.zeros((2, 1), bool), info
        obs, *_, info = self._joined()
        return obs, info

    def send(self, actions: Array, strengths: Array) -> None:
        for game, action, strength in zip(self._games, actions.tolist(), strengths.tolist(), strict=True):
            game.send([action], [strength])  # type: ignore[arg-type]

    def recv(self) -> tuple[Tree, ...]:
        self._results = [game.recv() for game in self._games]
        return self._joined()

    def step_only(self, lanes: Array, action: int) -> tuple[Tree, ...]:
        """Steps those lanes. The others give their last results again."""
        for lane in lanes:
            self._games[lane].send([action], [1.0])
            self._results[lane] = self._games[lane].recv()
        return self._joined()

    def _joined(self) -> tuple[Tree, ...]:
        *arrays, infos = zip(*self._results, strict=True)
        info = {name: np.concatenate([each[name] for each in infos]) for name in _INFO}
        return *map(np.concatenate, arrays), info
