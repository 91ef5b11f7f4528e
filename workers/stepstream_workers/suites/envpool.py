"""EnvPool's environments, which it steps on threads, in C++."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import envpool
import gymnasium
import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.tree import Tree
from stepstream_workers import device
from stepstream_workers.loading.job import JobError
from stepstream_workers.simulators.native import NativeVector, Stepped, check_settings
from stepstream_workers.suites.arguments import blaming, blaming_kwargs, check_name

_REFUSED = {
    **dict.fromkeys(("seed", "env_seed"), "set the config's seed, from which each lane gets its own"),
    "max_num_players": "a lane is one player's game",
    "gym_reset_return_info": "the worker needs it",
}
_DRAWING = {"from_pixels": False, "render_width": 0, "render_height": 0, "render_camera_id": 0}
"""What `envpool.make` takes besides a task's config."""
_JUMANJI = "Jumanji/"
REFUSED = {
    name: "EnvPool's ports of Jumanji mix up time limits and terminations, which would bias a learner; "
    f"use jumanji/{port.removeprefix(_JUMANJI)}"
    for port in envpool.list_all_envs()
    if port.startswith(_JUMANJI) and "Sokoban" not in port  # whose ends are right
    for name in (port, port.removeprefix(_JUMANJI))
}

# EnvPool gives float32 spaces float64 bounds, which no user can mend.
warnings.filterwarnings("ignore", ".*precision lowered by casting", module="gymnasium.spaces.box")


def names() -> list[str]:
    """EnvPool's ids, less those that are refused."""
    return [name for name in envpool.list_all_envs() if name not in REFUSED]


def make(
    name: str,
    num_envs: int = 1,
    max_episode_steps: int | None = None,
    render_mode: str | None = None,
    **kwargs: Any,
) -> Pool:
    """That many lanes of a task. `kwargs` are those of `envpool.make`."""
    id = check_name("envpool", name, names(), REFUSED)
    with blaming(f"{id} cannot be loaded"):  # as for a missing system library
        defaults = envpool.make_spec(name).config._asdict()
    if max_episode_steps is not None:
        kwargs["max_episode_steps"] = max_episode_steps
    check_settings(id, kwargs, defaults | _DRAWING, _REFUSED)
    if kwargs.get("noop_max") == 0:
        raise JobError(f"{id}: noop_max=0 would hang EnvPool; its least is 1")
    if kwargs.get("episodic_life") and "reward_clip" not in defaults:
        raise JobError(f"{id} takes no episodic_life, since only Atari's games say when they are over")
    single_frames = {"stack_num": 1} if "stack_num" in defaults else {}
    with blaming_kwargs(id, kwargs):
        kwargs = {"num_threads": min(num_envs, device.own_threads())} | single_frames | kwargs
        return Pool(name, num_envs, render_mode, **kwargs)


class Pool(NativeVector):
    """A pool in its synchronous mode. It takes seeds only as it is made, so a seeded reset makes another.

    EnvPool would spend the step after an end on a reset, and ignore that step's action. Here an ended lane is
    reset by its id before that.
    """

    unstored = "elapsed_step", "ram"
    has_one_seed = True  # EnvPool would copy a list of them into every lane, and again at every step

    def __init__(
        self, name: str, num_envs: int, render_mode: str | None, reward_clip: bool = False, **own: Any
    ) -> None:
        spec = envpool.make_spec(name, **own)
        config = spec.config._asdict()
        if config["max_num_players"] > 1:
            raise JobError(
                f"envpool/{name} has {config['max_num_players']} players, but a lane is one's game"
            )
        obs, actions = spec.observation_space, spec.action_space
        if isinstance(actions, gymnasium.spaces.Dict):
            raise JobError(f"envpool/{name} is not supported: its action is a dict of {list(actions)}")
        self._has_planes = "stack_num" in config and isinstance(obs, gymnasium.spaces.Box)
        if self._has_planes:
            obs = gymnasium.spaces.Box(0, 255, _as_images(obs.low[None]).shape[1:], np.uint8)
        super().__init__(num_envs, obs, actions, config.get("episodic_life", False), reward_clip)
        self.render_mode = render_mode
        self._make = functools.partial(
            envpool.make_gymnasium, name, num_envs=num_envs, render_mode=render_mode, **own
        )

    def render(self) -> Array:
        pictures: Array = self._pool.render(np.arange(self.num_envs))
        return pictures

    def close_extras(self, **_: object) -> None:
        self._pool: Any = None  # which ends its threads

    def _new_games(self, lanes: Array, seeds: Array | None) -> None:
        if seeds is not None:
            self._pool = self._make(seed=int(seeds[0]))
        self._show(lanes, *self._kept(*self._pool.reset(lanes.astype(np.int32))))

    def _next_life(self, lane: int) -> bool:
        """Takes EnvPool's reset step in this lane alone, since `reset` would start a new game."""
        lanes, lives = np.array([lane]), self._seen[1]["lives"][lane]
        obs, *_, info = self._pool.step(np.zeros(1, int), lanes)
        self._show(lanes, *self._kept(obs, info))
        return bool(info["lives"][0] <= lives)  # or else its no-ops ended the game, and it began another

    def _send(self, actions: Array) -> None:
        self._pool.send(actions)

    def _receive(self) -> Stepped:
        obs, reward, terminated, truncated, info = self._pool.recv()
        if self._episodic_life:
            terminated &= info["terminated"] != 0
        obs, info = self._kept(obs, info)
        return obs, reward, terminated, truncated, info

    def _kept(self, obs: Tree, info: dict[str, Tree]) -> tuple[Tree, dict[str, Tree]]:
        del info["env_id"], info["players"]
        return _as_images(obs) if self._has_planes else obs, info


def _as_images(planes: Array) -> Array:
    """`[lanes, colours, height, width]` as `ale/` has frames: the colours last, and no axis for one."""
    return planes[:, 0] if planes.shape[1] == 1 else np.moveaxis(planes, 1, -1)
