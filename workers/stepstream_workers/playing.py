"""One episode, played here by a worker's rules, and drawn with the environment's `render`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.codec import Array
from stepstream_workers.compiled.lane import EpisodeState, LaneRules
from stepstream_workers.envs import Environment
from stepstream_workers.envs.build import env_of
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.keys import Purpose, StepKeys, spread
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import Job, JobError

if TYPE_CHECKING:
    from stepstream_workers.host.playing import HostPlayer

MAX_FRAMES = 500
"""A longer episode keeps every second state, or every fourth, and so on."""


class PlayedEpisode(NamedTuple):
    episode_return: float
    """The mean over agents, if each has its own."""
    length: int
    terminated: bool
    truncated: bool
    """Neither flag is set where the episode was stopped at `max_steps`."""
    states: list[Any]
    """The first, every `stride`-th after it, and the last. For a host environment, their pictures."""
    stride: int
    agent_returns: tuple[float, ...]
    """Empty if rewards are scalars."""


class Film:
    """An episode's states so far, thinned to about MAX_FRAMES."""

    def __init__(self, first: Any) -> None:
        self._states, self._last, self._stride, self.length = [first], first, 1, 0

    def add(self, state: Any) -> None:
        self._last, self.length = state, self.length + 1
        if self.length % self._stride == 0:
            self._states.append(state)
        if len(self._states) > MAX_FRAMES + 1:
            self._states, self._stride = self._states[::2], 2 * self._stride

    def episode(self, total: Array, terminated: bool, truncated: bool) -> PlayedEpisode:
        """`total` is the return, of the reward's shape."""
        states = self._states + [self._last] * bool(self.length % self._stride)
        each = tuple(total.tolist()) if total.ndim else ()
        return PlayedEpisode(
            float(total.mean()), self.length, terminated, truncated, states, self._stride, each
        )


def player_of(job: Job) -> Player | HostPlayer:
    env = env_of(job)
    if (host := host_of(env)) is None:
        return Player(job, env)
    from stepstream_workers.host.playing import HostPlayer

    return HostPlayer(job, host)


class Player:
    """Lane 0 of a job with a JAX environment, with `ctx.is_eval` set."""

    def __init__(self, job: Job, env: Environment | None = None) -> None:
        self._rules = rules = LaneRules(dataclasses.replace(job, is_eval=True, workers=1, envs=1), env)
        if rules.env.render is None:
            raise JobError(
                f"{ids.describe(job.env)} has no `render`, so there is nothing to draw; give its Environment "
                "one: env._replace(render=...), a function (state, params, config) -> uint8[height, width, 3]"
            )
        self._render = rules.env.render
        self._keys = StepKeys(job.seed)
        self._params = rules.env_params
        if rules.randomize is not None and not job.randomize_on_reset:
            self._params = jax.jit(rules.randomize)(self._key(0, Purpose.PARAMS), self._params)

    def play(self, max_steps: int) -> PlayedEpisode:
        rules, stacker = self._rules, self._rules.stacker

        @jax.jit
        def step(weights: Any, params: Any, keys: Any, stack: Any, episode: Any, agent: Any) -> Any:
            obs = rules.observe(stack, episode.frame)
            out = rules.step(weights, params, keys[0], keys[1], jnp.int32(0), obs, episode, agent)
            return out, stacker and stacker.push(stack, out.episode.frame)

        episode = jax.jit(rules.begin)(
            self._key(0, Purpose.RESET), self._key(0, Purpose.PARAMS), self._params
        )
        self._picture(episode)  # so that a renderer that cannot work says so before a long episode
        stack, agent = stacker and stacker.start(episode.frame), rules.first_agent_state
        weights, params = jax.device_put((rules.weights, self._params))
        film, flags = Film(_kept(episode)), (False, False)
        total = np.zeros(rules.spec.reward.shape)
        while (length := film.length) < max_steps and not any(flags):
            keys = self._key(length, Purpose.ACT), self._key(length, Purpose.STEP)
            out, stack = step(weights, params, keys, stack, episode, agent)
            episode, agent, flags = out.episode, out.agent, (bool(out.terminated), bool(out.truncated))
            total = total + np.asarray(agent.prev_reward)
            film.add(_kept(episode))
        return film.episode(total, *flags)

    def pictures(self, played: PlayedEpisode) -> Iterator[Array]:
        """`uint8[height, width, 3]` for each state that was kept."""
        return map(self._picture, played.states)

    def _picture(self, episode: EpisodeState) -> Array:
        params = self._params if episode.env_params is None else episode.env_params
        return as_picture(self._render(episode.env_state, params, self._rules.env.config))

    def _key(self, step: int, purpose: Purpose) -> Any:
        return spread(self._keys.get(0, step, 1)[0, purpose], np.arange(1))[0]


def as_picture(drawn: Any) -> Array:
    picture = np.asarray(drawn)
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[-1] != 3 or not picture.size:
        is_array = hasattr(drawn, "shape")
        found = f"{picture.dtype}{list(picture.shape)}" if is_array else f"a {type(drawn).__name__}"
        raise JobError(f"env.render returned {found}; it must return uint8[height, width, 3]")
    return picture


def _kept(episode: EpisodeState) -> EpisodeState:
    return episode._replace(frame=None)
