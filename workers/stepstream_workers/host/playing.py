"""The Player of a host environment, which keeps pictures, since a simulator's state cannot be kept."""

from __future__ import annotations

import dataclasses

import gymnasium
import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.tree import Tree
from stepstream_workers.envs.hosted import GymEnv, HostEnv
from stepstream_workers.host.source import HostSource
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.player import Player, as_picture, job_to_play
from stepstream_workers.simulators.native import NativeVector
from stepstream_workers.stepping import LaneStep


class HostPlayer(Player):
    """Plays a job whose environment is `host`. It shows what `render` draws, or else an image it observes."""

    def __init__(self, job: Job, host: HostEnv) -> None:
        self._camera: _Camera | None = None
        if host.takes("render_mode"):
            while host.spare:  # which was made without it
                host.spare.pop().close()
            host = dataclasses.replace(host, kwargs={**host.kwargs, "render_mode": "rgb_array"})
        host = dataclasses.replace(host, wrappers=(*host.wrappers, (self._with_camera, {})))
        self.source = HostSource(job_to_play(job, host.sample.lanes_at_a_time), 0, host.environment())
        images = [i for i, leaf in enumerate(tree.leaves(host.sample.frame)) if _is_image(leaf)]
        if self._camera is None and not images:
            raise JobError(
                f"{host.name} has nothing to draw; return one gymnasium.Env with render_mode='rgb_array', "
                "or give the factory a parameter render_mode"
            )
        self._image = images[0] if images else 0

    def _states(self, step: LaneStep) -> tuple[Tree, Tree]:
        if camera := self._camera:
            has_ended = step.terminated[0] or step.truncated[0]
            return camera.first, camera.last if has_ended else camera.picture()
        first, last = (tree.leaves(each)[self._image][0] for each in (step.frame, step.next_frame))
        return _in_colour(first), _in_colour(last)

    def _with_camera(self, env: GymEnv) -> GymEnv:
        if env.render_mode != "rgb_array" or not isinstance(env.unwrapped, gymnasium.Env | NativeVector):
            return env
        self._camera = _SingleCamera(env) if isinstance(env, gymnasium.Env) else _VectorCamera(env)
        return self._camera


class _Camera:
    """A wrapper that draws an episode's first and last states, which are gone once a chunk is made."""

    env: GymEnv
    first = last = None

    def picture(self) -> Array:
        drawn = self.env.render()
        return np.array(as_picture(drawn if isinstance(self.env, gymnasium.Env) else drawn[0]))

    def reset(self, **kwargs: object) -> object:
        if self.first is not None:
            self.last = self.picture()
        result = self.env.reset(**kwargs)
        if self.first is None:
            self.first = self.picture()
        return result


class _SingleCamera(_Camera, gymnasium.Wrapper): ...  # type: ignore[misc]


class _VectorCamera(_Camera, gymnasium.vector.VectorWrapper): ...  # type: ignore[misc]


def _is_image(leaf: Array) -> bool:
    return leaf.dtype == np.uint8 and (leaf.ndim == 2 or (leaf.ndim == 3 and leaf.shape[-1] in (1, 3)))


def _in_colour(image: Array) -> Array:
    return np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3))
