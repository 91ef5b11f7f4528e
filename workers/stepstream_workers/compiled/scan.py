"""The traced program: policy, step, reset and stacking for all of a worker's lanes, in one scan."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream_proto.layout import AGE_SHIFT, MAX_AGE, RANK_SHIFT, EndFields, Layout, StepFields
from stepstream_proto.spec import ArraySpec
from stepstream_workers.compiled import packing
from stepstream_workers.compiled.ended import EndedLanes
from stepstream_workers.compiled.lane import AgentState, EpisodeState, LaneRules, StepResult
from stepstream_workers.compiled.packing import Sections
from stepstream_workers.deal import Deal, vmap_lanes
from stepstream_workers.keys import Purpose, spread


class Lanes(NamedTuple):
    """The state that one chunk hands to the next. Every leaf has the leading axis `envs`."""

    episode: EpisodeState
    agent: AgentState
    history: Any
    """The `depth - 1` frames before the current one, whichever episode they belong to."""


class Inputs(NamedTuple):
    """The arguments that may change from chunk to chunk without a recompile."""

    weights: Any
    env_params: Any
    keys: Any
    """`uint32[unroll + 1, purposes, 2]`: this chunk's steps and the next one's first."""
    params_key: Any
    """For parameters that each lane draws once."""
    first_lane: Any
    """The number of this worker's lane 0, counted over all workers."""
    first_start: Any
    """The first of this chunk's steps at which the policy's state is stored."""


def reset_block(envs: int) -> int:
    """How many ended lanes are reset at a time."""
    return max(1, envs // 16)


def device_sections(layout: Layout) -> dict[str, ArraySpec]:
    """A chunk's buffers. Every step may end an episode, and the last block of resets may reach past them."""
    return layout.fixed | layout.ends.shaped(layout.spec.chunk_steps + reset_block(layout.spec.envs))


class Scan:
    """The functions that a worker compiles. `reset_all` resets every lane at every step, and selects.

    Its scatters promise unique indices, which spares them XLA's slow repeatable form on a GPU.
    """

    def __init__(
        self, rules: LaneRules, layout: Layout, *, reset_all: bool, deal: Deal | None = None
    ) -> None:
        self._rules, self._layout, self._deal = rules, layout, deal
        self._reset = self._reset_all if reset_all else self._reset_ended
        self._spec = layout.spec
        self._all = np.arange(self._spec.envs, dtype=np.int32)

    def first_lanes(self, inputs: Inputs) -> Lanes:
        """Every lane at the start of an episode."""
        spec = self._spec
        episode = self._begin(inputs.keys[0], self._all, self._lane_params(inputs))
        agent = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (spec.envs, *x.shape)), self._rules.first_agent_state
        )
        history = jax.tree.map(
            lambda x: jnp.zeros((spec.envs, spec.depth - 1, *x.shape[1:]), x.dtype), episode.frame
        )
        return Lanes(episode, agent, history)

    def unroll(self, lanes: Lanes, sections: Sections, inputs: Inputs) -> tuple[Lanes, Sections]:
        """Fills `sections` with the next chunk. What they held before does not matter."""
        spec, columns, rules = self._spec, self._layout.steps.columns, self._rules
        env_params = self._lane_params(inputs)
        sections = packing.write(sections, columns.frame, lanes.history, (0, 0), axis=None)
        del sections["ends_before"]
        sections = self._record_frame(sections, 0, lanes.episode.frame)

        def advance(carry: tuple[Any, ...], t: Any) -> tuple[tuple[Any, ...], Any]:
            episode, agent, stack, sections, n_ends = carry
            keys = inputs.keys[t]
            acted = vmap_lanes(rules.choose, self._deal)(
                inputs.weights,
                spread(keys[Purpose.ACT], self._all, jnp),
                inputs.first_lane + self._all,
                jax.vmap(rules.observe)(stack, episode.frame),
                agent,
            )
            outcome = jax.vmap(rules.apply, in_axes=(self._params_axis, 0, 0, 0, 0))(
                env_params, spread(keys[Purpose.STEP], self._all, jnp), acted, episode, agent
            )
            done = outcome.terminated | outcome.truncated
            ended = EndedLanes(done)
            sections = self._record(sections, t, agent, outcome, ended)
            sections = self._record_start(sections, t - inputs.first_start, agent.policy_state)
            episode, sections = self._reset(outcome, ended, sections, n_ends, inputs.keys[t + 1], env_params)
            # Written as soon as it is made: XLA would copy it twice to carry it to the next step.
            sections = self._record_frame(sections, t + 1, episode.frame)
            agent = _select(done, rules.first_agent_state, outcome.agent)
            stack = self._push(stack, episode.frame, done)
            # Negated, so that a kernel stores it. XLA would make a plain value a copy whose offset comes from
            # the host, which keeps the loop out of a CUDA graph.
            return (episode, agent, stack, sections, n_ends + ended.count), -n_ends

        start = lanes.episode, lanes.agent, self._opening_stack(lanes), sections, jnp.int32(0)
        (episode, agent, _, sections, n_ends), negated = lax.scan(
            advance, start, np.arange(spec.unroll, dtype=np.int32)
        )
        last = spec.depth - 1 + spec.unroll
        sections = packing.write(sections, columns.marks, _age(agent), (0, last), axis=1)
        episode = episode._replace(frame=self._read_frames(sections, np.s_[last:], episode.frame))
        sections["ends_before"] = jnp.append(-negated, n_ends)
        history = self._read_frames(sections, np.s_[spec.unroll : last], lanes.history)
        return Lanes(episode, agent, history), sections

    @property
    def _params_axis(self) -> int | None:
        return 0 if self._rules.randomize is not None and not self._rules.job.randomize_on_reset else None

    def _lane_params(self, inputs: Inputs) -> Any:
        """Drawn anew in each unroll from the same keys, so that published parameters take effect."""
        if self._rules.randomize is None or self._params_axis is None:
            return inputs.env_params
        keys = spread(inputs.params_key, self._all, jnp)
        return jax.vmap(self._rules.randomize, in_axes=(0, None))(keys, inputs.env_params)

    def _begin(self, keys: Any, lanes: Any, env_params: Any) -> EpisodeState:
        if self._params_axis is not None:
            env_params = _take(env_params, lanes)
        return jax.vmap(self._rules.begin, in_axes=(0, 0, self._params_axis))(
            spread(keys[Purpose.RESET], lanes, jnp), spread(keys[Purpose.PARAMS], lanes, jnp), env_params
        )

    def _record(
        self, sections: Sections, t: Any, agent: AgentState, out: StepResult, ended: EndedLanes
    ) -> Sections:
        flags = out.terminated.astype(np.uint32) | out.truncated.astype(np.uint32) << 1
        marks = flags | _age(agent) | ended.ranks().astype(np.uint32) << RANK_SHIFT
        values = StepFields(marks, out.agent.prev_reward, None, out.agent.prev_action, out.info, out.extras)
        columns = self._layout.steps.columns._replace(frame=None)
        return packing.write(sections, columns, values, (0, t + self._spec.depth - 1), axis=1)

    def _record_frame(self, sections: Sections, t: Any, frame: Any) -> Sections:
        columns = self._layout.steps.columns.frame
        return packing.write(sections, columns, frame, (0, t + self._spec.depth - 1), axis=1)

    def _record_start(self, sections: Sections, since_first: Any, state: Any) -> Sections:
        period, starts = self._spec.state_period, self._layout.starts
        if period is None or not starts.nbytes:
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
        self, out: StepResult, ended: EndedLanes, sections: Sections, n_ends: Any, keys: Any, env_params: Any
    ) -> tuple[EpisodeState, Sections]:
        block, record = reset_block(self._spec.envs), self._layout.ends

        def reset_next(i: Any, carry: tuple[EpisodeState, Sections]) -> tuple[EpisodeState, Sections]:
            episode, ends = carry
            ranks = i * block + np.arange(block, dtype=np.int32)
            lanes = jnp.where(ranks < ended.count, ended.lanes(ranks), self._spec.envs + ranks)
            totals = _take((out.agent.episode_return, out.agent.length, out.end_info), lanes)
            values = EndFields(totals[0], totals[1], lanes, _take(episode.frame, lanes), totals[2])
            ends = packing.write(ends, record.columns, values, (n_ends + i * block,), axis=None)
            fresh = self._begin(keys, lanes, env_params)
            return _put(episode, lanes, fresh), ends

        ends = {name: sections[name] for name in record.sections}
        episode, ends = lax.fori_loop(0, -(-ended.count // block), reset_next, (out.episode, ends))
        return episode, sections | ends

    def _reset_all(
        self, out: StepResult, ended: EndedLanes, sections: Sections, n_ends: Any, keys: Any, env_params: Any
    ) -> tuple[EpisodeState, Sections]:
        done = out.terminated | out.truncated
        values = EndFields(
            out.agent.episode_return, out.agent.length, self._all, out.episode.frame, out.end_info
        )
        past_end = self._spec.chunk_steps + reset_block(self._spec.envs)
        rows = jnp.where(done, n_ends + ended.ranks(), past_end + self._all)
        sections = packing.scatter(sections, self._layout.ends.columns, values, rows)
        return _select(done, self._begin(keys, self._all, env_params), out.episode), sections

    def _push(self, stack: Any, frame: Any, is_first: Any) -> Any:
        if (stacker := self._rules.stacker) is None:
            return None
        return _select(is_first, jax.vmap(stacker.start)(frame), jax.vmap(stacker.push)(stack, frame))

    def _opening_stack(self, lanes: Lanes) -> Any:
        """Replays the last frames. The stack is not carried, so XLA drops it where no policy reads it."""
        if (stacker := self._rules.stacker) is None:
            return None
        frames = jax.tree.map(
            lambda old, new: jnp.concatenate([old, new[:, None]], 1), lanes.history, lanes.episode.frame
        )
        frames = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), frames)
        steps_back = np.arange(self._spec.depth - 1, -1, -1, dtype=np.int32)
        return lax.scan(
            lambda stack, x: (self._push(stack, x[0], lanes.agent.length == x[1]), None),
            jax.vmap(stacker.start)(lanes.episode.frame),
            (frames, steps_back),
        )[0]

    def _read_frames(self, sections: Sections, records: slice, like: Any) -> Any:
        leaves, structure = jax.tree.flatten(like)
        found = []
        for column, leaf in zip(jax.tree.leaves(self._layout.steps.columns.frame), leaves, strict=True):
            bits = sections[column.section][:, records, column.offset : column.offset + column.spec.size]
            values = bits != 0 if leaf.dtype == bool else lax.bitcast_convert_type(bits, leaf.dtype)
            found.append(values.reshape(leaf.shape))
        return jax.tree.unflatten(structure, found)


def _age(agent: AgentState) -> Any:
    return jnp.minimum(agent.length.astype(np.uint32), MAX_AGE) << AGE_SHIFT


def _take(values: Any, lanes: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[lanes].get(mode="clip"), values)


def _put(values: Any, lanes: Any, fresh: Any) -> Any:
    return jax.tree.map(
        lambda old, new: old.at[lanes].set(new, mode="drop", unique_indices=True), values, fresh
    )


def _select(chosen: Any, these: Any, others: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(chosen.reshape(-1, *(1,) * (b.ndim - 1)), a, b), these, others)
