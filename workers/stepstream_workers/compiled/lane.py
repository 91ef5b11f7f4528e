"""The rules of one lane, which is one copy of the environment: how an episode begins, and what a step does.

They are pure functions, written for one lane and then vmapped by the program.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from stepstream_proto import tree
from stepstream_proto.pytrees import Action, EnvParams, EnvState, Extras, Observation, Params, PolicyState
from stepstream_proto.spec import ArraySpec, Spec, reward_spec
from stepstream_proto.tree import Tree
from stepstream_workers.compiled import totals
from stepstream_workers.compiled.never_nan import never_nan
from stepstream_workers.envs.build import build_randomizer, env_of
from stepstream_workers.info import split_info
from stepstream_workers.leaves import (
    KEY,
    as_default_key,
    cast,
    specs,
    zero_action,
)
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import Job, JobError, as_job_error
from stepstream_workers.policy import HostPolicy
from stepstream_workers.protocol.environment import Environment, unpack
from stepstream_workers.rules import Acted, Rules, as_array, as_arrays, widest


class EpisodeState(NamedTuple):
    """The environment's side of a lane: all that `env.reset` replaces."""

    env_state: EnvState
    frame: Observation
    env_params: EnvParams
    """None unless they are drawn at each reset."""


class AgentState(NamedTuple):
    """The policy's side of a lane, and the episode's totals. Each episode begins with the same values."""

    policy_state: PolicyState
    prev_action: Action
    prev_reward: jax.Array
    """Of the shape of `spec.reward`, as are the return and its error."""
    episode_return: jax.Array
    length: jax.Array
    return_error: jax.Array
    """What rounding has left out of `episode_return`; see `totals`."""


class StepResult(NamedTuple):
    """One lane after a step, before any reset."""

    episode: EpisodeState
    agent: AgentState
    terminated: jax.Array
    truncated: jax.Array
    info: Tree
    extras: Extras
    said_done: jax.Array
    """The environment's own `done`, as a float, for `check`."""
    end_info: Tree
    """The entries of the environment's `info` that are kept only where an episode ends."""


class LaneRules(Rules):
    """A JAX environment and its policy, with the shape and dtype of every value that they make.

    `env` is the job's environment, if that is built already.
    """

    def __init__(self, job: Job, env: Environment | None = None) -> None:
        env = env_of(job) if env is None else env
        draw = build_randomizer(job.env, job.randomize, env)
        self.randomize: Callable[..., EnvParams] | None = draw and (
            lambda key, params: draw(as_default_key(key), params)
        )
        super().__init__(job, env)
        if isinstance(self.policy, HostPolicy):
            raise JobError(
                f"a HostPolicy acts on NumPy arrays, and {ids.describe(job.env)} is a JAX environment, which "
                "is compiled together with its policy; return a stepstream.Policy, or use a Gymnasium one"
            )
        if env.merge_reset and not ids.takes(env.merge_reset, 3):
            raise JobError("env.merge_reset must take (done, fresh, state), and return a state")
        if not isinstance(env.impl, str | None):
            raise JobError(f"env.impl={env.impl!r} must be the simulator's name, as a str, or None")
        self.episode_types: EpisodeState | None = None
        """The shapes and dtypes that an episode's state is cast to. None only while they are being found."""
        episode, stepped = self._trace_environment()
        self.lane_states = self._states_of_all_lanes(episode.env_state)
        """The shapes of all lanes' states. A leaf that the lanes share has no axis for them."""
        reward = ArraySpec.of(stepped.agent.prev_reward)
        state, extras = self.trace_policy(episode.frame, reward, (episode.env_state, self.env_params))
        self.first_agent_state = self._first_agent_state(state, reward.shape)
        self.spec = Spec(
            frame=specs(episode.frame),
            act=specs(zero_action(self.space)),
            info=specs(stepped.info),
            extras=specs(extras),
            policy_state=specs(state),
            action_space=self.space,
            envs=job.envs,
            unroll=job.unroll,
            n_frames=job.n_frames,
            padding=job.padding,
            layout=job.layout,
            state_period=job.state_period,
            end_info=specs(stepped.end_info),
            reward=reward,
            stack_keys=job.stack_keys,
            impl=env.impl,
        )

    def begin(self, reset_key: jax.Array, params_key: jax.Array, env_params: EnvParams) -> EpisodeState:
        """Resets the environment."""
        drawn = None
        if self.randomize is not None and self.job.randomize_on_reset:
            env_params = drawn = self.randomize(params_key, env_params)
        frame, state = unpack(
            "env.reset", self.env.reset(as_default_key(reset_key), env_params, self.env.config), "obs, state"
        )
        episode = EpisodeState(state, frame, drawn)
        return episode if self.episode_types is None else cast(episode, self.episode_types)

    def choose(
        self,
        env_params: EnvParams,
        weights: Params,
        key: jax.Array,
        lane: jax.Array,
        episode: EpisodeState,
        stack: Tree,
        agent: AgentState,
    ) -> Acted:
        """The policy's half of a step: its action, state and extras."""
        env_params = env_params if episode.env_params is None else episode.env_params
        ctx = self.context(lane, agent.prev_action, agent.prev_reward, agent.length == 0)
        ctx = self.with_env(ctx, episode.env_state, env_params, stack)
        return self.act(weights, key, self.observe(stack, episode.frame), agent.policy_state, ctx)

    def apply(
        self,
        env_params: EnvParams,
        step_key: jax.Array,
        acted: Acted,
        episode: EpisodeState,
        agent: AgentState,
    ) -> StepResult:
        """The environment's half of a step, with no reset. The result's `agent.prev_reward` is its reward."""
        job, (action, policy_state, extras) = self.job, acted
        env_params = env_params if episode.env_params is None else episode.env_params
        stepped = self.env.step(
            as_default_key(step_key), episode.env_state, action, env_params, self.env.config
        )
        frame, state, reward, done, info = unpack("env.step", stepped, "obs, state, reward, done, info")
        reward, length = _as_reward(reward), totals.count_step(agent.length)
        total, error = totals.add_reward(agent.episode_return, agent.return_error, reward, length)
        terminated, truncated, info = self._flags(_scalar("done", done, bool), info, length)
        info, end_info = split_info(info, job, self.env.optional_info)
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
        if self.episode_types is None:
            return outcome
        return outcome._replace(episode=cast(outcome.episode, episode), agent=cast(outcome.agent, agent))

    def _states_of_all_lanes(self, one: EnvState) -> EnvState:
        every = jax.eval_shape(jax.vmap(lambda state: state, in_axes=None, axis_size=self.job.envs), one)
        for (path, own), mapped in zip(jax.tree.leaves_with_path(one), jax.tree.leaves(every), strict=True):
            if mapped.ndim == own.ndim and (self.env.merge_reset is None or self.job.dealt_weights):
                fix = "policy.weights must be one file" if self.env.merge_reset else "it needs a merge_reset"
                raise JobError(
                    f"the environment's lanes share its state{jax.tree_util.keystr(path)}, so {fix}"
                )
        return every

    def _flags(self, done: jax.Array, info: Tree, length: jax.Array) -> tuple[jax.Array, jax.Array, Tree]:
        """Termination, truncation, and `info` without them."""
        given: dict[str, jax.Array] = {}
        if isinstance(info, Mapping):
            info = dict(info)
            given = {k: _scalar(k, info.pop(k), bool) for k in ("terminated", "truncated") if k in info}
        at_own_limit = jnp.bool_(False) if self.own_limit is None else length >= self.own_limit
        terminated = given.get("terminated", done & ~given.get("truncated", at_own_limit))
        truncated = given.get("truncated", done & ~terminated)
        if (limit := self.job.max_episode_steps or self.own_limit) is not None:
            truncated |= length >= limit
        return terminated, truncated, {} if info is None else info

    def _first_agent_state(self, policy_state: PolicyState, reward_shape: tuple[int, ...]) -> AgentState:
        zero: Tree = np.zeros(reward_shape, np.float32)[()]
        length: Tree = np.int32(0)
        return AgentState(policy_state, zero_action(self.space), zero, zero, length, zero)

    def _trace_environment(self) -> tuple[EpisodeState, StepResult]:
        """Sets `episode_types` and `never_nan`, and returns the first with a step's shapes. No policy acts.

        A leaf whose dtype differs between a reset and a step gets the wider one.
        """

        def first_step(key: jax.Array, params: EnvParams, agent: AgentState) -> Tree:
            begun = jax.tree.map(jnp.asarray, self.begin(key, key, params))
            any_episode = jax.lax.optimization_barrier(begun)  # of whose values `never_nan` knows nothing
            stepped = self.apply(params, key, (agent.prev_action, None, {}), any_episode, agent)
            return (begun.frame, stepped.episode.frame), begun, stepped

        arguments = KEY, self.env_params, self._first_agent_state(None, ())
        traced = jax.jit(first_step).trace(*arguments)
        _, begun, stepped = traced.out_info
        after = stepped.episode
        self.episode_types = EpisodeState(
            widest("the environment's state", "env.reset", begun.env_state, "env.step", after.env_state),
            widest("the observation", "env.reset", begun.frame, "env.step", after.frame),
            begun.env_params,
        )
        if jax.tree.leaves(self.episode_types) != jax.tree.leaves(begun):  # nodes may define ==
            # A wider state can widen `info` in turn. JAX would reuse its trace of the same function.
            traced = jax.jit(lambda *values: first_step(*values)).trace(*arguments)
        paths, proven = tree.flatten(begun.frame)[1].paths(), never_nan(traced.jaxpr.jaxpr)
        self.operations = _operations(traced.jaxpr)
        """How many the environment's reset and step have, which is a measure of their time to compile."""
        self.never_nan = {path for i, path in enumerate(paths) if proven[i] and proven[len(paths) + i]}
        return self.episode_types, traced.out_info[2]


def _operations(traced: ClosedJaxpr) -> int:
    inner = jax.tree.leaves([equation.params for equation in traced.eqns])
    return len(traced.eqns) + sum(_operations(each) for each in inner if isinstance(each, ClosedJaxpr))


def _as_reward(value: object) -> jax.Array:
    """A reward as `f32[]`, or `f32[agents]`."""
    reward = as_array(value, "env.step", "reward; it must be one number, or an array with one for each agent")
    with as_job_error():
        spec = reward_spec(reward.shape)
    return reward.reshape(spec.shape).astype(spec.dtype)


def _scalar(name: str, value: object, dtype: type) -> jax.Array:
    flag = as_array(value, "env.step", f"{name}; it must be one number")
    if flag.size != 1:
        raise JobError(
            f"env.step returned a {name} of shape {flag.shape}; it must be one number, since a lane is one "
            "game and ends as a whole"
        )
    return flag.reshape(()).astype(dtype)
