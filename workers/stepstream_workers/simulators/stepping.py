"""Simulators: some lanes' environments behind one interface, in which a step never resets.

Whichever way an environment resets, `receive` gives the observation that the action led to, and `begin` the
next episode's first. So no reset is ever taken for a step.
"""

from __future__ import annotations

import abc
import operator
import sys
from collections.abc import Mapping, Sequence

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from stepstream_proto import tree
from stepstream_proto.builder import Leaves, Results
from stepstream_proto.codec import Array
from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import JobError
from stepstream_workers.simulators.fields import Fields, lane_info, own_actions
from stepstream_workers.simulators.native import NativeVector

UNSEEDED = -1
"""In place of a seed: the episode goes on with its environment's own random numbers."""
NUMBERS = float, int, np.floating, np.integer
CUT = "@cut"
"""In a SAME_STEP vector's `info`, marks the lanes that were truncated from outside it, and so not reset."""


class Simulator(abc.ABC):
    """The environments of `lanes` lanes. A seed is given for each lane that resets, and used if it can be."""

    lanes: int
    in_background = False
    """Whether they run between `send` and `receive`, outside this thread."""

    def reset(self, seeds: Array) -> Leaves:
        """Starts an episode in every lane, and returns the first frames."""
        return self.begin(np.arange(self.lanes), seeds)

    @abc.abstractmethod
    def begin(self, ended: Array, seeds: Array) -> Leaves:
        """Starts an episode in the lanes whose last step ended one, and returns their first frames."""

    @abc.abstractmethod
    def send(self, actions: Tree) -> None:
        """Begins a step."""

    @abc.abstractmethod
    def receive(self, at_limit: Array | None) -> Results:
        """The step's results. It truncates the lanes that `at_limit` marks, whatever they say."""


class Singles(Simulator):
    """One `gymnasium.Env` for each lane, stepped in turn."""

    def __init__(self, envs: Sequence[gymnasium.Env], fields: Fields) -> None:
        self.lanes, self._envs, self._fields = len(envs), envs, fields
        self._steps, self._space = [env.step for env in envs], envs[0].action_space
        self._batched, self._end_info = batch_space(self._space, self.lanes), fields.end_info(self.lanes)
        self._takes_ints = all(map(_takes_ints, envs))

    def begin(self, ended: Array, seeds: Array) -> Leaves:
        frame = self._fields.frames(len(ended))
        for row, (lane, seed) in enumerate(zip(ended.tolist(), _each(seeds), strict=True)):
            self._fields.put_frame(frame, row, self._envs[lane].reset(seed=seed)[0])
        return frame

    def send(self, actions: Tree) -> None:
        if self._takes_ints:
            self._actions = actions.tolist()
        else:
            self._actions = iterate(self._batched, own_actions(self._space, actions))

    def receive(self, at_limit: Array | None) -> Results:
        fields, results = self._fields, self._fields.results(self.lanes, self._end_info)
        frame, reward, terminated, truncated, *_ = results
        plain, has_info, numbers = frame[0], fields.has_info, () if fields.has_agents else NUMBERS
        form = fields.plain and (fields.plain.shape, fields.plain.dtype)
        limits = [False] * self.lanes if at_limit is None else at_limit.tolist()
        for lane, (step, action) in enumerate(zip(self._steps, self._actions, strict=True)):
            obs, earned, is_terminated, is_truncated, info = step(action)
            if type(obs) is np.ndarray and (obs.shape, obs.dtype) == form:
                plain[lane] = obs
            else:
                fields.put_frame(frame, lane, obs)
            reward[lane] = earned if isinstance(earned, numbers) else fields.rewards(earned)
            if has_info:
                fields.put_info(results, lane, info)
            if is_terminated or is_truncated or limits[lane]:
                terminated[lane], truncated[lane] = bool(is_terminated), bool(is_truncated or limits[lane])
                fields.put_end_info(results, lane, info)
        return results


class Masked(Simulator):
    """A VectorEnv whose ended lanes are reset through `reset_mask`, before it would reset them itself."""

    def __init__(self, env: VectorEnv, fields: Fields) -> None:
        self.lanes, self._env, self._fields = env.num_envs, env, fields
        names = ("step_async", "step_wait") if isinstance(env, AsyncVectorEnv) else ("send", "recv")
        self.in_background, self._end_info = runs_in_background(env), fields.end_info(self.lanes)
        self._halves = [getattr(env, name) for name in names] if self.in_background else []

    def reset(self, seeds: Array) -> Leaves:
        return self._frames(self._env.reset(seed=as_seed(self._env, seeds))[0], None)

    def begin(self, ended: Array, seeds: Array) -> Leaves:
        mask, by_lane = np.zeros(self.lanes, bool), np.zeros(self.lanes, seeds.dtype)
        mask[ended], by_lane[ended] = True, seeds
        seed = _each(by_lane) if has_sub_envs(self._env) else None
        return self._frames(self._env.reset(seed=seed, options={"reset_mask": mask})[0], ended)

    def send(self, actions: Tree) -> None:
        self._actions = own_actions(self._env.single_action_space, actions)
        if self.in_background:
            self._halves[0](self._actions)

    def receive(self, at_limit: Array | None) -> Results:
        fields, results = self._fields, self._fields.results(self.lanes, self._end_info)
        stepped = self._halves[1]() if self.in_background else self._env.step(self._actions)
        obs, rewards, results.terminated[:], results.truncated[:], infos = stepped
        results.reward[...] = fields.rewards(rewards, (self.lanes,))
        fields.put_frames(results.frame, self._env.observation_space, obs, None)
        for lanes, info in enumerate(infos) if isinstance(infos, list) else [(slice(None), infos)]:
            fields.put_info(results, lanes, info)
        ended = results.terminated | results.truncated
        self._finish_ends(results, np.flatnonzero(ended), infos)
        if at_limit is not None:
            results.truncated[at_limit] = True
            for lane in np.flatnonzero(at_limit & ~ended).tolist():
                fields.put_end_info(results, lane, lane_info(infos, lane))
        return results

    def _finish_ends(self, results: Results, ended: Array, infos: Tree) -> None:
        for lane in ended.tolist():
            if "final_obs" in (info := lane_info(infos, lane)):
                raise JobError(
                    "the VectorEnv's info has 'final_obs', so it resets in the same step, but it does not "
                    "say so; set its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP"
                )
            self._fields.put_end_info(results, lane, info)

    def _frames(self, obs: Tree, lanes: Array | None) -> Leaves:
        frame = self._fields.frames(self.lanes if lanes is None else len(lanes))
        self._fields.put_frames(frame, self._env.observation_space, obs, lanes)
        return frame


class Native(Masked):
    """A NativeVector, whose values never change their form, and so are taken as they come."""

    def begin(self, ended: Array, seeds: Array) -> Leaves:
        return [leaf[ended] for leaf in self._fields.own_frames(self._env.begin(ended)[0])]

    def receive(self, at_limit: Array | None) -> Results:
        obs, rewards, terminated, truncated, infos = self._env.recv()
        flags = terminated, truncated if at_limit is None else truncated | at_limit
        return Results(
            self._fields.own_frames(obs), rewards, *flags, *self._fields.own_info(infos, self.lanes)
        )


class SameStep(Masked):
    """A VectorEnv that resets within the step that ends an episode, and puts that step's values in `info`."""

    def begin(self, ended: Array, seeds: Array) -> Leaves:
        return [leaf[ended] for leaf in self._next_frames]

    def _finish_ends(self, results: Results, ended: Array, infos: Tree) -> None:
        self._next_frames = [leaf.copy() for leaf in results.frame] if ended.size else results.frame
        for lane in ended.tolist():
            obs, info = final_values(infos, lane)
            self._fields.put_frame(results.frame, lane, obs)
            for leaf in results.info:
                leaf[lane] = 0  # it holds the reset's
            self._fields.put_info(results, lane, info)
            self._fields.put_end_info(results, lane, info)


class Several(Simulator):
    """Simulators side by side, as one."""

    def __init__(self, parts: Sequence[Simulator]) -> None:
        stops = np.cumsum([part.lanes for part in parts]).tolist()
        self._parts = [
            (part, slice(stop - part.lanes, stop)) for part, stop in zip(parts, stops, strict=True)
        ]
        self.lanes, self.in_background = stops[-1], parts[0].in_background

    def reset(self, seeds: Array) -> Leaves:
        return _joined([part.reset(seeds[lanes]) for part, lanes in self._parts])

    def begin(self, ended: Array, seeds: Array) -> Leaves:
        frames = []
        for part, lanes in self._parts:
            if (own := (ended >= lanes.start) & (ended < lanes.stop)).any():
                frames.append(part.begin(ended[own] - lanes.start, seeds[own]))
        return _joined(frames)

    def send(self, actions: Tree) -> None:
        for part, lanes in self._parts:
            part.send(tree.map_leaves(operator.itemgetter(lanes), actions))

    def receive(self, at_limit: Array | None) -> Results:
        each = [part.receive(None if at_limit is None else at_limit[lanes]) for part, lanes in self._parts]
        return Results._make(tree.map_leaves(lambda *leaves: np.concatenate(leaves), *each))


class FirstLane:
    """A VectorEnv's first lane, as a single environment. Other lanes copy its actions, and are ignored."""

    def __init__(self, env: VectorEnv) -> None:
        self._env, self._mode = env, autoreset_mode(env)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space

    def reset(self, *, seed: int | None) -> tuple[Tree, dict[str, Tree]]:
        seeds = None if seed is None else as_seed(self._env, np.full(self._env.num_envs, seed))
        return self._first(self._env.reset(seed=seeds)[0]), {}

    def step(self, action: Tree) -> tuple[Tree, ...]:
        env, space = self._env, self.action_space
        actions = concatenate(space, [action] * env.num_envs, create_empty_array(space, env.num_envs))
        obs, reward, terminated, truncated, infos = env.step(actions)
        obs, info, ended = self._first(obs), lane_info(infos, 0), np.logical_or(terminated, truncated)
        is_cut = info.pop(CUT, False)
        if ended[0] and self._mode is AutoresetMode.SAME_STEP and not is_cut:
            obs, info = final_values(infos, 0)
        elif not ended[0] and ended.any() and self._mode is AutoresetMode.DISABLED:
            env.reset(options={"reset_mask": ended})
        return obs, reward[0], terminated[0], truncated[0], info

    def _first(self, obs: Tree) -> Tree:
        return next(iter(iterate(self._env.observation_space, obs)))


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """How it resets. Its attribute comes first: Gymnasium's vectors share their metadata with others."""
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def runs_in_background(env: object) -> bool:
    """Whether its step can be begun now and finished later. Under a wrapper, only `step` is safe."""
    return type(env) is AsyncVectorEnv or is_threaded(env)


def has_sub_envs(env: VectorEnv) -> bool:
    """Whether each lane is a `gymnasium.Env`, which takes its own seed."""
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def is_threaded(env: object) -> bool:
    """Whether it is one of ours, or ALE's own vector, which a factory may return."""
    return isinstance(env, (NativeVector, getattr(sys.modules.get("ale_py"), "AtariVectorEnv", ())))


def as_seed(env: VectorEnv, seeds: Array) -> list[int | None] | Array | int:
    """A seed for each lane, as this VectorEnv takes them. One that has a single generator gets the first."""
    if has_sub_envs(env):
        return _each(seeds)
    return seeds if is_threaded(env.unwrapped) else int(seeds[0])


def final_values(infos: Tree, lane: int) -> tuple[Tree, dict[str, Tree]]:
    """In SAME_STEP mode, the observation and `info` of the step that ended a lane's episode."""
    info = lane_info(infos, lane)
    final = info.pop("final_obs", None)
    if isinstance(infos, Mapping) and isinstance(batched := infos.get("final_obs"), tuple):
        final = tree.map_leaves(operator.itemgetter(lane), batched)
    if final is None:
        raise JobError(
            "the VectorEnv resets in the same step, but its info has no 'final_obs', so an episode's last "
            "observation is lost; add it, or use another autoreset mode"
        )
    last = info.pop("final_info", {})
    return final, info | last


def _takes_ints(env: gymnasium.Env) -> bool:
    """Whether its actions may be Python's integers, with which Gymnasium's own tasks are a tenth faster.

    Any other code may count on NumPy's, which Gymnasium's spaces and vectors give.
    """
    while isinstance(env, TimeLimit | OrderEnforcing):
        env = env.env
    return type(env).__module__.startswith("gymnasium.envs.") and isinstance(env.action_space, Discrete)


def _each(seeds: Array) -> list[int | None]:
    return [None if seed == UNSEEDED else seed for seed in seeds.tolist()]


def _joined(frames: Sequence[Leaves]) -> Leaves:
    return [np.concatenate(leaves) for leaves in zip(*frames, strict=True)]
