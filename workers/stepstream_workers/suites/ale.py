"""Atari 2600 games, on the Arcade Learning Environment's own threaded vector environment."""

from __future__ import annotations

import inspect
from typing import Any

import gymnasium
import numpy as np
from ale_py import AtariVectorEnv, roms
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from stepstream_proto.codec import Array
from stepstream_proto.tree import Tree
from stepstream_workers import device
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.arguments import check_name

DEFAULTS: dict[str, float] = {"repeat_action_probability": 0.25, "reward_clipping": False}
"""Where they are not ALE's own: sticky actions, as in Machado et al. (2018), and the game's true score."""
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

    With `episodic_life`, a lost life ends the episode, and the next begins where the game stands. That is
    done here, since a reset of ALE's always starts a new game.
    """

    def __init__(self, game: str, num_envs: int, *, episodic_life: bool = False, **kwargs: float) -> None:
        self.metadata = dict(AtariVectorEnv.metadata)
        super().__init__(game, num_envs, stack_num=1, **kwargs)
        self.autoreset_mode = self.metadata["autoreset_mode"] = AutoresetMode.DISABLED
        self.single_observation_space: gymnasium.Space
        frame = self.single_observation_space.shape[1:]
        self.single_observation_space = gymnasium.spaces.Box(0, 255, frame, np.uint8)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._episodic_life = episodic_life
        self._lives, self._goes_on = np.zeros(num_envs, np.int32), np.zeros(num_envs, bool)

    def reset(
        self, *, seed: int | Array | None = None, options: dict[str, Array] | None = None
    ) -> tuple[Array, dict[str, Array]]:
        """Starts the lanes' next episodes. A seed loads the game anew, at 0.2 s a lane."""
        if options and "reset_mask" in options:
            options = {"reset_mask": options["reset_mask"] & ~self._goes_on}
            if not options["reset_mask"].any():
                return self._last
        self._goes_on[:] = False
        return self._note(*super().reset(seed=seed, options=options))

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
        if self._episodic_life:
            self._goes_on = (info["lives"] > 0) & (info["lives"] < self._lives) & ~(terminated | truncated)
        obs, info = self._note(obs, info)
        return obs, reward, terminated | self._goes_on, truncated, info

    def _note(self, obs: Array, info: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        self._lives = info["lives"]
        self._last = obs[:, 0], {name: info[name] for name in ("lives", "episode_frame_number")}
        return self._last
