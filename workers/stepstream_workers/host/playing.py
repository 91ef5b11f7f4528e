"""One episode of a host environment, played by a worker's own source, and its pictures."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import TERMINATED, TRUNCATED
from stepstream_workers.envs.hosted import HostEnv
from stepstream_workers.host.source import HostSource
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.playing import Film, PlayedEpisode, as_picture


class HostPlayer:
    """Lane 0 of a job, with `ctx.is_eval` set. It shows what `render` draws, or else an image it observes."""

    def __init__(self, job: Job, host: HostEnv) -> None:
        self._camera: _Camera | None = None
        if host.takes("render_mode"):
            host = dataclasses.replace(host, kwargs={**host.kwargs, "render_mode": "rgb_array"}, spare=[])
        host = dataclasses.replace(host, wrappers=(*host.wrappers, (self._with_camera, {})))
        lanes = host.sample.lanes_at_a_time
        job = dataclasses.replace(job, is_eval=True, workers=1, envs=lanes, unroll=1, state_period=None)
        self._source = HostSource(job, 0, host.environment())
        images = [i for i, leaf in enumerate(tree.leaves(host.sample.frame)) if _is_image(leaf)]
        if self._camera is None and not images:
            raise JobError(
                f"{host.name} has nothing to draw; return one gymnasium.Env with render_mode='rgb_array', "
                "or give the factory a parameter render_mode"
            )
        self._image = images[0] if images else 0

    def play(self, max_steps: int) -> PlayedEpisode:
        with contextlib.closing(self._source) as source:
            source.start()
            layout, film = source.layout, None
            total, length, marks = np.zeros(source.spec.reward.shape), 0, 0
            while length < max_steps and not marks:
                chunk = source.fetch(source.dispatch())
                steps, ends = layout.steps.read(chunk.sections), layout.ends.read(chunk.sections)
                marks = int(steps.marks[0, -2]) & (TERMINATED | TRUNCATED)
                total, length = total + steps.reward[0, -2], length + 1
                if camera := self._camera:
                    first, now = camera.first, camera.last if marks else camera.render()
                else:
                    frames, finals = (tree.leaves(each.frame)[self._image] for each in (steps, ends))
                    first, now = _in_colour(frames[0, -2]), _in_colour(finals[0] if marks else frames[0, -1])
                film = film or Film(np.array(as_picture(first)))
                film.add(np.array(as_picture(now)))
        assert film is not None
        return film.episode(total, bool(marks & TERMINATED), bool(marks & TRUNCATED))

    def pictures(self, played: PlayedEpisode) -> Iterator[Array]:
        return iter(played.states)

    def _with_camera(self, env: Any) -> Any:
        if not isinstance(env, gymnasium.Env) or env.render_mode != "rgb_array":
            return env
        self._camera = _Camera(env)
        return self._camera


class _Camera(gymnasium.Wrapper):  # type: ignore[misc]
    """Draws an episode's first and last states, which are gone by the time that a chunk is made."""

    first = last = None

    def reset(self, **kwargs: Any) -> Any:
        if self.first is not None:
            self.last = np.array(self.render())
        result = self.env.reset(**kwargs)
        if self.first is None:
            self.first = np.array(self.render())
        return result


def _is_image(leaf: Array) -> bool:
    return leaf.dtype == np.uint8 and (leaf.ndim == 2 or (leaf.ndim == 3 and leaf.shape[-1] in (1, 3)))


def _in_colour(image: Array) -> Array:
    return np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3))
