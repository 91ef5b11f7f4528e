"""The Player of a host environment, which keeps pictures, since a simulator's state cannot be kept."""

from __future__ import annotations

import dataclasses

import gymnasium
import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.tree import Tree
from stepstream_workers.envs.hosted import HostEnv
from stepstream_workers.host.source import HostSource
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.player import Player, as_picture, job_to_play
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
            return camera.first, camera.last if has_ended else np.array(as_picture(camera.render()))
        first, last = (tree.leaves(each)[self._image][0] for each in (step.frame, step.next_frame))
        return _in_colour(first), _in_colour(last)

    def _with_camera(self, env: object) -> object:
        if not isinstance(env, gymnasium.Env) or env.render_mode != "rgb_array":
            return env
        self._camera = _Camera(env)
        return self._camera


class _Camera(gymnasium.Wrapper):  # type: ignore[misc]
    """Draws an episode's first and last states, which are gone by the time that a chunk is made."""

    first = last = None

    def reset(self, **kwargs: object) -> object:
        if self.first is not None:
            self.last = np.array(as_picture(self.render()))
        result = self.env.reset(**kwargs)
        if self.first is None:
            self.first = np.array(as_picture(self.render()))
        return result


def _is_image(leaf: Array) -> bool:
    return leaf.dtype == np.uint8 and (leaf.ndim == 2 or (leaf.ndim == 3 and leaf.shape[-1] in (1, 3)))


def _in_colour(image: Array) -> Array:
    return np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3))
