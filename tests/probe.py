"""A probe environment and policy, and a NumPy oracle that knows every step they will take.

    run = stepstream.start(probe.config(workers={"envs": 4, "unroll": 8}, frame_stack={"n_frames": 3}))
    oracle = probe.Oracle.of(run.config)
    oracle.check(run.sample(64))              # also a StepBatch, a Sequence or a Rollout
    run.publish(probe.weights(1))             # version n must be probe.weights(n)

A frame says which episode and which step it is. Episodes last from 1 to `max_steps` steps, and end by
failure, by the time limit, or by both. Only the two factories import JAX.
"""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepstream_proto import tree
from stepstream_proto.records import Rollout, Sequence, Step, StepBatch, Transition
from stepstream_proto.step_ids import WORKER_SHIFT
from stepstream_workers.keys import Purpose, spread, step_keys

ENV, POLICY = (f"{Path(__file__).resolve()}:{name}" for name in ("make_env", "make_policy"))
"""Ids that work in any process on this machine."""
N_ACTIONS = 1 << 30
FRAMES = ("vector", "pixels", "large", "tree", "masked")


def config(**sections):
    """A small service of the probe. Each argument is merged into the section of its name."""
    base = {
        "env": {"id": ENV},
        "policy": {"id": POLICY},
        "workers": {"count": 2, "envs": 4, "unroll": 8, "gpus": 0},
        "replay": {"capacity": 4096},
    }
    return base | {k: base.get(k, {}) | v if isinstance(v, dict) else v for k, v in sections.items()}


def weights(version):
    return {"version": np.asarray(version, np.int32)}


class Settings(NamedTuple):
    max_steps: int
    longest: int
    frames: str


def make_env(frames="vector", max_steps=7, longest=10, agents=None):
    """Each episode would fail at a step from 1 to `longest`, which its reset key picks.

    `frames`: vector is f32[4], pixels is u8[3, 4], large is u8[3, 24], tree is a dict of the first two and
    an i16, and masked adds an action_mask (which the random policy refuses). With `agents`, up to 4, a reward
    has one number for each.
    """
    import jax.numpy as jnp

    from stepstream_proto.spaces import Discrete
    from stepstream_workers.envs import Environment

    assert frames in FRAMES, frames

    def reset(key, params, config):
        episode, t = key[1], jnp.uint32(0)
        return _frame(jnp, frames, episode, t, key[0]), (episode, t)

    def step(key, state, action, params, config):
        episode, t = state[0], state[1] + 1
        failed, timed_out = t == 1 + episode % config.longest, t >= config.max_steps
        info = {"terminated": failed, "truncated": timed_out, "step": t, "action": action}
        return (
            _frame(jnp, frames, episode, t, key[0]),
            (episode, t),
            _reward(key[1], agents),
            failed | timed_out,
            info,
        )

    shapes = tree.map_leaves(np.shape, _frame(np, frames, *np.zeros(3, np.uint32)))
    settings = Settings(max_steps, longest, frames)
    return Environment(settings, None, lambda _: Discrete(N_ACTIONS), lambda _: shapes, reset, step)


def make_policy(env, key):
    """Acts its weights' version, counts its steps, and reports what it saw."""
    import jax.numpy as jnp

    from stepstream_workers.policy import Policy

    def act(params, key, obs, state, ctx):
        extras = {
            "lane": ctx.lane,
            "count": state["count"],
            "digest": _digest(jnp, obs, 0),
            "is_first": ctx.is_first,
            "prev_reward": ctx.prev_reward,
            "key": key[1],
        }
        return params["version"], {"count": state["count"] + 1, "last_key": key[1]}, extras

    return Policy(act, weights(0), {"count": np.int32(0), "last_key": np.uint32(0)})


def _frame(xp, kind, episode, t, noise):
    vector = xp.stack([episode >> 16, episode & 0xFFFF, t + 1, noise >> 16], -1).astype(np.float32)
    if kind == "vector":
        return vector
    words = xp.stack([episode, t + 1, noise], -1)
    pixels = (words[..., None] >> np.arange(0, 32, 8, dtype=np.uint32) & 255).astype(np.uint8)
    if kind == "pixels":
        return pixels
    if kind == "large":
        return xp.concatenate([pixels + k for k in range(6)], -1)
    parts = {"vector": vector, "more": {"pixels": pixels, "short": (noise & 0x7FFF).astype(np.int16)}}
    return parts | ({"action_mask": pixels[..., 2, :3] > 127} if kind == "masked" else {})


def _reward(noise, agents):
    if agents:
        noise = noise[..., None] >> np.arange(0, 8 * agents, 8, dtype=np.uint32)
    return (noise & 255).astype(np.float32) / 4 - 20


def _digest(xp, obs, n_leading):
    total, used = 0, 0
    for leaf in tree.leaves(obs):
        size = int(np.prod(leaf.shape[n_leading:]))
        flat = leaf.reshape(*leaf.shape[:n_leading], size).astype(np.uint32)
        factors = (np.arange(used, used + size, dtype=np.uint32) * 2 + 1) * np.uint32(0x9E3779B1)
        total, used = total + (flat * factors).sum(-1, dtype=np.uint32), used + size
    return total


class Oracle:
    """Every step of every worker. `worker`, `lane` (within its worker) and `t` are arrays that broadcast.

    The `check` methods raise AssertionError, naming the first field and place that is wrong. They also take
    the random policy's data, whose `extras` are empty.
    """

    def __init__(
        self,
        seed=0,
        envs=4,
        unroll=8,
        *,
        n_frames=None,
        padding="zero",
        layout="flat",
        n_step=1,
        gamma=0.99,
        frames="vector",
        max_steps=7,
        longest=10,
        agents=None,
    ):
        self.seed, self.envs, self.unroll = seed, envs, unroll
        self.n_frames, self.padding, self.layout = n_frames, padding, layout
        self.n_step, self.gamma = n_step, gamma
        self.frames, self.max_steps, self.longest, self.agents = frames, max_steps, longest, agents
        self._restarts = set()
        self._keys, self._ages = (
            np.empty((0, 0, len(Purpose), 2), np.uint32),
            np.empty((0, 0, envs), np.int32),
        )

    @classmethod
    def of(cls, config):
        """From a stepstream Config, such as `run.config`."""
        stack, replay, workers = config.frame_stack, config.replay, config.workers
        kwargs = dict(config.env.kwargs)
        if config.env.max_episode_steps:
            kwargs["max_steps"] = config.env.max_episode_steps
        stacking = {"n_frames": stack.n_frames, "padding": stack.padding, "layout": stack.layout}
        returns = {"n_step": replay.n_step, "gamma": replay.gamma}
        return cls(config.seed, workers.envs, workers.unroll, **stacking, **returns, **kwargs)

    @classmethod
    def of_job(cls, job, **returns):
        stacking = {"n_frames": job.n_frames, "padding": job.padding, "layout": job.layout}
        limit = {"max_steps": job.max_episode_steps} if job.max_episode_steps else {}
        return cls(job.seed, job.envs, job.unroll, **stacking, **returns, **dict(job.env_kwargs) | limit)

    def restart(self, worker, seq):
        """Says that the worker began fresh episodes with that chunk, as it does after a loss."""
        self._restarts.add((worker, seq * self.unroll))
        self._ages = self._ages[:, :0]

    # What happens

    def locate(self, key):
        """The (worker, lane, t) that each key names."""
        number = np.ascontiguousarray(key).view(np.uint64)[..., 0]
        line, t = np.divmod((number & (1 << WORKER_SHIFT) - 1).astype(np.int64), self.unroll)
        seq, lane = np.divmod(line, self.envs)
        return (number >> WORKER_SHIFT).astype(np.int64), lane, seq * self.unroll + t

    def key(self, worker, lane, t):
        seq, within = np.divmod(np.asarray(t, np.int64), self.unroll)
        number = (
            np.asarray(worker, np.int64) << WORKER_SHIFT | (seq * self.envs + lane) * self.unroll + within
        )
        return np.ascontiguousarray(number[..., None]).view(np.uint32)

    def age(self, worker, lane, t):
        """The steps that the episode had taken before step `t`."""
        self._cover(worker, t)
        return self._ages[worker, t, lane]

    def flags(self, worker, lane, t):
        """Whether step `t` terminates, and whether it truncates."""
        taken = self.age(worker, lane, t) + 1
        episode = self._key(worker, lane, t - taken + 1, Purpose.RESET)[..., 1]
        return taken == 1 + episode % self.longest, taken >= self.max_steps

    def reward(self, worker, lane, t):
        return _reward(self._key(worker, lane, t, Purpose.STEP)[..., 1], self.agents)

    def like_reward(self, values):
        """One value for each step, so that it broadcasts against the steps' rewards."""
        return values[..., None] if self.agents else values

    def frame(self, worker, lane, start, age):
        """That of the episode which began at step `start`, after `age` steps."""
        reset = self._key(worker, lane, start, Purpose.RESET)
        stepped = self._key(worker, lane, np.maximum(start + age - 1, 0), Purpose.STEP)
        noise = np.where(age == 0, reset[..., 0], stepped[..., 0])
        parts = np.broadcast_arrays(reset[..., 1], np.asarray(age).astype(np.uint32), noise)
        return _frame(np, self.frames, *parts)

    def obs(self, worker, lane, t, after=0):
        """What action `t` saw, or with `after=1` its true result."""
        worker, lane, t = np.broadcast_arrays(worker, lane, t)
        start = t - self.age(worker, lane, t)
        newest = self.frame(worker, lane, start, t - start + after)
        if self.n_frames is None:
            return newest
        ages = (t - start + after)[..., None] + np.arange(1 - self.n_frames, 1)
        frames = self.frame(worker[..., None], lane[..., None], start[..., None], np.maximum(ages, 0))

        def stack(leaf):
            if self.padding == "zero":
                leaf[ages < 0] = 0
            if self.layout == "channels":
                frames = list(np.moveaxis(leaf, t.ndim, 0))
                return (np.stack if leaf.ndim - t.ndim in (1, 3) else np.concatenate)(frames, axis=-1)
            size = int(np.prod(leaf.shape[t.ndim :]))
            return leaf.reshape(*t.shape, size) if self.layout == "flat" else leaf

        stacks = tree.map_leaves(stack, frames)
        return stacks | {"action_mask": newest["action_mask"]} if self.frames == "masked" else stacks

    def state(self, worker, lane, t):
        """The policy's, before action `t`."""
        age = self.age(worker, lane, t)
        last_key = self._key(worker, lane, np.maximum(t - 1, 0), Purpose.ACT)[..., 1]
        return {"count": age, "last_key": np.where(age > 0, last_key, np.uint32(0))}

    def extras(self, worker, lane, t):
        worker, lane, t = np.broadcast_arrays(worker, lane, t)
        age, last_reward = self.age(worker, lane, t), self.reward(worker, lane, np.maximum(t - 1, 0))
        return {
            "lane": (worker * self.envs + lane).astype(np.int32),
            "count": age,
            "digest": _digest(np, self.obs(worker, lane, t), t.ndim),
            "is_first": age == 0,
            "prev_reward": np.where(self.like_reward(age > 0), last_reward, np.float32(0)),
            "key": self._key(worker, lane, t, Purpose.ACT)[..., 1],
        }

    def window(self, worker, lane, t, n_step=None):
        """The steps in the n-step window from `t`, and their discounted reward."""
        shape = np.broadcast(worker, lane, t).shape
        steps, total, is_open = np.zeros(shape, np.int64), 0.0, np.ones(shape, bool)
        for m in range(n_step or self.n_step):
            steps += is_open
            total += self.like_reward(is_open * self.gamma**m) * self.reward(worker, lane, t + m)
            is_open &= ~np.logical_or(*self.flags(worker, lane, t + m))
        return steps, total

    def episodes(self, worker, first, stop):
        """(returns, lengths, lanes over all workers) of those ending in `range(first, stop)`, in order."""
        t, lane = np.nonzero(np.logical_or(*self.flags(worker, *self._grid(first, stop))))
        lengths = self.age(worker, lane, t + first) + 1
        returns = self.window(worker, lane, t + first - lengths + 1, 1)[1]
        for back in range(lengths.max(initial=1) - 1):
            reward = self.reward(worker, lane, np.maximum(t + first - back, 0))
            returns += self.like_reward(back < lengths - 1) * reward
        return returns.astype(np.float32), lengths, (lane + worker * self.envs).astype(np.int32)

    def step_batch(self, worker, seq, version=0):
        """The chunk that the probe policy makes under `weights(version)`."""
        at = worker, *self._grid(seq * self.unroll, (seq + 1) * self.unroll)
        terminated, truncated = self.flags(*at)
        act = np.full(terminated.shape, version, np.int32)
        init_obs = self._first_obs(worker, at[1], at[2] + 1)
        for leaf in tree.leaves(init_obs):
            leaf[~(terminated | truncated)] = 0
        info = {"action": act, "step": self.age(*at).astype(np.uint32) + 1}
        flags = terminated.astype(np.int8), truncated.astype(np.int8)
        step = Step(act, self.obs(*at, after=1), self.reward(*at), *flags, info, init_obs)
        first = worker, np.arange(self.envs), seq * self.unroll
        return StepBatch(
            step, self.obs(*first), self.extras(*at), version, worker, seq, self.gamma, self.state(*first)
        )

    # Checks

    def check(self, record):
        checks = {
            StepBatch: self.check_steps,
            Transition: self.check_transitions,
            Sequence: self.check_sequences,
            Rollout: self.check_rollout,
        }
        checks[type(record)](record)

    def check_steps(self, batch):
        want = self.step_batch(int(batch.worker), int(batch.seq), int(batch.policy_version))
        if not batch.extras:
            step = want.step._replace(act=batch.step.act, info=want.step.info | {"action": batch.step.act})
            want = want._replace(step=step, extras={}, first_state=None)
        fields = ["step", "first_obs", "extras"] + ["first_state"] * (batch.first_state is not None)
        for name in fields:
            assert_same(getattr(batch, name), getattr(want, name), f"chunk {batch.worker, batch.seq}: {name}")

    def check_transitions(self, batch, n_step=None):
        """Any leading axes. Pass `n_step=1` for one-step rows from a service with a longer `n_step`."""
        at = worker, lane, t = self.locate(batch.key)
        steps, reward = self.window(*at, n_step)
        last = worker, lane, t + steps - 1
        terminated, truncated = self.flags(*last)
        act = batch.policy_version if batch.extras else batch.act
        want = Transition(
            obs=self.obs(*at),
            act=act,
            reward=reward.astype(np.float32),
            next_obs=self.obs(*last, after=1),
            is_terminated=terminated,
            is_truncated=truncated,
            discount=np.where(terminated, 0, self.gamma**steps).astype(np.float32),
            info={"action": act, "step": self.age(*at).astype(np.uint32) + 1},
            extras=self.extras(*at) if batch.extras else {},
            policy_version=batch.policy_version.astype(np.int32),
            key=self.key(*at),
            weight=batch.weight.astype(np.float32).reshape(t.shape),
        )
        for name in ("reward", "discount"):  # a sum of several steps may differ in its last bit
            found, wanted = getattr(batch, name), getattr(want, name)
            several = self.like_reward(steps > 1) if name == "reward" else steps > 1
            close = several & np.isclose(found, wanted, rtol=1e-6, atol=1e-5)
            wanted[close] = found[close]
        assert_same(batch, want, "transitions")

    def check_sequences(self, batch):
        worker, lane, t = self.locate(batch.key)
        at = worker[:, None], lane[:, None], t[:, None] + np.arange(batch.is_first.shape[1])
        assert_same(batch.transitions.key, self.key(*at), "consecutive keys")
        self.check_transitions(batch.transitions, n_step=1)
        assert_same(batch.is_first, self.age(*at) == 0, "is_first")
        if batch.transitions.extras:
            assert_same(batch.first_state, self.state(worker, lane, t), "first_state")

    def check_rollout(self, rollout, first_lane=0):
        worker, lane, t = self.locate(rollout.transitions.key)
        assert_same(worker * self.envs + lane, first_lane + np.indices(t.shape)[1], "the order of lanes")
        assert_same(
            t, t[0] // self.unroll * self.unroll + np.arange(self.unroll)[:, None], "the order of steps"
        )
        self.check_transitions(rollout.transitions, n_step=1)
        if rollout.transitions.extras:
            assert_same(rollout.first_state, self.state(worker[0], lane[0], t[0]), "first_state")

    def _grid(self, first, stop):
        return np.broadcast_arrays(np.arange(self.envs), np.arange(first, stop)[:, None])

    def _first_obs(self, worker, lane, t):
        """What an episode beginning at step `t` would see first."""
        self._cover(worker, t)
        ages, self._ages = self._ages, np.broadcast_to(np.int32(0), self._ages.shape)
        try:
            return self.obs(worker, lane, t)
        finally:
            self._ages = ages

    def _key(self, worker, lane, t, purpose):
        self._cover(worker, t)
        worker, lane, t = np.broadcast_arrays(worker, lane, t)
        return spread(np.moveaxis(self._keys[worker, t, purpose], -1, 0), lane)

    def _cover(self, worker, t):
        """Works out every lane's episodes, far enough for these steps."""
        workers, steps = int(np.max(worker, initial=0)) + 1, int(np.max(t, initial=0)) + 1
        if workers <= self._ages.shape[0] and steps <= self._ages.shape[1]:
            return
        assert workers * steps * self.envs < 1 << 28, (
            f"step {steps - 1} of worker {workers - 1} is implausible"
        )
        workers, steps = max(workers, self._ages.shape[0]), max(2 * steps, self._ages.shape[1], 64)
        self._keys = np.stack([step_keys(self.seed, w, 0, steps) for w in range(workers)])
        self._ages = np.empty((workers, steps, self.envs), np.int32)
        for w in range(workers):
            cuts = sorted({0, steps} | {t for other, t in self._restarts if other == w and t < steps})
            for first, stop in pairwise(cuts):
                self._ages[w, first:stop] = self._ages_from(self._keys[w, first:stop, Purpose.RESET])

    def _ages_from(self, reset_keys):
        steps, lanes = len(reset_keys), np.arange(self.envs)
        episodes = spread(reset_keys.T[..., None], lanes)[..., 1]
        lengths = np.minimum(1 + episodes % self.longest, self.max_steps).astype(np.int64)
        starts, t = np.zeros((steps + 1, self.envs), np.int64), np.zeros(self.envs, np.int64)
        while t.min() < steps:
            t = np.minimum(t + lengths[np.minimum(t, steps - 1), lanes], steps)
            starts[t, lanes] = t
        return np.arange(steps)[:, None] - np.maximum.accumulate(starts[:steps])


def assert_same(found, want, what="the tree"):
    """The same paths, shapes, dtypes and values."""
    found, want = dict(tree.items(found)), dict(tree.items(want))
    assert list(found) == list(want), f"{what} has the leaves {list(found)}, not {list(want)}"
    for path, leaf in found.items():
        a, b, name = np.asarray(leaf), np.asarray(want[path]), "/".join((what, *path))
        assert (a.shape, a.dtype) == (b.shape, b.dtype), (
            f"{name} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        )
        if not np.array_equal(a, b):
            place = tuple(np.argwhere(a != b)[0].tolist())
            raise AssertionError(
                f"{name}{list(place)} is {a[place]}, not {b[place]} ({(a != b).sum()} differ)"
            )
