"""Plays a few lanes with a worker's own source, a step at a time, and looks at every value."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stepstream.checking.findings import Finding, running, warning
from stepstream.checking.resets import self_reset_faults
from stepstream.checking.values import (
    Leaves,
    bad_actions,
    bad_dones,
    bad_numbers,
    masked_actions,
    named_leaves,
)
from stepstream_proto.pytrees import EnvParams, EnvState, Observation
from stepstream_workers.building import source_of
from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.envs import Environment
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.leaves import as_default_key, cast, zero_action
from stepstream_workers.loading.job import Job
from stepstream_workers.source import Source
from stepstream_workers.stepping import LaneStep, take_step

LANES, HOST_LANES = 32, 8
LEAST_STEPS, MOST_STEPS = 256, 1024
_RESET_ROUNDS = 8
_ENOUGH_EPISODES = 32
_KEPT_ENDINGS = 64  # of terminations, and of truncations


@contextlib.contextmanager
def probe_of(job: Job, env: Environment) -> Iterator[Probe]:
    """A Probe of worker 0's first few lanes, compiled."""
    lanes = LANES
    if (host := host_of(env)) is not None:
        size = host.sample.lanes_at_a_time
        lanes = min(job.envs, -(-HOST_LANES // size) * size)
    few = dataclasses.replace(job, envs=lanes, unroll=1, state_period=None, reset="ended", repeatable=True)
    with running("playing"), contextlib.closing(source_of(few, env=env, watch=True)) as source:
        with running("playing") if host else running("policy.act", under_vmap=True):
            source.compile()  # a JAX environment's own functions were vmapped before
        yield Probe(source)


class Probe:
    """Plays a source whose chunks are one step long, and counts the steps, episodes and seconds."""

    def __init__(self, source: Source[Any]) -> None:
        self.source = source
        self.steps, self.episodes, self.seconds = 0, 0, 0.0
        self._lengths = np.zeros(source.spec.envs, int)
        self._starts: list[Leaves] = []
        self._endings: dict[bool, list[tuple[Leaves, Leaves]]] = {False: [], True: []}
        self.first_values = self._first_step()
        """The values of the first step, by which two runs are compared."""

    def _first_step(self) -> Leaves:
        self.source.start()
        step = take_step(self.source)
        acted = {"obs": step.frame, "action": step.action, "extras": step.extras}
        return named_leaves(acted | {"next_obs": step.next_frame, "reward": step.reward})

    def play(self, steps: int | None) -> list[Finding]:
        """The first finding of each kind, since the rest tend to follow from it.

        It plays `steps` in each lane. By default it passes the time limit, or on a host sees enough episodes.
        """
        found: dict[tuple[str, bool], Finding] = {}
        for finding in self._faults(steps):
            found.setdefault((finding.kind, finding.is_error), finding)
        if ("nan", True) in found:
            found.pop(("nan", False), None)
        return list(found.values())

    def _faults(self, steps: int | None) -> Iterator[Finding]:
        rules = self.source.rules
        is_jax, limit = isinstance(rules, LaneRules), rules.job.max_episode_steps or rules.own_limit
        yield from self._key_faults(rules) if isinstance(rules, LaneRules) else self._seed_faults()
        if isinstance(rules, LaneRules):
            yield from _merge_faults(rules)
        self.source.start()
        past_limit = int(np.clip(limit + 1, LEAST_STEPS, MOST_STEPS)) if is_jax and limit else MOST_STEPS
        for played in range(1, (steps or past_limit) + 1):
            began = time.perf_counter()
            step = take_step(self.source)
            self.seconds += time.perf_counter() - began
            yield from self._step_faults(step)
            if not (steps or is_jax) and played >= LEAST_STEPS and self.episodes >= _ENOUGH_EPISODES:
                break
        for endings in self._endings.values():
            yield from self_reset_faults(self._starts, endings)
        if not self.episodes:
            fix = "raise --steps to reach one"
            yield warning("no-end", f"no episode ended in {played} steps, so ends went unchecked; {fix}")
        elif self.episodes == self.steps and limit != 1:
            yield warning("done", "every step ended an episode; are env.step's reward and done swapped?")

    def _key_faults(self, rules: LaneRules) -> Iterator[Finding]:
        """Resets under several keys, and finds a reset or a randomiser that ignores them."""
        for seq in range(_RESET_ROUNDS):
            self.source.start(seq)
            yield from self._start_faults(take_step(self.source))
        if not any(map(_first_difference, self._starts[:LANES], self._starts[LANES:])):
            yield warning(
                "reset-key",
                "env.reset ignores its key, so every episode starts alike; draw from it with jax.random",
            )
        if rules.randomize is not None:
            keys = lane_keys(rules.job.seed, 0, 0, LANES, Purpose.PARAMS)
            drawn = named_leaves({"": jax.jit(jax.vmap(rules.randomize, (0, None)))(keys, rules.env_params)})
            if drawn and all((leaf == leaf[0]).all() for leaf in drawn.values()):
                yield warning(
                    "reset-key",
                    "env.randomize ignores its key, so every lane gets the same params; draw with jax.random",
                )

    def _seed_faults(self) -> Iterator[Finding]:
        """Finds a host environment whose first step is another under the same seed."""
        if name := _first_difference(self.first_values, self._first_step()):
            yield warning(
                "host-random",
                f"the first step's {name} differs under the same seed, so runs cannot be repeated. Call "
                "super().reset(seed=seed) and draw from self.np_random. Running statistics do this too",
            )

    def _start_faults(self, step: LaneStep) -> Iterator[Finding]:
        """Looks at the lanes whose episodes begin. The others' values were the last step's results."""
        if (lanes := np.flatnonzero(self._lengths == 0)).size:
            yield from bad_numbers({"obs": step.frame}, {"state": step.watched.state}, None)
        for lane in lanes[: _RESET_ROUNDS * LANES - len(self._starts)]:
            self._starts.append(_sample(step.watched.state, step.frame, lane))

    def _step_faults(self, step: LaneStep) -> Iterator[Finding]:
        yield from self._start_faults(step)
        self._lengths += 1
        spec, watched, done = self.source.spec, step.watched, step.terminated | step.truncated
        finite = {"the action": step.action, "obs": step.next_frame}
        if spec.agents:
            finite |= {f"the reward of agent {agent}": own for agent, own in enumerate(step.reward.T)}
        others = {"state": watched.next_state, "info": step.info, "extras": step.extras}
        yield from bad_numbers(finite | {"the reward": step.reward}, others, self._lengths)
        yield from bad_actions(step.action, spec.action_space)
        yield from masked_actions(step.action, step.frame, spec)
        if watched.said_done is not None:
            yield from bad_dones(np.asarray(watched.said_done), step.terminated, done)
        for lane in np.flatnonzero(done):
            if len(kept := self._endings[bool(step.terminated[lane])]) < _KEPT_ENDINGS:
                before = _sample(watched.state, step.frame, lane)
                kept.append((before, _sample(watched.next_state, step.next_frame, lane)))
        self.steps += spec.envs
        self.episodes += int(done.sum())
        self._lengths[done] = 0


def _merge_faults(rules: LaneRules) -> Iterator[Finding]:
    """Finds a `merge_reset` that changes a running episode, as it would whenever another lane ends."""
    env, merge = rules.env, rules.env.merge_reset
    if merge is None:
        return

    def states(key: jax.Array, params: EnvParams) -> tuple[EnvState, EnvState]:
        fresh = rules.begin(key, key, params).env_state
        state = cast(
            env.step(as_default_key(key), fresh, zero_action(rules.space), params, env.config)[1], fresh
        )
        return state, cast(merge(jnp.bool_(False), fresh, state), state)

    both = jax.jit(states)(lane_keys(rules.job.seed, 0, 0, 1, Purpose.RESET)[0], rules.env_params)
    if name := _first_difference(*(named_leaves({"state": state}) for state in both)):
        yield Finding(
            "merge-reset",
            f"env.merge_reset(done, fresh, state) changes {name} where done is false; it must give `state`",
        )


def _first_difference(one: Leaves, other: Leaves) -> str | None:
    return next((name for name, leaf in one.items() if leaf.tobytes() != other[name].tobytes()), None)


def _sample(state: EnvState, frame: Observation, lane: np.intp) -> Leaves:
    """A copy of one lane's state and observation."""
    return {name: np.array(leaf[lane]) for name, leaf in named_leaves({"state": state, "obs": frame}).items()}
