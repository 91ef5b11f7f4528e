"""Episodes' scores, found in a chunk's steps on the device."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream.pure.workers_program import fitted, inputs_of
from stepstream_proto.last_info import last_entries, last_info_specs
from stepstream_proto.layout import MAX_LENGTH
from stepstream_proto.pytrees import EnvParams, Params
from stepstream_proto.records import Evaluation
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree
from stepstream_workers.compiled import totals
from stepstream_workers.compiled.lane import StepResult
from stepstream_workers.compiled.program import Lanes, Program
from stepstream_workers.keys import Wide
from stepstream_workers.leaves import raw

_UNPUBLISHED = -1


class Scores(NamedTuple):
    """One episode of each of a worker's lanes, as of some step. A length of 0 means that there is none."""

    returns: jax.Array
    lengths: jax.Array
    info: Tree
    extras: Tree


def no_scores(spec: Spec) -> Scores:
    """The Scores of lanes that have finished no episode."""
    like = Scores(spec.reward, jax.ShapeDtypeStruct((), np.int32), last_info_specs(spec), spec.extras)  # type: ignore[arg-type]
    scores: Scores = jax.tree.map(lambda leaf: jnp.zeros((spec.envs, *leaf.shape), leaf.dtype), like)
    return scores


def scores_at(spec: Spec, steps: StepResult, chosen: jax.Array, others: Scores) -> Scores:
    """Each lane's Scores at the last of its steps that is `chosen`, or `others` where none is."""

    def of_lane(steps: StepResult, chosen: jax.Array, other: Scores) -> Tree:
        t = jnp.where(chosen, np.arange(spec.unroll, dtype=np.int32), -1).max()
        step = jax.tree.map(lambda leaf: raw(leaf[t]), steps)
        info = last_entries(step.info, step.end_info)
        found = jax.tree.leaves(Scores(step.agent.episode_return, step.agent.length, info, step.extras))
        leaves, structure = jax.tree.flatten(other)
        chosen_leaves = [jnp.where(t < 0, old, new) for old, new in zip(leaves, found, strict=True)]
        return jax.tree.unflatten(structure, chosen_leaves)

    scores: Scores = jax.vmap(of_lane, (1, 1, 0))(steps, chosen, others)
    return scores


class _Progress(NamedTuple):
    """What one chunk of an evaluation hands to the next."""

    seq: jax.Array
    lanes: Lanes
    is_running: jax.Array
    scores: Scores
    totals: tuple[jax.Array, jax.Array]
    """The returns, and what rounding has left out of them. A service sums them in float64."""


def evaluate(
    program: Program, max_steps: int, weights: Params, env_params: EnvParams, stream: Wide
) -> Evaluation:
    """The score of each lane's first episode, cut at `max_steps`. It stops once all have ended."""
    program = dataclasses.replace(fitted(program, env_params), resets=False, steps_a_turn=1)
    spec = program.layout.spec

    def add(sums: tuple[jax.Array, jax.Array], step: Tree) -> tuple[Tree, None]:
        reward = jax.vmap(lambda reward, is_counted: jnp.where(is_counted, reward, 0))(*step)
        return totals.add_reward(*sums, reward, jnp.int32(MAX_LENGTH)), None

    def advance(now: _Progress) -> _Progress:
        lanes, taken, _ = program.take(now.lanes, inputs_of(program, weights, env_params, stream, 0, now.seq))
        steps = taken.outcome
        ended = steps.terminated | steps.truncated | (steps.agent.length >= max_steps)
        t = np.arange(spec.unroll, dtype=np.int32)[:, None]
        counted = now.is_running[None] & (t <= jnp.where(ended, t, spec.unroll).min(axis=0, keepdims=True))
        sums, _ = lax.scan(add, now.totals, (steps.agent.prev_reward, counted))
        scores = scores_at(spec, steps, counted, now.scores)
        return _Progress(now.seq + 1, lanes, now.is_running & ~ended.any(axis=0), scores, sums)

    seq, scores = jnp.uint32(0), no_scores(spec)
    lanes = program.first_lanes(inputs_of(program, weights, env_params, stream, 0, seq))
    start = _Progress(seq, lanes, jnp.ones(spec.envs, bool), scores, (scores.returns, scores.returns))
    end = lax.while_loop(lambda now: now.is_running.any(), advance, start)
    found: Tree = end.scores._replace(returns=end.totals[0])
    return Evaluation(_UNPUBLISHED, *found)
