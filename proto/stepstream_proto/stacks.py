"""Rebuilds a chunk's stacks from its single frames, byte for byte as the policy saw them."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import AGE_SHIFT, MAX_AGE, TERMINATED, TRUNCATED, Layout
from stepstream_proto.records import Step, StepBatch


def step_batch(chunk: Chunk, layout: Layout, gamma: float = 0.99) -> StepBatch:
    """The chunk as a learner gets it, in fresh, writable arrays."""
    spec = layout.spec
    steps, ends = layout.steps.read(chunk.sections), layout.ends.read(chunk.sections)
    t, lane = chunk.end_places(layout)
    marks = time_major(steps.marks[:, spec.depth - 1 :])
    age = marks >> AGE_SHIFT & MAX_AGE

    frames, structure = tree.flatten(steps.frame)
    first_obs, obs, init_obs = [], [], []
    for frame, final, depth, stacked in zip(
        frames, tree.leaves(ends.frame), spec.depths, tree.leaves(spec.obs), strict=True
    ):
        seen = _stacks(frame[:, spec.depth - depth :], age, depth, spec.padding)
        result, initial = seen[1:], np.zeros(seen[1:].shape, seen.dtype)
        initial[t, lane] = result[t, lane]
        result[t, lane] = np.concatenate([seen[t, lane, 1:], final[:, None]], axis=1)
        first_obs.append(seen[0].reshape(spec.envs, *stacked.shape))
        obs.append(result.reshape(spec.unroll, spec.envs, *stacked.shape))
        init_obs.append(initial.reshape(spec.unroll, spec.envs, *stacked.shape))

    act, reward, info, extras = tree.map_leaves(
        lambda column: time_major(column[:, spec.depth - 1 : -1]),
        (steps.act, steps.reward, steps.info, steps.extras),
    )
    terminated, truncated = ((marks[:-1] & flag != 0).view(np.int8) for flag in (TERMINATED, TRUNCATED))
    starts = layout.starts.read(chunk.sections) if spec.state_period == spec.unroll else None
    return StepBatch(
        step=Step(
            act, structure.unflatten(obs), reward, terminated, truncated, info, structure.unflatten(init_obs)
        ),
        first_obs=structure.unflatten(first_obs),
        extras=extras,
        policy_version=chunk.policy_version,
        worker=chunk.worker,
        seq=chunk.seq,
        gamma=np.float32(gamma),
        first_state=tree.map_leaves(lambda state: state[0].copy(), starts),
    )


def time_major(column: Array) -> Array:
    """A contiguous copy of `[envs, steps, ...]` as `[steps, envs, ...]`."""
    return column.swapaxes(0, 1).copy()


def _stacks(frames: Array, age: Array, depth: int, padding: str) -> Array:
    """`frames[envs, depth - 1 + steps, ...]` and `age[steps, envs]` to stacks `[steps, envs, depth, ...]`."""
    steps, envs = age.shape
    out = np.empty((steps, envs, depth, *frames.shape[2:]), frames.dtype)
    if out.size == 0:
        return out
    # Seen as one opaque element, a frame is copied in one go rather than number by number.
    whole = np.dtype((np.void, frames[0, 0].nbytes))
    source = frames.reshape(envs, depth - 1 + steps, -1).view(whole)[..., 0]
    target = out.reshape(steps, envs, depth, -1).view(whole)[..., 0]
    target[...] = sliding_window_view(source, depth, axis=1).swapaxes(0, 1)
    t, lane = np.nonzero(age < depth - 1)
    first = depth - 1 - age[t, lane]
    for place in range(depth - 1):
        early = place < first
        rows = t[early], lane[early]
        target[(*rows, place)] = target[(*rows, first[early])] if padding == "repeat" else np.zeros((), whole)
    return out
