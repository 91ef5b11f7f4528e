"""Plays a few lanes with a worker's own source, a step at a time, and looks at every value."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from stepstream.checking.findings import Finding, running, warning
from stepstream.checking.resets import Ending, Leaves, self_reset_faults
from stepstream.checking.values import bad_actions, bad_dones, bad_numbers, masked_actions
from stepstream_proto.codec import Array
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree
from stepstream_workers.building import source_of
from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.envs import Environment
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.leaves import raw
from stepstream_workers.loading.job import Job
from stepstream_workers.source import Source
from stepstream_workers.stepping import LaneStep, take_step

LANES, HOST_LANES = 32, 8
LEAST_STEPS, MOST_STEPS = 256, 1024
_RESET_ROUNDS = 8
_ENOUGH_EPISODES = 32
_KEPT_STARTS = 256
_KEPT_ENDINGS = 64  # of terminations, and of truncations


class Played(NamedTuple):
    """What playing found, and how much was played."""

    findings: list[Finding]
    steps: int
    """Over all lanes."""
    episodes: int
    seconds: float
    """The time that those steps took, without any compile."""
    first_step: Leaves


@contextlib.contextmanager
def probed_lanes(job: Job, env: Environment) -> Iterator[Source[Any]]:
    """A source of worker 0's first few lanes, compiled, whose chunks are one step long."""
    lanes = LANES
    if (host := host_of(env)) is not None:
        size = host.sample.lanes_at_a_time
        lanes = min(job.envs, -(-HOST_LANES // size) * size)
    few = dataclasses.replace(job, envs=lanes, unroll=1, state_period=None, reset="ended", repeatable=True)
    with running("playing"), contextlib.closing(source_of(few, env=env, watch=True)) as source:
        with running("playing") if host else running("policy.act", under_vmap=True):
            source.compile()  # a JAX environment's own functions were vmapped before
        yield source


def first_step(source: Source[Any], seq: int = 0) -> LaneStep:
    """The first step of fresh episodes, under the keys of step `seq`."""
    source.start(seq)
    return take_step(source)


def named_values(step: LaneStep) -> Leaves:
    """The values by which two first steps are compared."""
    values = {
        "obs": step.frame,
        "action": step.action,
        "extras": step.extras,
        "next_obs": step.next_frame,
        "reward": step.reward,
    }
    return {name + path: leaf for name, each in values.items() for path, leaf in _leaves(each).items()}


def play(source: Source[Any], steps: int | None) -> Played:
    """Plays `steps` in each lane. By default it passes the time limit, or on a host sees enough episodes."""
    rules, spec, evidence = source.rules, source.spec, _Evidence(source.spec)
    is_jax, limit = isinstance(rules, LaneRules), rules.job.max_episode_steps or rules.own_limit
    firsts = [first_step(source, seq) for seq in (range(_RESET_ROUNDS) if is_jax else (0, 0))]
    if isinstance(rules, LaneRules):
        evidence.note(_key_faults(rules, firsts))
        for step in firsts:
            evidence.see_starts(step, np.ones(spec.envs, bool))
    else:
        evidence.note(_seed_faults(*map(named_values, firsts)))

    past_limit = int(np.clip(limit + 1, LEAST_STEPS, MOST_STEPS)) if is_jax and limit else MOST_STEPS
    source.start()
    played, seconds = 0, 0.0
    while played < (steps or (past_limit if is_jax or evidence.episodes < _ENOUGH_EPISODES else LEAST_STEPS)):
        began = time.perf_counter()
        step = take_step(source)
        seconds += time.perf_counter() - began
        evidence.see_step(step)
        played += 1
    findings = evidence.findings(played, limit)
    return Played(findings, played * spec.envs, evidence.episodes, seconds, named_values(firsts[0]))


class _Evidence:
    """What the steps so far have shown: the faults in their values, and a sample of starts and endings."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self.episodes = spec, 0
        self._lengths = np.zeros(spec.envs, int)
        self._found: dict[tuple[str, bool], Finding] = {}
        self._starts: list[tuple[Leaves, Leaves]] = []
        self._endings: dict[bool, list[Ending]] = {False: [], True: []}

    def note(self, findings: Iterable[Finding]) -> None:
        """Keeps the first finding of each kind, since the rest tend to follow from it."""
        for finding in findings:
            self._found.setdefault((finding.kind, finding.is_error), finding)

    def see_starts(self, step: LaneStep, is_first: Array) -> None:
        """Looks at the lanes in which `step` is an episode's first."""
        if is_first.any():  # any other lane's values were looked at as the last step's results
            self.note(bad_numbers({"obs": step.frame}, {"state": step.watched.state}, None))
        for lane in np.flatnonzero(is_first)[: _KEPT_STARTS - len(self._starts)]:
            self._starts.append((_leaves(step.watched.state, lane), _leaves(step.frame, lane)))

    def see_step(self, step: LaneStep) -> None:
        self.see_starts(step, self._lengths == 0)
        self._lengths += 1
        watched, done = step.watched, step.terminated | step.truncated
        finite = {"the action": step.action, "obs": step.next_frame} | _named_rewards(step.reward)
        others = {"state": watched.next_state, "info": step.info, "extras": step.extras}
        self.note(bad_numbers(finite, others, self._lengths))
        self.note(bad_actions(step.action, self._spec.action_space))
        self.note(masked_actions(step.action, step.frame, self._spec))
        if watched.said_done is not None:
            self.note(bad_dones(np.asarray(watched.said_done), step.terminated, done))
        for lane in np.flatnonzero(done):
            if len(kept := self._endings[bool(step.terminated[lane])]) < _KEPT_ENDINGS:
                both = watched.state, watched.next_state, step.frame, step.next_frame
                kept.append(Ending._make(_leaves(values, lane) for values in both))
        self.episodes += int(done.sum())
        self._lengths[done] = 0

    def findings(self, steps: int, limit: int | None) -> list[Finding]:
        """All that it found in that many steps of each lane, under that time limit."""
        if ("nan", True) in self._found:
            self._found.pop(("nan", False), None)
        if len(self._starts) >= _ENOUGH_EPISODES:
            states, frames = jax.tree.map(lambda *leaves: np.stack(leaves), *self._starts)
            self.note(self_reset_faults(states, frames, self._endings.values()))
        if not self.episodes:
            message = f"no episode ended in {steps} steps, so ends went unchecked; raise --steps to reach one"
            self.note([warning("no-end", message)])
        elif self.episodes == steps * self._spec.envs and limit != 1:
            self.note(
                [warning("done", "every step ended an episode; are env.step's reward and done swapped?")]
            )
        return list(self._found.values())


def _key_faults(rules: LaneRules, firsts: list[LaneStep]) -> Iterator[Finding]:
    """Finds a reset or a randomiser that ignores its key. `firsts` were taken under different keys."""
    if not _first_difference(*(_leaves((step.watched.state, step.frame)) for step in firsts[:2])):
        yield warning(
            "reset-key",
            "env.reset ignores its key, so every episode starts alike; draw from it with jax.random",
        )
    if rules.randomize is not None:
        keys = lane_keys(rules.job.seed, 0, 0, LANES, Purpose.PARAMS)
        drawn = _leaves(jax.jit(jax.vmap(rules.randomize, (0, None)))(keys, rules.env_params))
        if drawn and all((leaf == leaf[0]).all() for leaf in drawn.values()):
            yield warning(
                "reset-key",
                "env.randomize ignores its key, so every lane gets the same params; draw with jax.random",
            )


def _seed_faults(first: Leaves, again: Leaves) -> Iterator[Finding]:
    """Finds a host environment whose first step is another under the same seed."""
    if name := _first_difference(first, again):
        yield warning(
            "host-random",
            f"the first step's {name} differs under the same seed, so runs cannot be repeated. Call "
            "super().reset(seed=seed) and draw from self.np_random. Running statistics do this too",
        )


def _first_difference(one: Leaves, other: Leaves) -> str | None:
    return next((path for path, leaf in one.items() if leaf.tobytes() != other[path].tobytes()), None)


def _named_rewards(rewards: Array) -> dict[str, Array]:
    """The lanes' rewards, by what a finding calls them."""
    if rewards.ndim == 1:
        return {"the reward": rewards}
    return {f"the reward of agent {agent}": own for agent, own in enumerate(rewards.T)}


def _leaves(values: Tree, lanes: np.intp | slice = slice(None)) -> Leaves:
    """Copies of some lanes' values."""
    return {
        jax.tree_util.keystr(path): np.array(np.asarray(raw(leaf))[lanes])
        for path, leaf in jax.tree_util.tree_leaves_with_path(values)
    }
