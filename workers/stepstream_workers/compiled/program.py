"""The pure program: policy, step, reset and stacking for all of a worker's lanes, in one scan.

It holds no state and reads nothing from the host. Lanes, weights, parameters and keys are all arguments, so
it runs under `jit`, `scan` and `vmap`, and one compile serves every worker.
"""

from __future__ import annotations

import dataclasses
import functools
import typing
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream_proto.layout import AGE_SHIFT, MAX_AGE, RANK_SHIFT, EndFields, Layout, StepFields
from stepstream_proto.pytrees import EnvParams, Observation, Params, PolicyState
from stepstream_proto.spec import ArraySpec
from stepstream_proto.tree import Tree
from stepstream_workers.assignment import WeightAssignment, vmap_lanes
from stepstream_workers.compiled import packing
from stepstream_workers.compiled.ended import EndedLanes
from stepstream_workers.compiled.lane import AgentState, EpisodeState, LaneRules, StepResult
from stepstream_workers.compiled.packing import Sections
from stepstream_workers.keys import Integers, Purpose, spread
from stepstream_workers.leaves import cast, shape_of
from stepstream_workers.rules import widest
from stepstream_workers.source import Watched

Values = TypeVar("Values")


class Lanes(NamedTuple):
    """The state that one chunk hands to the next. Every leaf has the leading axis `envs`.

    The exception is a leaf of the environment's state that all lanes share; see `Environment.merge_reset`.
    """

    episode: EpisodeState
    agent: AgentState
    history: Observation
    """The `depth - 1` frames before the current one, whichever episode they belong to."""


class Cut(NamedTuple):
    """A reset of all lanes: the chunk's first step truncates every episode that it does not terminate."""

    is_due: Tree
    """`bool[]`: whether this chunk has one."""
    env_params: EnvParams
    """Those that the episodes have run under, and so take that step under. In the form of the Inputs' own."""


class Inputs(NamedTuple):
    """The arguments that may change from chunk to chunk without a recompile."""

    weights: Params
    env_params: EnvParams
    keys: Integers
    """`uint32[unroll + 1, purposes, 2]`: this chunk's steps and the next one's first."""
    params_key: Integers
    """For parameters that each lane draws once."""
    first_lane: Integers
    """The number of this worker's lane 0, counted over all workers."""
    first_start: Integers
    """The first of this chunk's steps at which the policy's state is stored."""
    cut: Cut | None = None


class Taken(NamedTuple):
    """A chunk's steps as plain arrays, `[unroll, envs, ...]`. Those that go unused cost nothing."""

    frame: Observation
    """The newest frame of `obs`."""
    obs: Observation
    next_obs: Observation
    outcome: StepResult
    """Of its `episode`, only the frame."""


class Unrolled(NamedTuple):
    """The result of one chunk's steps."""

    lanes: Lanes
    sections: Sections
    watched: Watched
    """Empty unless the program watches."""
    taken: Taken | None = None


class _Carry(NamedTuple):
    """What one step of the scan hands to the next."""

    episode: EpisodeState
    agent: AgentState
    stack: Tree
    sections: Sections
    n_ends: jax.Array
    next_obs: Observation


def reset_block(envs: int) -> int:
    """How many ended lanes are reset at a time."""
    return max(1, envs // 16)


def device_sections(layout: Layout) -> dict[str, ArraySpec]:
    """A chunk's buffers. Every step may end an episode, and the last block of resets may reach past them."""
    return layout.fixed | layout.ends.shaped(layout.spec.chunk_steps + reset_block(layout.spec.envs))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A worker's steps, as pure functions.

    Its scatters promise unique indices, which spares them XLA's slow repeatable form on a GPU.
    """

    rules: LaneRules
    layout: Layout
    assignment: WeightAssignment | None = None
    """With one, `Inputs.weights` are its `stacked` ones."""
    reset_all: bool = False
    """Whether to reset every lane at every step, and select, rather than only the lanes that ended."""
    watch: bool = False
    """Whether `unroll` also returns the environment's side of the last step."""
    per_lane: bool = False
    """Whether `Inputs.env_params` has a leading axis of this worker's lanes."""
    resets: bool = True
    """False is for scoring first episodes, and compiles sooner: an ended lane stays before its last step."""
    steps_a_turn: int = 1
    """How many steps one turn of the loop takes. They share its launch, and the kernels that store them."""
    packs_late: bool = False
    """Whether `unroll` fills the sections once, after the loop: fewer kernels, but more memory traffic."""

    def lane_shapes(self) -> Lanes:
        """The shape and dtype of each leaf of the lanes."""
        spec, episode = self.layout.spec, self.rules.episode_types
        assert episode is not None
        history = jax.tree.map(lambda leaf: shape_of(leaf, spec.depth - 1), episode.frame)
        one = Lanes(episode, self.rules.first_agent_state, history)
        lanes: Lanes = jax.tree.map(lambda leaf: shape_of(leaf, spec.envs), one)
        return lanes._replace(episode=lanes.episode._replace(env_state=self.rules.lane_states))

    def first_lanes(self, inputs: Inputs) -> Lanes:
        """Every lane at the start of an episode."""
        episode = self._begin(inputs.keys[0], self._all, self._lane_params(inputs))
        like = self.lane_shapes()
        agent = jax.tree.map(
            lambda x, to: jnp.broadcast_to(x, to.shape), self.rules.first_agent_state, like.agent
        )
        return Lanes(episode, agent, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like.history))

    def unroll(self, lanes: Lanes, sections: Sections, inputs: Inputs) -> Unrolled:
        """Fills the `device_sections` with the next chunk. What they held before does not matter."""
        spec, columns = self.layout.spec, self.layout.steps.columns
        sections = {name: sections[name] for name in device_sections(self.layout) if name != "ends_before"}
        sections = packing.write(sections, columns.frame, lanes.history, (0, 0), axis=None)
        sections = self._record_frame(sections, 0, lanes.episode.frame)
        in_loop = self.layout.starts.sections if self.packs_late else sections
        own = {name: section for name, section in sections.items() if name in in_loop}
        carry, (negated, watched, taken) = self._scan(lanes, own, inputs)
        episode, agent, sections = carry.episode, carry.agent, sections | carry.sections
        if self.packs_late:
            sections = self._record_frame(self._record_all(sections, taken), spec.unroll, episode.frame)
        else:
            sections["ends_before"] = jnp.append(-negated, carry.n_ends)
        last = spec.depth - 1 + spec.unroll
        sections = packing.write(sections, columns.marks, _age(agent), (0, last), axis=1)
        episode = episode._replace(frame=self._read_frames(sections, np.s_[last:], episode.frame))
        history = self._read_frames(sections, np.s_[spec.unroll : last], lanes.history)
        watched = jax.tree.map(lambda x: x[-1], watched)
        return Unrolled(Lanes(episode, agent, history), sections, watched, taken)

    def take(self, lanes: Lanes, inputs: Inputs) -> tuple[Lanes, Taken, Observation]:
        """The steps that `unroll` would take, with nothing packed into sections, and the last `next_obs`."""
        carry, (_, _, taken) = self._scan(lanes, {}, inputs)
        history = jax.tree.map(
            lambda old, new: jnp.concatenate([old, new.swapaxes(0, 1)], 1)[:, self.layout.spec.unroll :],
            lanes.history,
            taken.frame,
        )
        return Lanes(carry.episode, carry.agent, history), taken, carry.next_obs

    def _scan(
        self, lanes: Lanes, sections: Sections, inputs: Inputs
    ) -> tuple[_Carry, tuple[jax.Array, Watched, Taken]]:
        """Takes a chunk's steps, and records them in whichever sections it is given."""
        rules, env_params = self.rules, self._lane_params(inputs)
        cut, first = inputs.cut, lanes.episode
        if cut is not None and self._params_axis == 0 and first.env_params is None:
            # They ride in the episodes, where the reset replaces them. A select would copy all at each step.
            first = first._replace(env_params=self._params_at(0, inputs, cut))
        reset = self._reset_all if self.reset_all or rules.env.merge_reset else self._reset_ended

        def advance(carry: _Carry, t: Tree) -> tuple[_Carry, tuple[jax.Array, Watched, Taken]]:
            episode, agent, stack, sections, n_ends, _ = carry
            keys = inputs.keys[t]
            obs = jax.vmap(rules.observe)(stack, episode.frame)
            params = self._params_at(t, inputs, cut) if cut and episode.env_params is None else env_params
            outcome = self._step(carry, inputs, keys, params)
            if cut is not None:
                is_cut = cut.is_due & (t == 0) & ~outcome.terminated
                outcome = outcome._replace(truncated=outcome.truncated | is_cut)
            watched = self._watched(episode, outcome) if self.watch else Watched()
            next_obs = jax.vmap(self._result)(stack, outcome.episode.frame)
            final = EpisodeState(None, outcome.episode.frame, None)
            taken = Taken(episode.frame, obs, next_obs, outcome._replace(episode=final))
            done = outcome.terminated | outcome.truncated
            ended = EndedLanes(done)
            sections = self._record(sections, t, agent, outcome, ended)
            sections = self._record_start(sections, t - inputs.first_start, agent.policy_state)
            if self.resets:
                episode, sections = reset(outcome, ended, sections, n_ends, inputs.keys[t + 1], env_params)
            else:
                episode = self._merge(done, episode, outcome.episode)
            # Written as soon as it is made: XLA would copy it twice to carry it to the next step.
            sections = self._record_frame(sections, t + 1, episode.frame)
            agent = _select(done, rules.first_agent_state, outcome.agent)
            stack = self._push(stack, episode.frame, done)
            # Negated, so that a kernel stores it. XLA would make a plain value a copy whose offset comes from
            # the host, which keeps the loop out of a CUDA graph.
            after = _Carry(episode, agent, stack, sections, n_ends + ended.count, next_obs)
            return after, (-n_ends, watched, taken)

        stack = self._opening_stack(lanes)
        obs = jax.vmap(rules.observe)(stack, lanes.episode.frame)
        start = _Carry(first, lanes.agent, stack, sections, jnp.int32(0), obs)
        steps = np.arange(self.layout.spec.unroll, dtype=np.int32)
        end, results = lax.scan(advance, start, steps, unroll=self.steps_a_turn)
        if lanes.episode.env_params is None:
            end = end._replace(episode=end.episode._replace(env_params=None))
        return end, results

    def _watched(self, before: EpisodeState, out: StepResult) -> Watched:
        """The environment's side of a step. Each lane gets a copy of any leaf that all share."""

        def widened(one: Tree, leaf: jax.Array) -> jax.Array:
            return jnp.broadcast_to(leaf, (self.layout.spec.envs, *one.shape))

        types = self.rules.episode_types
        assert types is not None
        old, new = (jax.tree.map(widened, types.env_state, each.env_state) for each in (before, out.episode))
        return Watched(old, new, before.env_params, out.said_done)

    def _step(self, carry: _Carry, inputs: Inputs, keys: Integers, env_params: EnvParams) -> StepResult:
        """The policy's and the environment's halves of one step, in every lane."""
        shown = carry.episode
        if self._params_axis is not None and shown.env_params is None:
            shown = shown._replace(env_params=env_params)
        acted = vmap_lanes(functools.partial(self.rules.choose, env_params), self.assignment)(
            inputs.weights,
            spread(keys[Purpose.ACT], self._all, jnp),
            inputs.first_lane + self._all,
            shown,
            carry.stack,
            carry.agent,
        )
        return jax.vmap(self.rules.apply, in_axes=(self._params_axis, 0, 0, 0, 0))(
            env_params, spread(keys[Purpose.STEP], self._all, jnp), acted, carry.episode, carry.agent
        )

    @property
    def _all(self) -> jax.Array:
        """The lanes' numbers. As a constant they would fuse, and so round, otherwise in a user's loop."""
        return jnp.arange(self.layout.spec.envs, dtype=np.int32)

    @property
    def _params_axis(self) -> int | None:
        is_drawn_once = self.rules.randomize is not None and not self.rules.job.randomize_on_reset
        return 0 if self.per_lane or is_drawn_once else None

    def _lane_params(self, inputs: Inputs) -> EnvParams:
        """The environment's params. Each lane's own are drawn anew from the same key, to follow a publish."""
        if self.rules.randomize is None or self.rules.job.randomize_on_reset:
            return inputs.env_params
        keys = spread(inputs.params_key, self._all, jnp)
        return jax.vmap(self.rules.randomize, in_axes=(0, 0 if self.per_lane else None))(
            keys, inputs.env_params
        )

    def _params_at(self, t: jax.Array | int, inputs: Inputs, cut: Cut) -> EnvParams:
        """The params under which step `t` is taken."""
        before = self._lane_params(inputs._replace(env_params=cut.env_params))
        return jax.tree.map(
            functools.partial(lax.select, cut.is_due & (t == 0)), before, self._lane_params(inputs)
        )

    def _begin(
        self, keys: Integers, lanes: Integers, env_params: EnvParams, like: EpisodeState | None = None
    ) -> EpisodeState:
        """Those lanes' next episodes, which hold their params if the episodes `like` do."""
        if self._params_axis is not None:
            env_params = _take(env_params, lanes)
        fresh = jax.vmap(self.rules.begin, in_axes=(0, 0, self._params_axis))(
            spread(keys[Purpose.RESET], lanes, jnp), spread(keys[Purpose.PARAMS], lanes, jnp), env_params
        )
        if like is None or like.env_params is None or fresh.env_params is not None:
            return fresh
        return fresh._replace(env_params=env_params)

    def _record(
        self, sections: Sections, t: jax.Array | int, agent: AgentState, out: StepResult, ended: EndedLanes
    ) -> Sections:
        values = _step_fields(agent, out, ended.ranks())
        columns = self.layout.steps.columns._replace(frame=None)
        return packing.write(sections, columns, values, (0, t + self.layout.spec.depth - 1), axis=1)

    def _record_all(self, sections: Sections, taken: Taken) -> Sections:
        """The sections with all of a chunk's steps and ends, as the loop would have recorded them."""
        spec, out = self.layout.spec, taken.outcome
        done = out.terminated | out.truncated
        ranks = jnp.cumsum(done, axis=1, dtype=np.int32) - done
        before = jnp.cumulative_sum(done.sum(axis=1, dtype=np.int32), include_initial=True)
        steps = _step_fields(out.agent._replace(length=out.agent.length - 1), out, ranks)
        steps = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps._replace(frame=taken.frame))
        sections = packing.write(sections, self.layout.steps.columns, steps, (0, spec.depth - 1), axis=None)
        each = out, jnp.broadcast_to(self._all, done.shape), before[:-1, None] + ranks
        each = jax.tree.map(lambda leaf: leaf.reshape(spec.chunk_steps, *leaf.shape[2:]), each)
        return self._record_ends(sections, *each) | {"ends_before": before}

    def _record_ends(
        self, sections: Sections, out: StepResult, lanes: jax.Array, rows: jax.Array
    ) -> Sections:
        """Puts each step that ended an episode at its row."""
        values = EndFields(out.agent.episode_return, out.agent.length, lanes, out.episode.frame, out.end_info)
        past_end = self.layout.spec.chunk_steps + reset_block(self.layout.spec.envs)
        rows = jnp.where(
            out.terminated | out.truncated, rows, past_end + jnp.arange(len(rows), dtype=np.int32)
        )
        return packing.scatter(sections, self.layout.ends.columns, values, rows)

    def _record_frame(self, sections: Sections, t: jax.Array | int, frame: Observation) -> Sections:
        columns = self.layout.steps.columns.frame
        return packing.write(sections, columns, frame, (0, t + self.layout.spec.depth - 1), axis=1)

    def _record_start(self, sections: Sections, since_first: jax.Array, state: PolicyState) -> Sections:
        period, starts = self.layout.spec.state_period, self.layout.starts
        if period is None or not (sections and starts.nbytes):
            return sections
        place = since_first // period
        own = {name: sections[name] for name in starts.sections}
        written: Sections = lax.cond(
            since_first % period == 0,
            lambda own: packing.write(own, starts.columns, state, (place, 0), axis=0),
            lambda own: own,
            own,
        )
        return sections | written

    def _reset_ended(
        self,
        out: StepResult,
        ended: EndedLanes,
        sections: Sections,
        n_ends: jax.Array,
        keys: Integers,
        env_params: EnvParams,
    ) -> tuple[EpisodeState, Sections]:
        block, record = reset_block(self.layout.spec.envs), self.layout.ends

        def reset_next(i: jax.Array, carry: tuple[EpisodeState, Sections]) -> tuple[EpisodeState, Sections]:
            episode, ends = carry
            ranks = i * block + np.arange(block, dtype=np.int32)
            lanes = jnp.where(ranks < ended.count, ended.lanes(ranks), self.layout.spec.envs + ranks)
            totals = _take((out.agent.episode_return, out.agent.length, out.end_info), lanes)
            values = EndFields(totals[0], totals[1], lanes, _take(episode.frame, lanes), totals[2])
            ends = packing.write(ends, record.columns, values, (n_ends + i * block,), axis=None)
            fresh = self._begin(keys, lanes, env_params, episode)
            # A zero that waits for the ends. Else XLA copies all frames twice, lest it overwrite them first.
            zero = sum(section[0, :1].sum(dtype=np.int32) for section in ends.values()) & (n_ends >> 31)
            return _put(episode, lanes + zero, fresh), ends

        ends = {name: section for name, section in sections.items() if name in record.sections}
        episode, ends = lax.fori_loop(0, _most(-(-ended.count // block)), reset_next, (out.episode, ends))
        return episode, sections | ends

    def _reset_all(
        self,
        out: StepResult,
        ended: EndedLanes,
        sections: Sections,
        n_ends: jax.Array,
        keys: Integers,
        env_params: EnvParams,
    ) -> tuple[EpisodeState, Sections]:
        done = out.terminated | out.truncated
        sections = self._record_ends(sections, out, self._all, n_ends + ended.ranks())

        def reset() -> EpisodeState:
            return self._merge(done, self._begin(keys, self._all, env_params, out.episode), out.episode)

        if self.reset_all:
            return reset(), sections
        return lax.cond(_most(ended.count) > 0, reset, lambda: out.episode), sections

    def _merge(self, done: jax.Array, fresh: EpisodeState, episode: EpisodeState) -> EpisodeState:
        """All lanes' episodes, `fresh` where they are `done`, with states merged as the environment asks."""
        if (merge := self.rules.env.merge_reset) is None:
            return _select(done, fresh, episode)
        state = jax.vmap(merge)(done, fresh.env_state, episode.env_state)
        widest("the environment's state", "env.step", episode.env_state, "env.merge_reset", state)
        merged = _select(done, fresh._replace(env_state=None), episode._replace(env_state=None))
        return merged._replace(env_state=cast(state, episode.env_state))

    def _push(self, stack: Tree, frame: Observation, is_first: jax.Array) -> Tree:
        if (stacker := self.rules.stacker) is None:
            return None
        return _select(is_first, jax.vmap(stacker.start)(frame), jax.vmap(stacker.push)(stack, frame))

    def _result(self, stack: Tree, frame: Observation) -> Observation:
        """The observation that one lane's step led to, before any reset."""
        return self.rules.observe(self.rules.stacker and self.rules.stacker.push(stack, frame), frame)

    def _opening_stack(self, lanes: Lanes) -> Tree:
        """The lanes' stacks, rebuilt from their last frames. XLA drops that where no policy reads them."""
        if (stacker := self.rules.stacker) is None:
            return None
        frames = jax.tree.map(
            lambda old, new: jnp.concatenate([old, new[:, None]], 1), lanes.history, lanes.episode.frame
        )
        frames = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), frames)
        steps_back = np.arange(self.layout.spec.depth - 1, -1, -1, dtype=np.int32)
        return lax.scan(
            lambda stack, x: (self._push(stack, x[0], lanes.agent.length == x[1]), None),
            jax.vmap(stacker.start)(lanes.episode.frame),
            (frames, steps_back),
        )[0]

    def _read_frames(self, sections: Sections, records: slice, like: Observation) -> Tree:
        leaves, structure = jax.tree.flatten(like)
        found = []
        for column, leaf in zip(jax.tree.leaves(self.layout.steps.columns.frame), leaves, strict=True):
            bits = sections[column.section][:, records, column.offset : column.offset + column.spec.size]
            values = bits != 0 if leaf.dtype == bool else lax.bitcast_convert_type(bits, leaf.dtype)
            found.append(values.reshape(leaf.shape))
        return jax.tree.unflatten(structure, found)


@jax.custom_batching.custom_vmap
def _most(turns: jax.Array) -> jax.Array:
    """A loop's turns. Under `vmap` it is the batch's most, or each turn would copy all that it carries."""
    return turns


@_most.def_vmap
def _most_of_batch(size: int, is_batched: Tree, turns: jax.Array) -> tuple[jax.Array, bool]:
    return _most(turns.max()), False


def _step_fields(before: AgentState, out: StepResult, ranks: jax.Array) -> Tree:
    """What the steps' records hold, but for their frames."""
    flags = out.terminated.astype(np.uint32) | out.truncated.astype(np.uint32) << 1
    marks = flags | _age(before) | ranks.astype(np.uint32) << RANK_SHIFT
    return StepFields(marks, out.agent.prev_reward, None, out.agent.prev_action, out.info, out.extras)


def _age(agent: AgentState) -> jax.Array:
    return jnp.minimum(agent.length.astype(np.uint32), MAX_AGE) << AGE_SHIFT


def _take(values: Tree, lanes: Integers) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[lanes].get(mode="clip"), values)


def _put(values: Tree, lanes: Integers, fresh: Tree) -> Tree:
    return jax.tree.map(
        lambda old, new: old.at[lanes].set(new, mode="drop", unique_indices=True), values, fresh
    )


def _select(chosen: jax.Array, these: Values, others: Values) -> Values:
    def select(this: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.where(chosen.reshape(-1, *(1,) * (other.ndim - 1)), this, other)

    return typing.cast(Values, jax.tree.map(select, these, others))
