"""A service's workers as pure functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream.config import load_config
from stepstream.config.load import ConfigSource, Overrides
from stepstream.errors import ConfigError
from stepstream.pure import workers_scores
from stepstream.pure.workers_eager import as_if_eager
from stepstream.pure.workers_program import (
    Seed,
    as_seed,
    checked_env_params,
    checked_weights,
    fitted,
    inputs_of,
    program_of,
    refuse_service_keys,
)
from stepstream.pure.workers_scores import Scores, no_scores, scores_at
from stepstream.runtime.jobs import job_of
from stepstream_proto.device_chunk import DeviceChunk
from stepstream_proto.pytrees import EnvParams, Params
from stepstream_proto.records import Episodes, Evaluation, Rollout, Transition
from stepstream_proto.spec import Spec
from stepstream_proto.step_ids import WORKER_SHIFT
from stepstream_proto.tree import Tree
from stepstream_workers.compiled.program import Cut, Inputs, Lanes, Program, Taken, device_sections
from stepstream_workers.evaluation import EVAL_WORKER
from stepstream_workers.keys import Wide, key_stream, policy_key
from stepstream_workers.leaves import raw


class WorkersState(NamedTuple):
    """All that `Workers` carry from one call to the next. It is a pytree of arrays, and opaque."""

    seq: jax.Array
    """uint32: how many chunks each worker has made."""
    env_params: EnvParams
    each: _Worker
    """With a leading axis of workers."""


class _Worker(NamedTuple):
    """One worker's state."""

    stream: Wide
    lanes: Lanes
    latest: Scores
    latest_versions: jax.Array


class Workers:
    """A service's workers as pure functions: `workers.count` × `workers.envs` lanes, inside your own `jit`.

    They run the very program that a service's workers do, so one config and seed give the same steps. Each
    call is one round of lock-step: it takes `workers.unroll` steps of every lane, under the policy version
    that counts the calls before it.

    Args:
        config: As `load_config` takes it.
        overrides: Likewise; they win over `config`.

    Raises:
        ConfigError: For a host environment, or a key that only a service can honour, such as `record.dir`.

    Example:
        ```python
        workers = pure.Workers({"env": "cartpole-control", "policy": make_policy})

        def train(seed):
            def one_round(carry, _):
                state, rollout = workers.rollout(*carry)
                return (state, update(carry[1], rollout)), workers.episodes(state).returns

            return jax.lax.scan(one_round, (workers.init(seed), workers.init_params(seed)), length=100)

        jax.jit(jax.vmap(train))(jnp.arange(8))
        ```
    """

    def __init__(self, config: ConfigSource = None, overrides: Overrides = None) -> None:
        self.config = load_config(config, overrides)
        """The settings, as a Config."""
        refuse_service_keys(self.config)
        self._job = job_of(self.config, repeatable=True)
        with jax.core.eval_context():  # it may be made inside a traced function
            self._program = program_of(self._job, self.config.workers.reset)
        self.spec: Spec = self._program.layout.spec
        """The shapes and dtypes of one step of one lane."""
        self.env_params: EnvParams = self._program.rules.env_params
        """The environment's first params."""
        self._numbers = np.arange(self.config.workers.count, dtype=np.int32)
        self._first_state = jax.jit(self._begin)
        self._rollout, self._unroll = jax.jit(self._next_rollout), jax.jit(self._next_chunk)

    def init_params(self, seed: Seed | None = None) -> Params:
        """The policy's first weights: those that its factory makes from that seed, or `policy.weights`.

        Only the weights follow the seed. The policy's `act` and `state` are those of the config's `seed`.

        Args:
            seed: An integer, which may be traced. By default it is the config's.
        """
        rules, bits = self._program.rules, self._seed(seed)
        if isinstance(seed, jax.core.Tracer):
            weights = as_if_eager(rules.first_weights, policy_key(bits, jnp))
        elif seed is None or int(seed) == self.config.seed:
            weights = jax.device_put(rules.weights, may_alias=False)
        else:
            with jax.core.eval_context():
                weights = rules.first_weights(policy_key(bits, jnp))
        return rules.with_static(weights)

    def init(
        self, seed: Seed | None = None, env_params: EnvParams = None, *, per_lane: bool = False
    ) -> WorkersState:
        """The state in which every lane begins an episode.

        Args:
            seed: An integer, which may be traced. By default it is the config's.
            env_params: The environment's params. By default they are its first ones.
            per_lane: Whether their leaves have a leading axis of lanes. A state that a loop carries must have
                such params from the start, if it is to get any.
        """
        if not self.config.workers.count:
            raise ConfigError("workers.count=0 leaves no lanes to step, only `evaluate`; raise it")
        env_params = self.env_params if env_params is None else env_params
        env_params = checked_env_params(self._program.rules, env_params, per_lane)
        state: WorkersState = self._first_state(self._seed(seed), env_params)
        return state

    def rollout(
        self,
        state: WorkersState,
        params: Params,
        env_params: EnvParams = None,
        *,
        per_lane: bool = False,
        reset: bool | jax.Array = False,
    ) -> tuple[WorkersState, Rollout]:
        """The next `workers.unroll` steps of every lane, as `Run.rollouts` gives them.

        Under `jit`, a field that you do not use costs nothing.

        Args:
            state: From `init`, or from the call before.
            params: The policy's weights.
            env_params: New params for the environment. As with `Run.publish_env_params`, they stay.
            per_lane: Whether their leaves have a leading axis of lanes.
            reset: Whether the first step truncates every episode, under the old params, so that the next
                begin under the new ones. It may be traced.

        Raises:
            ValueError: If `params` or `env_params` differ from the first ones in more than their values.
        """
        return self._run(self._rollout, state, params, env_params, per_lane, reset)

    def unroll(
        self,
        state: WorkersState,
        params: Params,
        env_params: EnvParams = None,
        *,
        per_lane: bool = False,
        reset: bool | jax.Array = False,
    ) -> tuple[WorkersState, DeviceChunk]:
        """The same steps as `rollout`, with each frame once, for `Replay.add`. Its arguments are the same."""
        return self._run(self._unroll, state, params, env_params, per_lane, reset)

    def episodes(self, state: WorkersState) -> Episodes:
        """Each lane's latest finished episode. A lane that has none has a NaN return and a length of 0.

        Example:
            ```python
            score = jnp.nanmean(workers.episodes(state).returns)
            ```
        """
        self._check_state(state)
        latest, versions = jax.tree.map(_side_by_side, (state.each.latest, state.each.latest_versions))
        returns = jnp.where(latest.lengths > 0, latest.returns.T, np.nan).T
        lanes = jnp.arange(len(versions), dtype=np.int32)
        return Episodes(returns, latest.lengths, lanes, versions, 0, latest.info, latest.extras)  # type: ignore[arg-type]

    def evaluate(
        self,
        params: Params,
        seed: Seed | None = None,
        env_params: EnvParams = None,
        *,
        per_lane: bool = False,
    ) -> Evaluation:
        """The score of one episode in each of `eval.envs` lanes of their own, as `Run.evaluate` gives it.

        An episode that reaches `eval.max_steps` is cut there, and has its return so far.

        Args:
            params: The policy's weights.
            seed: An integer, which may be traced. By default it is the config's.
            env_params: The params of the environment, which has `eval.env` laid over it. By default they
                are its first ones.
            per_lane: Whether their leaves have a leading axis of `eval.envs` lanes.
        """
        program, score = self._evaluator
        env_params = program.rules.env_params if env_params is None else env_params
        return score(
            checked_weights(self._program.rules, params),
            checked_env_params(program.rules, env_params, per_lane),
            key_stream(self._seed(seed), Wide.of(EVAL_WORKER).low),
        )

    @functools.cached_property
    def _evaluator(self) -> tuple[Program, Callable[..., Evaluation]]:
        config = self.config
        env = None if self._job.eval_env else self._program.rules.env
        with jax.core.eval_context():  # the first call may be traced, and this outlives the trace
            program = program_of(self._job.for_evaluation(config.eval.envs), config.workers.reset, env)
        return program, jax.jit(functools.partial(workers_scores.evaluate, program, config.eval.max_steps))

    def _seed(self, seed: Seed | None) -> Wide:
        return as_seed(self.config.seed if seed is None else seed)

    def _check_state(self, state: object) -> None:
        if not isinstance(state, WorkersState):
            raise TypeError(f"the first argument is the state that `init` gave, not a {type(state).__name__}")
        if (found := state.each.latest_versions.shape) != (own := (len(self._numbers), self.spec.envs)):
            raise ValueError(
                f"the state has lanes of the shape {found}, not workers.count × workers.envs = {own}; "
                "begin with these Workers' init(), and vmap over several states"
            )

    def _run(
        self,
        advance: Callable[..., tuple[WorkersState, Tree]],
        state: WorkersState,
        params: Params,
        env_params: EnvParams,
        per_lane: bool,
        reset: bool | jax.Array,
    ) -> tuple[WorkersState, Tree]:
        """Checks the arguments of `rollout` or `unroll`, and calls its compiled part."""
        self._check_state(state)
        if np.ndim(reset):
            raise ValueError(f"reset has the shape {np.shape(reset)}; it is one flag, for all lanes")
        rules = self._program.rules
        new = state.env_params if env_params is None else checked_env_params(rules, env_params, per_lane)
        is_due = None if reset is False else jnp.asarray(reset, bool)
        return advance(state, checked_weights(rules, params), new, is_due)

    def _begin(self, seed: Wide, env_params: EnvParams) -> WorkersState:
        program, seq = fitted(self._program, env_params), jnp.uint32(0)

        def begin(number: jax.Array) -> _Worker:
            stream = key_stream(seed, number.astype(np.uint32))
            lanes = program.first_lanes(inputs_of(program, None, env_params, stream, number, seq))
            return _Worker(stream, lanes, no_scores(self.spec), jnp.full(self.spec.envs, -1, np.int32))

        if program.rules.env.merge_reset:  # a leaf that its lanes share would get no axis from `vmap`
            return WorkersState(seq, env_params, jax.lax.map(begin, self._numbers))
        return WorkersState(seq, env_params, jax.vmap(begin)(jnp.asarray(self._numbers)))

    def _advance(
        self,
        take: Callable[[Program, Lanes, Inputs], tuple[Lanes, Taken, Tree]],
        state: WorkersState,
        weights: Params,
        env_params: EnvParams,
        is_due: jax.Array | None,
    ) -> tuple[WorkersState, Tree]:
        """One chunk of each worker. They take turns, since other batch sizes may round differently."""
        new, old = _widened(env_params, state.env_params), _widened(state.env_params, env_params)
        program, cut = fitted(self._program, new), None if is_due is None else Cut(is_due, old)

        def advance(each: tuple[jax.Array, _Worker]) -> tuple[_Worker, Tree]:
            number, worker = each
            inputs = inputs_of(program, weights, new, worker.stream, number, state.seq, cut)
            lanes, taken, result = take(program, worker.lanes, inputs)
            ended = taken.outcome.terminated | taken.outcome.truncated
            latest = scores_at(self.spec, taken.outcome, ended, worker.latest)
            versions = jnp.where(ended.any(axis=0), state.seq.astype(np.int32), worker.latest_versions)
            return _Worker(worker.stream, lanes, latest, versions), result

        each, results = jax.lax.map(advance, (self._numbers, state.each))
        return WorkersState(state.seq + 1, new, each), results

    def _next_chunk(self, state: WorkersState, *arguments: Tree) -> tuple[WorkersState, DeviceChunk]:
        def take(program: Program, lanes: Lanes, inputs: Inputs) -> Tree:
            sections = device_sections(program.layout)
            empty = {name: jnp.zeros(section.shape, section.dtype) for name, section in sections.items()}
            unrolled = program.unroll(lanes, empty, inputs)
            return unrolled.lanes, unrolled.taken, unrolled.sections

        after, sections = self._advance(take, state, *arguments)
        seqs = jnp.full(len(self._numbers), state.seq)
        return after, DeviceChunk(sections, self._numbers, seqs, seqs.astype(np.int32))

    def _next_rollout(self, state: WorkersState, *arguments: Tree) -> tuple[WorkersState, Rollout]:
        def take(program: Program, lanes: Lanes, inputs: Inputs) -> Tree:
            lanes, taken, last_obs = program.take(lanes, inputs)
            return lanes, taken, (taken, last_obs)

        after, (taken, last_obs) = self._advance(take, state, *arguments)
        taken = jax.tree.map(lambda leaf: _side_by_side(leaf.swapaxes(0, 1), 1), taken)
        # The last comes from the carry, so that XLA stores no others for a learner that reads only that one.
        next_obs = jax.tree.map(
            lambda each, last: jnp.concatenate([each[:-1], _side_by_side(last)[None]]),
            taken.next_obs,
            last_obs,
        )
        step, shape = taken.outcome, taken.outcome.terminated.shape
        transitions = Transition(
            obs=taken.obs,
            act=step.agent.prev_action,
            reward=step.agent.prev_reward,
            next_obs=next_obs,
            is_terminated=step.terminated,
            is_truncated=step.truncated,
            discount=jnp.where(step.terminated, np.float32(0), np.float32(self.config.replay.gamma)),  # type: ignore[arg-type]
            info=step.info,
            extras=step.extras,
            policy_version=jnp.full(shape, state.seq, np.int32),  # type: ignore[arg-type]
            key=_step_keys(self.spec, state.seq, shape),
            weight=jnp.ones(shape, np.float32),  # type: ignore[arg-type]
        )
        first_state = jax.tree.map(_side_by_side, state.each.lanes.agent.policy_state)
        return after, jax.tree.map(raw, Rollout(transitions, first_state))


def _step_keys(spec: Spec, seq: jax.Array, shape: tuple[int, ...]) -> Tree:
    """The `step_id` of each step of a rollout, as a learner's key."""
    t, lane = jnp.indices(shape, np.uint32).reshape(2, -1)
    within = Wide(lane % spec.envs * spec.unroll + t, lane // spec.envs << WORKER_SHIFT - 32)
    return Wide(seq).times(Wide.of(spec.chunk_steps)).plus(within).words(jnp).reshape(*shape, 2)


def _widened(params: EnvParams, others: EnvParams) -> EnvParams:
    """`params`, with an entry for each lane if `others` have."""
    return jax.tree.map(lambda a, b: jnp.broadcast_to(a, max(a.shape, b.shape, key=len)), params, others)


def _side_by_side(leaf: jax.Array, axis: int = 0) -> jax.Array:
    """The axis of workers, and that of their lanes which follows it, as one."""
    shape = leaf.shape
    return leaf.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
