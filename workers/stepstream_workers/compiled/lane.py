"""The rules of one lane, which is one copy of the environment: how an episode begins, and what a step does.

They are pure functions, written for one lane and then vmapped by the scan and by `check`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.spec import SCALAR_REWARD, ArraySpec, Spec, reward_spec
from stepstream_workers.compiled import totals
from stepstream_workers.envs.build import build_randomizer, env_of
from stepstream_workers.envs.environment import Environment, unpack
from stepstream_workers.info import split_info, watching_offers
from stepstream_workers.leaves import (
    as_default_key,
    cast,
    specs,
    strong,
    zero_action,
)
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import Job, JobError, as_job_error
from stepstream_workers.policy import HostPolicy
from stepstream_workers.rules import NUMBERS, Rules, as_arrays, widened_state, widest

_KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class EpisodeState(NamedTuple):
    """The environment's side of a lane: all that `env.reset` replaces."""

    env_state: Any
    frame: Any
    env_params: Any
    """None unless they are drawn at each reset."""


class AgentState(NamedTuple):
    """The policy's side of a lane, and the episode's totals. Each episode begins with the same values."""

    policy_state: Any
    prev_action: Any
    prev_reward: Any
    """Of the shape of `spec.reward`, as are the return and its error."""
    episode_return: Any
    length: Any
    return_error: Any
    """What rounding has left out of `episode_return`; see `totals`."""


class StepResult(NamedTuple):
    """One lane after a step, before any reset."""

    episode: EpisodeState
    agent: AgentState
    terminated: Any
    truncated: Any
    info: Any
    extras: Any
    said_done: Any
    """The environment's own `done`, as a float, for `check`."""
    end_info: Any
    """The entries of the environment's `info` that are kept only where an episode ends."""


class LaneRules(Rules):
    """A JAX environment and its policy, with the shape and dtype of every value that they make.

    `env` is the job's environment, if that is built already.
    """

    def __init__(self, job: Job, env: Environment | None = None) -> None:
        env = env_of(job) if env is None else env
        draw = build_randomizer(job.env, job.randomize, env)
        self.randomize = draw and (lambda key, params: draw(as_default_key(key), params))
        super().__init__(job, env)
        if isinstance(self.policy, HostPolicy):
            raise JobError(
                f"a HostPolicy acts on NumPy arrays, and {ids.describe(job.env)} is a JAX environment, which "
                "is compiled together with its policy; return a stepstream.Policy, or use a Gymnasium one"
            )
        self._episode_types: EpisodeState | None = None
        self._reward = SCALAR_REWARD
        self.spec = self._holding_numbers(self._trace_spec)

    def begin(self, reset_key: Any, params_key: Any, env_params: Any) -> EpisodeState:
        """Resets the environment."""
        drawn = None
        if self.randomize is not None and self.job.randomize_on_reset:
            env_params = drawn = self.randomize(params_key, env_params)
        frame, state = unpack(
            "env.reset", self.env.reset(as_default_key(reset_key), env_params, self.env.config), "obs, state"
        )
        episode = EpisodeState(state, frame, drawn)
        return episode if self._episode_types is None else cast(episode, self._episode_types)

    def step(
        self,
        weights: Any,
        env_params: Any,
        act_key: Any,
        step_key: Any,
        lane: Any,
        obs: Any,
        episode: EpisodeState,
        agent: AgentState,
    ) -> StepResult:
        """Acts and steps, with no reset. The action and reward are the result's `agent.prev_*`."""
        return self.apply(
            env_params, step_key, self.choose(weights, act_key, lane, obs, agent), episode, agent
        )

    def choose(self, weights: Any, key: Any, lane: Any, obs: Any, agent: AgentState) -> tuple[Any, Any, Any]:
        """The policy's half of a step: its action, state and extras."""
        ctx = self.context(lane, agent.prev_action, agent.prev_reward, agent.length == 0)
        return self.act(weights, key, obs, agent.policy_state, ctx)

    def apply(
        self,
        env_params: Any,
        step_key: Any,
        acted: tuple[Any, Any, Any],
        episode: EpisodeState,
        agent: AgentState,
    ) -> StepResult:
        """The environment's half."""
        job, (action, policy_state, extras) = self.job, acted
        env_params = env_params if episode.env_params is None else episode.env_params
        with watching_offers() as replaced:
            stepped = self.env.step(
                as_default_key(step_key), episode.env_state, action, env_params, self.env.config
            )
        frame, state, reward, done, info = unpack("env.step", stepped, "obs, state, reward, done, info")
        reward, length = _as_reward(reward), totals.count_step(agent.length)
        total, error = totals.add_reward(agent.episode_return, agent.return_error, reward, length)
        terminated, truncated, info = self._flags(_scalar("done", done, bool), info, length)
        info, end_info = split_info(info, job, self.env.optional_info, replaced(state, info))
        outcome = StepResult(
            EpisodeState(state, frame, episode.env_params),
            AgentState(policy_state, action, reward, total, length, error),
            terminated,
            truncated,
            as_arrays("info", info),
            extras,
            _scalar("done", done, np.float32),
            jax.tree.map(jnp.asarray, end_info),
        )
        if self._episode_types is None:
            return outcome
        return outcome._replace(episode=cast(outcome.episode, episode), agent=cast(outcome.agent, agent))

    def _flags(self, done: Any, info: Any, length: Any) -> tuple[Any, Any, Any]:
        """Termination, truncation, and `info` without them."""
        given: dict[str, Any] = {}
        if isinstance(info, Mapping):
            info = dict(info)
            given = {k: _scalar(k, info.pop(k), bool) for k in ("terminated", "truncated") if k in info}
        at_own_limit = jnp.bool_(False) if self.own_limit is None else length >= self.own_limit
        terminated = given.get("terminated", done & ~given.get("truncated", at_own_limit))
        truncated = given.get("truncated", done & ~terminated)
        if (limit := self.job.max_episode_steps or self.own_limit) is not None:
            truncated |= length >= limit
        return terminated, truncated, {} if info is None else info

    def _trace_spec(self) -> Spec:
        """The Spec. The policy sees the last reward, so it is traced again if that proves to be a vector.

        Asking the environment first would cost every job one more trace of it.
        """
        assumed, self._episode_types = self._reward, None
        try:
            spec = self._trace_first_step()
            self._reward = spec.reward
        except Exception:
            with contextlib.suppress(Exception):  # the first error is the one to show
                self._reward = self._trace_reward()
            if self._reward == assumed:
                raise
        if self._reward == assumed:
            return spec
        self._episode_types = None
        return self._trace_first_step()

    def _trace_reward(self) -> ArraySpec:
        """The reward's spec, from the environment alone."""

        def first_reward(key: Any, env_params: Any, action: Any) -> Any:
            episode = jax.tree.map(jnp.asarray, self.begin(key, key, env_params))
            env_params = env_params if episode.env_params is None else episode.env_params
            stepped = self.env.step(
                as_default_key(key), episode.env_state, action, env_params, self.env.config
            )
            return _as_reward(stepped[2])

        return ArraySpec.of(jax.eval_shape(first_reward, _KEY, self.env_params, zero_action(self.space)))

    def _trace_first_step(self) -> Spec:
        """Traces one reset and one step. A leaf whose dtype differs between them gets the wider one."""
        action, zero = zero_action(self.space), np.zeros(self._reward.shape, np.float32)[()]
        agent = AgentState(strong(self.policy.state), action, zero, zero, np.int32(0), zero)

        def first_step(
            key: Any, weights: Any, env_params: Any, agent: AgentState
        ) -> tuple[EpisodeState, StepResult]:
            episode = jax.tree.map(jnp.asarray, self.begin(key, key, env_params))
            obs = self.observe(self.stacker and self.stacker.start(episode.frame), episode.frame)
            return episode, self.step(weights, env_params, key, key, jnp.int32(0), obs, episode, agent)

        begun, outcome = jax.eval_shape(first_step, _KEY, self.weights, self.env_params, agent)
        after = outcome.episode
        self._episode_types = EpisodeState(
            widest("the environment's state", "env.reset", begun.env_state, "env.step", after.env_state),
            widest("the observation", "env.reset", begun.frame, "env.step", after.frame),
            begun.env_params,
        )
        first_state = widened_state(agent.policy_state, outcome.agent.policy_state)
        self.first_agent_state, state = agent._replace(policy_state=first_state), _shapes(first_state)
        given = begun, _shapes(agent.policy_state)
        if jax.tree.leaves((self._episode_types, state)) != jax.tree.leaves(given):  # nodes may define ==
            # Wider inputs can widen `info` and `extras` in turn.
            outcome = jax.eval_shape(first_step, _KEY, self.weights, self.env_params, self.first_agent_state)[
                1
            ]
        job = self.job
        return Spec(
            frame=specs(self._episode_types.frame),
            act=specs(action),
            info=specs(outcome.info),
            extras=specs(outcome.extras),
            policy_state=specs(state),
            action_space=self.space,
            envs=job.envs,
            unroll=job.unroll,
            n_frames=job.n_frames,
            padding=job.padding,
            layout=job.layout,
            state_period=job.state_period,
            end_info=specs(outcome.end_info),
            reward=ArraySpec.of(outcome.agent.prev_reward),
        )


def _shapes(values: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), values)


def _as_reward(value: Any) -> Any:
    """`f32[]`, or `f32[agents]`."""
    if not isinstance(value, NUMBERS | list | tuple):
        raise JobError(
            f"env.step returned a {type(value).__name__} for reward; it must be one number, or an array with "
            "one for each agent"
        )
    value = jnp.asarray(value)
    with as_job_error():
        spec = reward_spec(value.shape)
    return value.reshape(spec.shape).astype(spec.dtype)


def _scalar(name: str, value: Any, dtype: Any) -> Any:
    if not isinstance(value, NUMBERS | list | tuple):
        raise JobError(f"env.step returned a {type(value).__name__} for {name}; it must be one number")
    value = jnp.asarray(value)
    if value.size != 1:
        raise JobError(
            f"env.step returned a {name} of shape {value.shape}; it must be one number, since a lane is one "
            "game and ends as a whole"
        )
    return value.reshape(()).astype(dtype)
