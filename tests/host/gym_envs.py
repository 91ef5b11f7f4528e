"""Gymnasium environments for the tests, and an oracle that replays a worker's steps through their own API."""

import contextlib
import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

from stepstream.replay.store.episodes import EpisodeCursor, EpisodeLog
from stepstream_proto import tree
from stepstream_proto.stacks import step_batch
from stepstream_workers.building import source_of
from stepstream_workers.evaluation import evaluate
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.loading.job import Job


class Walk(gym.Env):
    """Short random episodes that end both ways. It returns the same buffers every time, as C code does.

    Once the file `fault` exists and `after` steps are past, one step removes it, and hangs or crashes as its
    text says.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        place=spaces.Box(-np.inf, np.inf, (2,), np.float64), pixels=spaces.Box(0, 255, (2, 3), np.uint8)
    )

    def __init__(self, limit=7, fault=None, after=0, render_mode=None):
        self.limit, self.fault, self.after, self.render_mode = limit, fault, after, render_mode
        self.obs, self.info = {"place": np.zeros(2), "pixels": np.zeros((2, 3), np.uint8)}, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.obs["place"][:] = 0, self.np_random.random(2)
        self.obs["pixels"][:] = self.np_random.integers(1, 256, (2, 3))
        self.info.clear()
        self.info["t"] = -1
        return self.obs, self.info

    def step(self, action):
        assert self.action_space.contains(action) and self.t >= 0
        self.t, self.after = self.t + 1, self.after - 1
        if self.fault and self.after < 0:
            self._misbehave()
        self.obs["place"] += action + self.np_random.random(2)
        self.obs["pixels"] += np.uint8(action + 1)
        terminated, truncated = self.np_random.random() < 0.15, self.t >= self.limit
        self.info.update(t=self.t, more={"sum": self.obs["place"].sum()}, text="dropped")
        if terminated or truncated:
            self.info["won"], self.t = terminated, -1
        return self.obs, float(self.obs["place"][0]), terminated, truncated, self.info

    def render(self):
        return np.full((4, 4, 3), self.info["t"] + 1, np.uint8)

    def _misbehave(self):
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.fault, taken := f"{self.fault}.{os.getpid()}")
            with open(taken) as file:
                time.sleep(600) if file.read() == "hang" else os.kill(os.getpid(), signal.SIGSEGV)


def chunks(n, worker=0, **settings):
    """A worker's first chunks, as a learner gets them."""
    with contextlib.closing(source_of(Job(**{"envs": 4, "unroll": 5} | settings), worker)) as source:
        source.start()
        return [step_batch(source.fetch(source.dispatch()), source.layout) for _ in range(n)]


def finished(n, **settings):
    """What a shard reports of a worker's first chunks: the episodes, and the log that has them."""
    with contextlib.closing(source_of(Job(**{"envs": 4, "unroll": 5} | settings))) as source:
        source.start()
        log = EpisodeLog(source.layout, [0])
        counts = [log.add(source.fetch(source.dispatch())) for _ in range(n)]
    episodes = log.since(EpisodeCursor())[1]
    assert sum(counts) == len(episodes.returns)
    return episodes, log


def scores(max_steps, times=1, **settings):
    """An evaluation worker's scores of the same weights."""
    with contextlib.closing(source_of(Job(**{"envs": 4, "unroll": 5, "is_eval": True} | settings))) as source:
        return [evaluate(source, max_steps) for _ in range(times)]


def done(step):
    return (step.is_terminated | step.is_truncated) != 0


def assert_same(found, expected):
    assert tree.flatten(found)[1] == tree.flatten(expected)[1]
    for one, other in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(one, other)


class Oracle:
    """Checks one worker's batches, lane by lane, against single environments given the same actions.

    After a gap in `seq` it starts fresh episodes. `reseeds=False` seeds only those.
    """

    def __init__(self, make, *, seed=0, n_frames=None, padding="zero", reseeds=True, limit=None):
        self.make, self.seed, self.reseeds, self.limit = make, seed, reseeds, limit
        self.n_frames, self.padding, self.next_seq = n_frames, padding, None
        self.ends = []
        """(return, length, last info) of each episode."""

    def check(self, batch, cut_first_step=False):
        step, (unroll, envs) = batch.step, batch.step.is_terminated.shape
        self.worker, self.n_envs, first = int(batch.worker), envs, int(batch.seq) * unroll
        if batch.seq != self.next_seq:
            self.envs, self.totals = [self._env() for _ in range(envs)], np.zeros((envs, 2))
            self.obs = [self._reset(lane, first, True) for lane in range(envs)]
        self.next_seq = batch.seq + 1
        for lane in range(envs):
            assert_same(tree.map_leaves(lambda leaf, lane=lane: leaf[lane], batch.first_obs), self.obs[lane])
        for t, lane in np.ndindex(unroll, envs):
            found = tree.map_leaves(lambda leaf, at=(t, lane): leaf[at], step)
            self._check_step(found, lane, first + t, cut_first_step and t == 0)

    def _check_step(self, found, lane, number, is_cut):
        obs, reward, terminated, truncated, info = self.envs[lane].step(found.act)
        self.totals[lane] += np.sum(reward), 1
        truncated = truncated or self.totals[lane, 1] == self.limit or (is_cut and not terminated)
        self.obs[lane] = obs = tree.map_leaves(np.array, obs)
        assert_same(found.obs, obs)
        assert_same(found[2:5], (np.float32(reward), int(terminated), int(truncated)))
        assert_same(found.info, {name: info.get(name, 0) for name in found.info})
        if terminated or truncated:
            self.ends.append((*self.totals[lane], dict(info)))
            self.obs[lane], self.totals[lane] = self._reset(lane, number + 1, self.reseeds), 0
        ended = terminated or truncated
        assert_same(found.init_obs, self.obs[lane] if ended else tree.map_leaves(np.zeros_like, obs))

    def _env(self):
        if not self.n_frames:
            return self.make()
        padding = "zero" if self.padding == "zero" else "reset"
        return FrameStackObservation(Copying(self.make()), self.n_frames, padding_type=padding)

    def _reset(self, lane, step, is_seeded):
        seed = int(lane_keys(self.seed, self.worker, step, self.n_envs, Purpose.RESET)[lane, 1] >> 1)
        return tree.map_leaves(np.array, self.envs[lane].reset(seed=seed if is_seeded else None)[0])


class Copying(gym.ObservationWrapper):
    def observation(self, obs):
        return tree.map_leaves(np.array, obs)
