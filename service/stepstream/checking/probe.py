"""Plays a few lanes by the workers' own rules, a step at a time, and looks at every value."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream.checking.findings import Finding, running
from stepstream.checking.resets import Ending, Leaves, key_faults, randomizer_faults, self_reset_faults
from stepstream.checking.values import bad_actions, bad_dones, bad_numbers, masked_actions
from stepstream_proto.codec import Array
from stepstream_workers.compiled.lane import EpisodeState, LaneRules, StepResult
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.leaves import raw

LANES = 32
LEAST_STEPS, MOST_STEPS = 256, 1024
_RESET_ROUNDS = 8
_KEPT_ENDINGS = 64  # of terminations, and of truncations


class Played(NamedTuple):
    """What playing found, and how much was played."""

    findings: list[Finding]
    steps: int
    """Over all lanes."""
    episodes: int
    seconds: float
    """Spent in steps, but for the first, which compiles."""
    first_step: Leaves


def play(rules: LaneRules, steps: int | None) -> Played:
    """Plays `steps` in each of LANES lanes: by default past the time limit, if that is within MOST_STEPS."""
    limit = rules.job.max_episode_steps or getattr(rules.env.config, "max_steps", None)
    steps = steps or int(np.clip((limit or MOST_STEPS) + 1, LEAST_STEPS, MOST_STEPS))
    lanes = _ProbedLanes(rules)
    found: dict[tuple[str, bool], Finding] = {}  # the first of each kind: the rest tend to follow from it
    endings: dict[bool, list[Ending]] = {False: [], True: []}
    episodes, seconds = 0, 0.0

    def note(findings: Iterable[Finding]) -> None:
        for finding in findings:
            found.setdefault((finding.kind, finding.is_error), finding)

    starts = [lanes.begin(t) for t in range(_RESET_ROUNDS)]
    for start in starts:
        note(bad_numbers({"obs": start.frame}, {"state": start.env_state}, None))
    note(key_faults(_leaves(starts[0]), _leaves(lanes.begin(0, reset_step=1))))
    note(randomizer_faults(_leaves(lanes.drawn_params())))
    episode, agent, stack = starts[0], lanes.first_agent_state, None
    for t in range(steps):
        began = time.perf_counter()
        outcome, stack = lanes.step(t, episode, agent, stack)
        seconds += (time.perf_counter() - began) * (t > 0)
        if t == 0:
            first = _seen(episode, outcome)
        after, length = outcome.episode, np.asarray(outcome.agent.length)
        action, rewards = outcome.agent.prev_action, _named_rewards(np.asarray(outcome.agent.prev_reward))
        others = {"state": after.env_state, "info": outcome.info, "extras": outcome.extras}
        note(bad_numbers({"the action": action, "obs": after.frame} | rewards, others, length))
        note(bad_actions(action, rules.spec.action_space))
        note(masked_actions(jax.device_get(action), episode.frame, rules.spec))
        terminated = np.asarray(outcome.terminated)
        done = terminated | np.asarray(outcome.truncated)
        note(bad_dones(np.asarray(outcome.said_done), terminated, done))
        for lane in np.flatnonzero(done):
            if len(kept := endings[bool(terminated[lane])]) < _KEPT_ENDINGS:
                both = episode.env_state, after.env_state, episode.frame, after.frame
                kept.append(Ending._make(_leaves(values, lane) for values in both))
        episodes += int(done.sum())
        episode, agent = after, outcome.agent
        if done.any():
            episode, agent = lanes.select(
                done, (lanes.begin(t + 1), lanes.first_agent_state), (episode, agent)
            )

    if ("nan", True) in found:
        found.pop(("nan", False), None)
    first_states, first_frames = (
        jax.tree.map(lambda *parts: np.concatenate(parts), *map(_leaves, trees))
        for trees in ([start.env_state for start in starts], [start.frame for start in starts])
    )
    note(self_reset_faults(first_states, first_frames, endings.values()))
    note(episode_faults(episodes, steps, LANES, limit))
    return Played(list(found.values()), steps * LANES, episodes, seconds, first)


def episode_faults(episodes: int, steps: int, lanes: int, limit: int | None) -> Iterable[Finding]:
    if not episodes:
        message = f"no episode ended in {steps} steps, so ends went unchecked; raise --steps to reach one"
        yield Finding("no-end", message, is_error=False)
    elif episodes == steps * lanes and limit != 1:
        message = "every step ended an episode; are env.step's reward and done swapped?"
        yield Finding("done", message, is_error=False)


def first_step(rules: LaneRules) -> Leaves:
    """What `play` gives as its `first_step`."""
    lanes = _ProbedLanes(rules)
    episode = lanes.begin(0)
    return _seen(episode, lanes.step(0, episode, lanes.first_agent_state, None)[0])


def _seen(before: EpisodeState, outcome: StepResult) -> Leaves:
    values = {
        "obs": before.frame,
        "action": outcome.agent.prev_action,
        "extras": outcome.extras,
        "next_obs": outcome.episode.frame,
        "reward": outcome.agent.prev_reward,
    }
    return {name + path: leaf for name, each in values.items() for path, leaf in _leaves(each).items()}


class _ProbedLanes:
    """Worker 0's first lanes."""

    def __init__(self, rules: LaneRules) -> None:
        self._rules, stacker = rules, rules.stacker
        self.first_agent_state = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (LANES, *x.shape)), rules.first_agent_state
        )
        self._shared = jax.device_put((rules.weights, rules.env_params))
        self._lane_keys = self._keys(0, Purpose.PARAMS)

        def own_params(params: Any, lane_key: Any) -> Any:
            if rules.randomize is None or rules.job.randomize_on_reset:
                return params
            return rules.randomize(lane_key, params)

        def begin(params: Any, lane_key: Any, reset_key: Any, params_key: Any) -> EpisodeState:
            return rules.begin(reset_key, params_key, own_params(params, lane_key))

        def step(
            shared: Any, lane_key: Any, keys: Any, lane: Any, episode: Any, agent: Any, stack: Any
        ) -> Any:
            if stacker is not None:
                stack = jax.tree.map(
                    lambda started, pushed: jnp.where(agent.length == 0, started, pushed),
                    stacker.start(episode.frame),
                    stacker.push(stack, episode.frame),
                )
            obs, params = rules.observe(stack, episode.frame), own_params(shared[1], lane_key)
            return rules.step(shared[0], params, keys[0], keys[1], lane, obs, episode, agent), stack

        self._begin = jax.jit(jax.vmap(begin, (None, 0, 0, 0)))
        self._step = jax.jit(jax.vmap(step, (None, *[0] * 6)))
        self.select = jax.jit(jax.vmap(lambda done, *both: jax.tree.map(_choose(done), *both)))

    def begin(self, t: int, *, reset_step: int | None = None) -> EpisodeState:
        """The episodes that begin at step `t`, or the same with the reset keys of another step."""
        keys = (
            self._keys(t if reset_step is None else reset_step, Purpose.RESET),
            self._keys(t, Purpose.PARAMS),
        )
        with running("env.reset"):
            episode: EpisodeState = jax.block_until_ready(
                self._begin(self._shared[1], self._lane_keys, *keys)
            )
        return episode

    def drawn_params(self) -> Any:
        """Each lane's, or None if they are not randomised."""
        if self._rules.randomize is None:
            return None
        with running("env.randomize"):
            return jax.jit(jax.vmap(self._rules.randomize, (0, None)))(self._lane_keys, self._shared[1])

    def step(self, t: int, episode: EpisodeState, agent: Any, stack: Any) -> tuple[StepResult, Any]:
        keys = self._keys(t, Purpose.ACT), self._keys(t, Purpose.STEP)
        if stack is None and self._rules.stacker is not None:
            like = jax.eval_shape(jax.vmap(self._rules.stacker.start), episode.frame)
            stack = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
        args = self._shared, self._lane_keys, keys, np.arange(LANES, dtype=np.int32), episode, agent, stack
        if t == 0:
            with running("policy.act", under_vmap=True):  # the environment's part was vmapped before
                self._step.trace(*args)
        with running("a step"):
            outcome, stack = jax.block_until_ready(self._step(*args))
        return outcome, stack

    def _keys(self, t: int, purpose: Purpose) -> Any:
        return lane_keys(self._rules.job.seed, 0, t, LANES, purpose)


def _named_rewards(rewards: Array) -> dict[str, Array]:
    """The lanes' rewards, by what a finding calls them."""
    if rewards.ndim == 1:
        return {"the reward": rewards}
    return {f"the reward of agent {agent}": own for agent, own in enumerate(rewards.T)}


def _choose(done: Any) -> Any:
    return lambda fresh, old: jnp.where(done, fresh, old)


def _leaves(values: Any, lane: Any = slice(None)) -> Leaves:
    return {
        jax.tree_util.keystr(path): np.array(np.asarray(raw(x))[lane])
        for path, x in jax.tree_util.tree_leaves_with_path(values)
    }
