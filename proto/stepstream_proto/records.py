"""What a learner receives. Each record is a named tuple of NumPy arrays, and so a pytree."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.step_ids import as_keys, step_id
from stepstream_proto.tree import Tree


class Step(NamedTuple):
    """An action and what came of it, for a batch of environments."""

    act: Tree
    obs: Tree
    """The true result of the action, never a reset's observation."""
    reward: Array
    """With a last axis of agents, if `spec.reward` has one. So have all other rewards and returns."""
    is_terminated: Array
    is_truncated: Array
    info: Tree
    init_obs: Tree
    """The next episode's first observation. Valid where an episode ended, zero elsewhere."""

    @classmethod
    def new(
        cls,
        obs: Any,
        act: Any,
        reward: Any,
        is_terminated: Any,
        is_truncated: Any,
        info: Any = None,
        init_obs: Any = None,
    ) -> Step:
        """Takes lists as well as arrays; `reward` becomes float32 and the flags int8."""
        rewards = np.asarray(reward, np.float32)
        flags = {"is_terminated": np.asarray(is_terminated), "is_truncated": np.asarray(is_truncated)}
        has_agents = rewards.ndim > 1 and flags["is_terminated"].ndim < rewards.ndim
        shape = rewards.shape[:-1] if has_agents else rewards.shape
        for name, flag in flags.items():
            if flag.shape != shape or not np.isin(flag, (0, 1)).all():
                raise ValueError(f"{name}={flag!r} must hold a 0 or 1 for each reward, shape {shape}")
        terminated, truncated = (flag.astype(np.int8) for flag in flags.values())
        return cls(_arrays(act), _arrays(obs), rewards, terminated, truncated, info, _arrays(init_obs))

    def is_done(self) -> Array:
        """Whether the episode ended, for each environment."""
        done: Array = (self.is_terminated != 0) | (self.is_truncated != 0)
        return done

    def any_done(self) -> bool:
        return bool(self.is_done().any())


class Transition(NamedTuple):
    """A window of up to `n_step` steps, cut short at an episode's end."""

    obs: Tree
    act: Tree
    reward: Array
    """The discounted sum over the window."""
    next_obs: Tree
    is_terminated: Array
    is_truncated: Array
    discount: Array
    """`gamma ** steps`, or 0 after a termination: the target is `reward + discount * value(next_obs)`.

    It has no axis of agents, so with a reward for each, use `discount[..., None]`.
    """
    info: Tree
    extras: Tree
    policy_version: Array
    key: Array
    """Opaque `uint32[..., 2]`, for `update_priorities`."""
    weight: Array
    """The importance weight, at most 1; all 1 without priorities."""


class StepBatch(NamedTuple):
    """One chunk: `unroll` steps of each of a worker's lanes, under one policy version."""

    step: Step
    """Axes `[unroll, envs]`."""
    first_obs: Tree
    """`[envs]`: what the first action saw."""
    extras: Tree
    policy_version: Any
    """One number; or `[envs]`, from a dataset whose lanes had different `policy.weights`."""
    worker: Any
    seq: Any
    gamma: Any = np.float32(0.99)
    first_state: Tree = None
    """`[envs]`: the policy's state before the first action. In queue mode only."""

    def transitions(self) -> Transition:
        """One-step Transitions, `[unroll, envs]`."""
        step = self.step
        unroll, envs = step.reward.shape[:2]
        restarted = np.nonzero(np.asarray(step.is_done())[:-1])

        def seen(first: Array, result: Array, initial: Array) -> Array:
            obs = np.concatenate([first[None], result[:-1]])
            obs[1:][restarted] = np.asarray(initial)[restarted]
            return obs

        t, lane = np.indices((unroll, envs), np.int64, sparse=True)
        terminated = np.asarray(step.is_terminated) != 0
        return Transition(
            obs=tree.map_leaves(seen, self.first_obs, step.obs, step.init_obs),
            act=step.act,
            reward=step.reward,
            next_obs=step.obs,
            is_terminated=terminated,
            is_truncated=np.asarray(step.is_truncated) != 0,
            discount=np.where(terminated, np.float32(0), np.float32(self.gamma)),
            info=step.info,
            extras=self.extras,
            policy_version=np.full((unroll, envs), self.policy_version, np.int32),
            key=as_keys(step_id(int(self.worker), int(self.seq), lane, t, envs, unroll)),
            weight=np.ones((unroll, envs), np.float32),
        )


class Sequence(NamedTuple):
    """Consecutive steps of one lane, running on across episode ends."""

    transitions: Transition
    """One-step, `[batch, length]`."""
    is_first: Array
    """`[batch, length]`: whether the step is its episode's first."""
    first_state: Tree
    """`[batch]`: the policy's state before the first step."""
    key: Array
    weight: Array


class GoalBatch(NamedTuple):
    """Transitions, each with an observation that its episode went on to reach."""

    transitions: Transition
    goal_obs: Tree
    """The result of the step `offset` steps after the transition's first: a one-step `next_obs`."""
    offset: Array
    """int32, from 0."""


class Rollout(NamedTuple):
    """The next chunk of every worker, side by side."""

    transitions: Transition
    """One-step, `[unroll, workers * envs]`; column `i` is always lane `i`."""
    first_state: Tree


class Episodes(NamedTuple):
    """Finished episodes, one entry each."""

    returns: Array
    """float32 `[episodes]`, or `[episodes, agents]`: the undiscounted sum of each one's rewards."""
    lengths: Array
    """int32 `[episodes]`, in steps."""
    lanes: Array
    """int32 `[episodes]`: the lane of each, counted over all workers."""
    policy_versions: Array
    """int32 `[episodes]`: the version of the weights that took each one's last action."""
    dropped: int = 0
    """How many episodes finished too long before the call to be kept."""
    info: Tree = None
    """Leaves `[episodes, ...]`: the environment's `info` at each one's last step."""


class Evaluation(NamedTuple):
    """One episode from each evaluation lane, all under one version of the weights."""

    policy_version: int
    """The version that was scored; -1 for weights that were not published."""
    returns: Array
    """float32 `[lanes]`, or `[lanes, agents]`: the undiscounted sum of each episode's rewards."""
    lengths: Array
    """int32 `[lanes]`, in steps."""
    info: Tree = None
    """Leaves `[lanes, ...]`: the environment's `info` at each episode's last step."""

    @property
    def mean_return(self) -> float:
        """Over all lanes, and over all agents."""
        return float(self.returns.mean())

    @property
    def mean_agent_returns(self) -> tuple[float, ...]:
        """Each agent's own mean return. It is empty if rewards are scalars."""
        return tuple(self.returns.mean(axis=0).tolist()) if self.returns.ndim > 1 else ()


for _record in (Step, Transition, StepBatch, Sequence, GoalBatch, Rollout, Episodes, Evaluation):
    tree.known(_record)


def _arrays(value: Any) -> Tree:
    """Lists of numbers become arrays; dicts and named tuples keep their form."""
    if isinstance(value, dict):
        return {key: _arrays(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(_arrays, value))
    return np.asarray(value) if isinstance(value, list | tuple | int | float) else value
