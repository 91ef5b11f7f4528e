"""The traced program: policy, step, reset and stacking for all of a worker's lanes, in one scan."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream_proto.layout import AGE_SHIFT, MAX_AGE, RANK_SHIFT, EndFields, Layout, StepFields
from stepstream_workers import packing
from stepstream_workers.ended import Ended
from stepstream_workers.keys import Purpose, spread
from stepstream_workers.lane import Episode, Memory, Outcome, Rules
from stepstream_workers.packing import Sections


class Lanes(NamedTuple):
    """What one unroll hands to the next. Every leaf has the leading axis `envs`."""

    episode: Episode
    memory: Memory
    history: Any
    """The `depth - 1` frames before the current one, whichever episode they belong to."""


class Inputs(NamedTuple):
    weights: Any
    env_params: Any
    keys: Any
    """`uint32[unroll + 1, purposes, 2]`: this chunk's steps and the next one's first."""
    params_key: Any
    """For parameters that each lane draws once."""
    first_lane: Any
    first_start: Any


class Scan:
    """`block` is how many ended lanes are reset at a time; None resets all lanes and selects."""

    def __init__(self, rules: Rules, layout: Layout, block: int | None) -> None:
        self._rules, self._layout, self._block = rules, layout, block
        self._spec = layout.spec
        self._all = np.arange(self._spec.envs, dtype=np.int32)
        # Every step may end an episode, and the last block of resets may reach past them.
        self.sections = layout.fixed | layout.ends.shaped(self._spec.chunk_steps + (block or 0))

    def first_lanes(self, inputs: Inputs) -> Lanes:
        """Every lane at the start of an episode."""
        spec = self._spec
        episode = self._begin(inputs.keys[0], self._all, self._lane_params(inputs))
        memory = jax.tree.map(lambda x: jnp.broadcast_to(x, (spec.envs, *x.shape)), self._rules.fresh_memory)
        history = jax.tree.map(
            lambda x: jnp.zeros((spec.envs, spec.depth - 1, *x.shape[1:]), x.dtype), episode.frame
        )
        return Lanes(episode, memory, history)

    def unroll(self, lanes: Lanes, sections: Sections, inputs: Inputs) -> tuple[Lanes, Sections]:
        """Fills `sections` with the next chunk. What they held before does not matter."""
        spec, columns, rules = self._spec, self._layout.steps.columns, self._rules
        env_params = self._lane_params(inputs)
        sections = packing.write(sections, columns.frame, lanes.history, (0, 0), axis=None)
        del sections["ends_before"]
        sections = self._record_frame(sections, 0, lanes.episode.frame)

        def advance(carry: tuple[Any, ...], t: Any) -> tuple[tuple[Any, ...], Any]:
            episode, memory, stack, sections, n_ends = carry
            keys = inputs.keys[t]
            outcome = jax.vmap(rules.step, in_axes=(None, self._params_axis, 0, 0, 0, 0, 0, 0))(
                inputs.weights,
                env_params,
                spread(keys[Purpose.ACT], self._all, jnp),
                spread(keys[Purpose.STEP], self._all, jnp),
                inputs.first_lane + self._all,
                jax.vmap(rules.observe)(stack, episode.frame),
                episode,
                memory,
            )
            done = outcome.terminated | outcome.truncated
            ended = Ended(done)
            sections = self._record(sections, t, memory, outcome, ended)
            sections = self._record_start(sections, t - inputs.first_start, memory.policy_state)
            reset = self._reset_all if self._block is None else self._reset_ended
            episode, sections = reset(outcome, ended, sections, n_ends, inputs.keys[t + 1], env_params)
            # Written as soon as it is made: XLA would copy it twice to carry it to the next step.
            sections = self._record_frame(sections, t + 1, episode.frame)
            memory = _select(done, rules.fresh_memory, outcome.memory)
            stack = self._push(stack, episode.frame, done)
            return (episode, memory, stack, sections, n_ends + ended.count), n_ends

        start = lanes.episode, lanes.memory, self._opening_stack(lanes), sections, jnp.int32(0)
        (episode, memory, _, sections, n_ends), before = lax.scan(
            advance, start, np.arange(spec.unroll, dtype=np.int32)
        )
        last = spec.depth - 1 + spec.unroll
        sections = packing.write(sections, columns.marks, _age(memory), (0, last), axis=1)
        episode = episode._replace(frame=self._read_frames(sections, np.s_[last:], episode.frame))
        sections["ends_before"] = jnp.append(before, n_ends)
        history = self._read_frames(sections, np.s_[spec.unroll : last], lanes.history)
        return Lanes(episode, memory, history), sections

    @property
    def _params_axis(self) -> int | None:
        return 0 if self._rules.randomize is not None and not self._rules.job.randomize_on_reset else None

    def _lane_params(self, inputs: Inputs) -> Any:
        """Drawn anew in each unroll from the same keys, so that published parameters take effect."""
        if self._rules.randomize is None or self._params_axis is None:
            return inputs.env_params
        keys = spread(inputs.params_key, self._all, jnp)
        return jax.vmap(self._rules.randomize, in_axes=(0, None))(keys, inputs.env_params)

    def _begin(self, keys: Any, lanes: Any, env_params: Any) -> Episode:
        if self._params_axis is not None:
            env_params = _take(env_params, lanes)
        return jax.vmap(self._rules.begin, in_axes=(0, 0, self._params_axis))(
            spread(keys[Purpose.RESET], lanes, jnp), spread(keys[Purpose.PARAMS], lanes, jnp), env_params
        )

    def _record(self, sections: Sections, t: Any, memory: Memory, out: Outcome, ended: Ended) -> Sections:
        flags = out.terminated.astype(np.uint32) | out.truncated.astype(np.uint32) << 1
        marks = flags | _age(memory) | ended.ranks().astype(np.uint32) << RANK_SHIFT
        values = StepFields(marks, out.memory.prev_reward, None, out.memory.prev_action, out.info, out.extras)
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
        self, out: Outcome, ended: Ended, sections: Sections, n_ends: Any, keys: Any, env_params: Any
    ) -> tuple[Episode, Sections]:
        block, record = self._block, self._layout.ends
        assert block is not None

        def reset_block(i: Any, carry: tuple[Episode, Sections]) -> tuple[Episode, Sections]:
            episode, ends = carry
            lanes = ended.lanes(i * block + np.arange(block, dtype=np.int32))
            totals = _take((out.memory.episode_return, out.memory.length), lanes)
            values = EndFields(totals[0], totals[1], lanes, _take(episode.frame, lanes))
            ends = packing.write(ends, record.columns, values, (n_ends + i * block,), axis=None)
            fresh = self._begin(keys, lanes, env_params)
            return jax.tree.map(lambda old, new: old.at[lanes].set(new, mode="drop"), episode, fresh), ends

        ends = {name: sections[name] for name in record.sections}
        episode, ends = lax.fori_loop(0, -(-ended.count // block), reset_block, (out.episode, ends))
        return episode, sections | ends

    def _reset_all(
        self, out: Outcome, ended: Ended, sections: Sections, n_ends: Any, keys: Any, env_params: Any
    ) -> tuple[Episode, Sections]:
        done = out.terminated | out.truncated
        values = EndFields(out.memory.episode_return, out.memory.length, self._all, out.episode.frame)
        rows = jnp.where(done, n_ends + ended.ranks(), self._spec.chunk_steps)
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
            lambda stack, x: (self._push(stack, x[0], lanes.memory.length == x[1]), None),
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


def _age(memory: Memory) -> Any:
    # Read as unsigned, a length that has overflowed still counts as old.
    return jnp.minimum(memory.length.astype(np.uint32), MAX_AGE) << AGE_SHIFT


def _take(values: Any, lanes: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[lanes].get(mode="clip"), values)


def _select(chosen: Any, these: Any, others: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(chosen.reshape(-1, *(1,) * (b.ndim - 1)), a, b), these, others)
