"""Plays a few lanes by the workers' own rules, a step at a time, and looks at every value."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream.checking.findings import Finding, running
from stepstream.checking.resets import Ending, Leaves, key_faults, self_reset_faults
from stepstream_proto.spaces import Discrete, Space
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.lane import Episode, Outcome, Rules
from stepstream_workers.leaves import raw

LANES = 32
LEAST_STEPS, MOST_STEPS = 256, 1024
_RESET_ROUNDS = 8
_KEPT_ENDINGS = 64  # of terminations, and of truncations


class Played(NamedTuple):
    findings: list[Finding]
    steps: int
    """Over all lanes."""
    episodes: int
    seconds: float
    """Spent in steps, but for the first, which compiles."""


def play(rules: Rules, steps: int | None) -> Played:
    """By default it plays past the time limit, if that is within MOST_STEPS."""
    limit = rules.job.max_episode_steps or getattr(rules.env.config, "max_steps", None)
    steps = steps or int(np.clip((limit or MOST_STEPS) + 1, LEAST_STEPS, MOST_STEPS))
    lanes = _Lanes(rules)
    found: dict[tuple[str, bool], Finding] = {}  # the first of each kind: the rest tend to follow from it
    endings: dict[bool, list[Ending]] = {False: [], True: []}
    episodes, seconds = 0, 0.0

    def note(findings: Iterable[Finding]) -> None:
        for finding in findings:
            found.setdefault((finding.kind, finding.is_error), finding)

    starts = [lanes.begin(t) for t in range(_RESET_ROUNDS)]
    for start in starts:
        note(_bad_numbers({"obs": start.frame}, {"state": start.env_state}, None))
    note(key_faults(_leaves(starts[0]), _leaves(lanes.begin(0, reset_step=1))))
    episode, memory, stack = starts[0], lanes.fresh_memory, None
    for t in range(steps):
        began = time.perf_counter()
        outcome, stack = lanes.step(t, episode, memory, stack)
        seconds += (time.perf_counter() - began) * (t > 0)
        after, length = outcome.episode, np.asarray(outcome.memory.length)
        action, reward = outcome.memory.prev_action, outcome.memory.prev_reward
        others = {"state": after.env_state, "info": outcome.info, "extras": outcome.extras}
        note(_bad_numbers({"the action": action, "obs": after.frame, "the reward": reward}, others, length))
        note(_bad_actions(np.asarray(action), rules.spec.action_space))
        terminated = np.asarray(outcome.terminated)
        done = terminated | np.asarray(outcome.truncated)
        for lane in np.flatnonzero(done):
            if len(kept := endings[bool(terminated[lane])]) < _KEPT_ENDINGS:
                states = _leaves(episode.env_state, lane), _leaves(after.env_state, lane)
                kept.append(Ending(*states, _leaves(after.frame, lane)))
        episodes += int(done.sum())
        episode, memory = after, outcome.memory
        if done.any():
            episode, memory = lanes.select(done, (lanes.begin(t + 1), lanes.fresh_memory), (episode, memory))

    if ("nan", True) in found:
        found.pop(("nan", False), None)
    first_states, first_frames = (
        jax.tree.map(lambda *parts: np.concatenate(parts), *map(_leaves, trees))
        for trees in ([start.env_state for start in starts], [start.frame for start in starts])
    )
    note(self_reset_faults(first_states, first_frames, endings.values()))
    if not episodes:
        message = f"no episode ended in {steps} steps, so ends went unchecked; raise --steps to reach one"
        note([Finding("no-end", message, is_error=False)])
    return Played(list(found.values()), steps * LANES, episodes, seconds)


class _Lanes:
    """Worker 0's first lanes."""

    def __init__(self, rules: Rules) -> None:
        self._rules, stacker = rules, rules.stacker
        self.fresh_memory = jax.tree.map(lambda x: jnp.broadcast_to(x, (LANES, *x.shape)), rules.fresh_memory)
        self._shared = jax.device_put((rules.weights, rules.env_params))
        self._lane_keys = self._keys(0, Purpose.PARAMS)

        def own_params(params: Any, lane_key: Any) -> Any:
            if rules.randomize is None or rules.job.randomize_on_reset:
                return params
            return rules.randomize(lane_key, params)

        def begin(params: Any, lane_key: Any, reset_key: Any, params_key: Any) -> Episode:
            return rules.begin(reset_key, params_key, own_params(params, lane_key))

        def step(
            shared: Any, lane_key: Any, keys: Any, lane: Any, episode: Any, memory: Any, stack: Any
        ) -> Any:
            if stacker is not None:
                stack = jax.tree.map(
                    lambda started, pushed: jnp.where(memory.length == 0, started, pushed),
                    stacker.start(episode.frame),
                    stacker.push(stack, episode.frame),
                )
            obs, params = rules.observe(stack, episode.frame), own_params(shared[1], lane_key)
            return rules.step(shared[0], params, keys[0], keys[1], lane, obs, episode, memory), stack

        self._begin = jax.jit(jax.vmap(begin, (None, 0, 0, 0)))
        self._step = jax.jit(jax.vmap(step, (None, *[0] * 6)))
        self.select = jax.jit(jax.vmap(lambda done, *both: jax.tree.map(_choose(done), *both)))

    def begin(self, t: int, *, reset_step: int | None = None) -> Episode:
        """The episodes that begin at step `t`, or the same with the reset keys of another step."""
        keys = (
            self._keys(t if reset_step is None else reset_step, Purpose.RESET),
            self._keys(t, Purpose.PARAMS),
        )
        with running("env.reset"):
            episode: Episode = jax.block_until_ready(self._begin(self._shared[1], self._lane_keys, *keys))
        return episode

    def step(self, t: int, episode: Episode, memory: Any, stack: Any) -> tuple[Outcome, Any]:
        keys = self._keys(t, Purpose.ACT), self._keys(t, Purpose.STEP)
        if stack is None and self._rules.stacker is not None:
            like = jax.eval_shape(jax.vmap(self._rules.stacker.start), episode.frame)
            stack = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
        args = self._shared, self._lane_keys, keys, np.arange(LANES, dtype=np.int32), episode, memory, stack
        if t == 0:
            with running("policy.act", under_vmap=True):  # the environment's part was vmapped before
                self._step.trace(*args)
        with running("a step"):
            outcome, stack = jax.block_until_ready(self._step(*args))
        return outcome, stack

    def _keys(self, t: int, purpose: Purpose) -> Any:
        return lane_keys(self._rules.job.seed, 0, t, LANES, purpose)


def _choose(done: Any) -> Any:
    return lambda fresh, old: jnp.where(done, fresh, old)


def _leaves(values: Any, lane: Any = slice(None)) -> Leaves:
    return {
        jax.tree_util.keystr(path): np.array(np.asarray(raw(x))[lane])
        for path, x in jax.tree_util.tree_leaves_with_path(values)
    }


def _bad_numbers(finite: dict[str, Any], others: dict[str, Any], length: Any) -> Iterator[Finding]:
    """In `others`, infinity is allowed and NaN is only a warning: both serve there as placeholders."""
    for name, values in (finite | others).items():
        for path, leaf in jax.tree_util.tree_leaves_with_path(values):
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                continue
            array = np.asarray(leaf)
            if (bad := ~np.isfinite(array) if name in finite else np.isnan(array)).any():
                place = tuple(np.argwhere(bad)[0])
                when = "after env.reset" if length is None else f"at step {length[place[0]]} of an episode"
                value = "NaN" if np.isnan(array[place]) else "infinite"
                message = f"{name}{jax.tree_util.keystr(path)} is {value} {when}"
                yield Finding("nan", message, is_error=name in finite)


def _bad_actions(actions: Any, space: Space) -> Iterator[Finding]:
    low, high = (0, space.n - 1) if isinstance(space, Discrete) else (space.low, space.high)
    if (outside := np.argwhere((actions < low) | (actions > high))).size:
        action = actions[outside[0, 0]].tolist()
        yield Finding("action", f"the policy chose {action}, which is outside {space}; clip or rescale it")
