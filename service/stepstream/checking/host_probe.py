"""Plays a few lanes of a host environment with a worker's own source, and looks at every value."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from stepstream.checking.findings import Finding, running
from stepstream.checking.probe import LEAST_STEPS, MOST_STEPS, Played, episode_faults
from stepstream.checking.resets import Ending, Leaves, self_reset_faults
from stepstream.checking.values import bad_actions, bad_numbers, masked_actions
from stepstream_proto import tree
from stepstream_proto.records import StepBatch
from stepstream_proto.stacks import step_batch
from stepstream_workers.envs import Environment
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.host.source import HostSource
from stepstream_workers.loading.job import Job

LANES = 8
_ENOUGH_EPISODES = 32


def play(job: Job, env: Environment, steps: int | None) -> Played:
    """Plays `steps` in each lane: by default until enough episodes have ended, within MOST_STEPS."""
    found: dict[tuple[str, bool], Finding] = {}
    starts: list[Leaves] = []
    endings: dict[bool, list[Ending]] = {False: [], True: []}
    with running("playing"), _source(job, env) as source:
        first, began = _seen(_step(source)), time.perf_counter()
        source.start()
        lengths, played, episodes = np.zeros(source.spec.envs, int), 0, 0
        while played < (steps or (LEAST_STEPS if episodes >= _ENOUGH_EPISODES else MOST_STEPS)):
            batch, lengths = _step(source), lengths + 1
            step = tree.map_leaves(lambda leaf: leaf[0], batch.step)
            findings = list(_value_faults(source, batch, step, lengths))
            if not played:
                findings += _seed_faults(first, _seen(batch))
            for finding in findings:
                found.setdefault((finding.kind, finding.is_error), finding)
            for lane in np.flatnonzero(step.is_terminated | step.is_truncated).tolist():
                lengths[lane], episodes = 0, episodes + 1
                starts.append(_lane(step.init_obs, lane))
                before, after = _lane(batch.first_obs, lane), _lane(step.obs, lane)
                endings[bool(step.is_terminated[lane])].append(Ending({}, {}, before, after))
            played += 1
        seconds = time.perf_counter() - began
    findings = list(found.values())
    if len(starts) >= _ENOUGH_EPISODES and not job.n_frames:
        frames = {path: np.stack([start[path] for start in starts]) for path in starts[0]}
        findings += self_reset_faults({}, frames, endings.values())
    findings += episode_faults(episodes, played, len(lengths), job.max_episode_steps)
    return Played(findings, played * len(lengths), episodes, seconds, first)


def first_step(job: Job, env: Environment) -> Leaves:
    """What `play` gives as its `first_step`."""
    with running("playing"), _source(job, env) as source:
        return _seen(_step(source))


def _source(job: Job, env: Environment) -> contextlib.closing[HostSource]:
    """Worker 0's first lanes, a step at a time."""
    host = host_of(env)
    assert host is not None
    size = host.sample.lanes_at_a_time
    few = dataclasses.replace(job, envs=min(job.envs, -(-LANES // size) * size), unroll=1, state_period=None)
    return contextlib.closing(HostSource(few, 0, env))


def _step(source: HostSource) -> StepBatch:
    return step_batch(source.fetch(source.dispatch()), source.layout)


def _value_faults(source: HostSource, batch: StepBatch, step: Any, lengths: Any) -> Iterator[Finding]:
    space, extras = source.spec.action_space, tree.map_leaves(lambda leaf: leaf[0], batch.extras)
    yield from bad_numbers({"obs": step.init_obs if batch.seq else batch.first_obs}, {}, None)
    finite = {"the action": step.act, "obs": step.obs, "the reward": step.reward}
    yield from bad_numbers(finite, {"info": step.info, "extras": extras}, lengths)
    yield from bad_actions(step.act, space)
    yield from masked_actions(step.act, batch.first_obs, source.spec)


def _seed_faults(first: Leaves, again: Leaves) -> Iterator[Finding]:
    if name := next((name for name, leaf in first.items() if leaf.tobytes() != again[name].tobytes()), None):
        message = (
            f"the first step's {name} differs under the same seed, so runs cannot be repeated. Call "
            "super().reset(seed=seed) and draw from self.np_random. Running statistics do this too"
        )
        yield Finding("host-random", message, is_error=False)


def _seen(batch: StepBatch) -> Leaves:
    step = batch.step
    values = {"obs": batch.first_obs, "action": step.act, "next_obs": step.obs, "reward": step.reward}
    return {".".join((name, *path)): leaf for name, each in values.items() for path, leaf in tree.items(each)}


def _lane(values: Any, lane: int) -> Leaves:
    return {tree.label(path): leaf[lane] for path, leaf in tree.items(values)}
