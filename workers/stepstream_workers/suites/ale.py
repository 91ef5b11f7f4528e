"""Atari 2600 games, on the Arcade Learning Environment's own threaded vector environment."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from ale_py import Action, AtariVectorEnv, roms

from stepstream_proto.codec import Array
from stepstream_workers import device
from stepstream_workers.simulators.native import NativeVector, Stepped, check_settings
from stepstream_workers.simulators.stepping import UNSEEDED
from stepstream_workers.suites.arguments import check_name

DEFAULTS: dict[str, float] = {"repeat_action_probability": 0.25, "reward_clipping": False}
"""Where they are not ALE's own: sticky actions, as in Machado et al. (2018), and the game's true score."""
_INFO = "lives", "episode_frame_number"
_REFUSED = {
    "autoreset_mode": "the worker resets each game itself",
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
    parameters = inspect.signature(AtariVectorEnv).parameters.values()
    check_settings(
        id, kwargs, {each.name: each.default for each in parameters if each.name != "game"}, _REFUSED
    )
    kwargs = DEFAULTS | {"num_threads": min(num_envs, device.own_threads())} | kwargs
    return Atari(name, num_envs, **kwargs)


class Atari(NativeVector):
    """ALE's vector environment with single frames. A seed loads the game anew, at 0.2 s a lane.

    Lives are not left to ALE, whose reset always starts a new game. If each begins with a press of FIRE, each
    lane has a vector of its own, so that it can take that step alone.
    """

    def __init__(
        self, game: str, num_envs: int, episodic_life: bool = False, reward_clipping: bool = False, **own: Any
    ) -> None:
        own |= {"stack_num": 1, "reward_clipping": False}
        alone = own | {"num_threads": 1, "thread_affinity_offset": -1}
        self._fire: int | None = None
        """The action that begins each life, if any."""
        if episodic_life and own.get("use_fire_reset", True):
            actions = AtariVectorEnv(game, 1, **alone).ale.get_action_set()
            self._fire = actions.index(Action.FIRE) if Action.FIRE in actions else None
        if self._fire is None:
            self._vectors = [AtariVectorEnv(game, num_envs, **own)]
        else:
            self._vectors = [AtariVectorEnv(game, 1, **alone) for _ in range(num_envs)]
        first = self._vectors[0]
        frame = gymnasium.spaces.Box(0, 255, first.single_observation_space.shape[1:], np.uint8)
        super().__init__(num_envs, frame, first.single_action_space, episodic_life, reward_clipping)

    def _new_games(self, lanes: Array, seeds: Array | None) -> None:
        seeds = np.full(len(lanes), UNSEEDED) if seeds is None else seeds
        if self._fire is None:
            obs, info = self._vectors[0].ale.reset(lanes, seeds)  # of every lane
            self._show(np.arange(self.num_envs), *_kept([obs], [info]))
            return
        for lane, seed in zip(lanes, seeds, strict=True):
            self._vectors[lane].ale.reset([0], [seed])
        self._press_fire(lanes)  # sticky actions swallow a quarter of ALE's own presses

    def _next_life(self, lane: int) -> bool:
        return self._fire is None or not self._press_fire(np.array([lane]))

    def _press_fire(self, lanes: Array) -> bool:
        """One step of FIRE in those lanes, outside any episode. Returns whether it ended a game."""
        vectors = [self._vectors[lane] for lane in lanes]
        for vector in vectors:
            vector.ale.send([self._fire], [1.0])
        obs, reward, terminated, truncated, info = _received(vectors)
        self._scores[lanes] += reward
        self._show(lanes, obs, info)
        return bool((terminated | truncated).any())

    def _send(self, actions: Array) -> None:
        for vector, own in zip(self._vectors, np.split(actions, len(self._vectors)), strict=True):
            vector.send(own)

    def _receive(self) -> Stepped:
        return _received(self._vectors)


def _received(vectors: list[AtariVectorEnv]) -> Stepped:
    """The results of those vectors' steps, side by side."""
    stacks, *outcomes, infos = zip(*(vector.recv() for vector in vectors), strict=True)
    obs, info = _kept(stacks, infos)
    reward, terminated, truncated = map(np.concatenate, outcomes)
    return obs, reward, terminated, truncated, info


def _kept(stacks: Sequence[Array], infos: Sequence[dict[str, Array]]) -> tuple[Array, dict[str, Array]]:
    info = {name: np.concatenate([each[name] for each in infos]) for name in _INFO}
    return np.concatenate(stacks)[:, 0], info
