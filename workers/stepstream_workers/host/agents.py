"""Agents: a policy that acts for a run of lanes, and keeps their policy states from step to step.

An agent acts in two halves, so that other work can come between. `start` begins to choose the actions of the
chunk's step `t`, from the keys of all its steps, and may return at once. `finish` waits for them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto import tree
from stepstream_proto.builder import Leaves
from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Params
from stepstream_proto.spec import ArraySpec
from stepstream_proto.tree import Structure, Tree
from stepstream_workers.assignment import WeightAssignment, assignment_of, vmap_lanes
from stepstream_workers.compiler import compiled
from stepstream_workers.host.rules import HostRules, as_numpy
from stepstream_workers.keys import spread
from stepstream_workers.leaves import cast, from_raw, raw, zero_action
from stepstream_workers.loading.job import JobError


class Seen(NamedTuple):
    """What the last step, or a reset, has left in some lanes."""

    frame: Leaves
    reward: Array
    is_first: Array


class Acted(NamedTuple):
    """What a policy chose for some lanes at one step."""

    action: Leaves
    extras: Leaves
    state: Leaves
    """The policy's state before it acted, if that was asked for."""


class JaxAgent:
    """A Policy, vmapped and jitted. Stacks and states stay on the device, so a step sends it one frame.

    `lanes` are counted within the worker, whose lane 0 is `first_lane` among all. Making it compiles the
    policy, unless `programs`, which a worker's agents share, has it for that many lanes.
    """

    def __init__(
        self,
        rules: HostRules,
        programs: dict[tuple[int, WeightAssignment | None], Callable[..., Tree]],
        lanes: slice,
        first_lane: int,
        weights: Params,
    ) -> None:
        own = np.arange(lanes.start, lanes.stop, dtype=np.int32)
        assignment = assignment_of(rules, first_lane + lanes.start, len(own))
        self._stacked = None if assignment is None else jax.device_put(assignment.stacked())
        self._on_cpu = jax.default_backend() == "cpu"
        self._lanes = jax.device_put(np.stack([own, first_lane + own]))
        shapes = jax.eval_shape(lambda: _raw_leaves(_one_carry(rules)))
        self._carry = jax.device_put([np.zeros((len(own), *leaf.shape), leaf.dtype) for leaf in shapes])
        """Stacks, states and last actions. Zeros will do at first, since a first step reads none of them."""
        if (len(own), assignment) not in programs:
            frames = [np.zeros((len(own), *s.shape), s.dtype) for s in tree.leaves(rules.spec.frame)]
            rewards = np.zeros((len(own), *rules.spec.reward.shape), np.float32)
            weights, key = weights if self._stacked is None else self._stacked, np.zeros(2, np.uint32)
            arguments = weights, self._carry, self._lanes, key, frames, rewards, np.ones(len(own), bool)
            act = _acting(rules, assignment)
            programs[len(own), assignment] = compiled(act, *arguments, repeatable=rules.job.repeatable)
        self._program = programs[len(own), assignment]

    def start(self, weights: Params, t: int, keys: Array, seen: Seen) -> None:
        weights = weights if self._stacked is None else self._stacked
        self._carry, self._chosen, self._state = self._program(
            weights, self._carry, self._lanes, keys[t], *seen
        )
        if not self._on_cpu:
            for leaf in (*self._chosen[0], *self._chosen[1]):
                leaf.copy_to_host_async()

    def finish(self, with_state: bool) -> Acted:
        action, extras = ([np.asarray(leaf) for leaf in leaves] for leaves in self._chosen)
        return Acted(action, extras, [np.asarray(leaf) for leaf in self._state] if with_state else [])


def _acting(rules: HostRules, assignment: WeightAssignment | None) -> Callable[..., Tree]:
    """A JaxAgent's function. Trees cross into it as lists of leaves, which costs least."""
    stacker, frames = rules.stacker, tree.flatten(rules.spec.frame)[1]
    first = rules.first_state, zero_action(rules.space), np.float32(0)
    like_leaves, structure = jax.tree.flatten(jax.eval_shape(functools.partial(_one_carry, rules)))

    def act(
        weights: Params,
        carry: Tree,
        lane: jax.Array,
        key: jax.Array,
        frame: Tree,
        reward: jax.Array,
        is_first: jax.Array,
    ) -> Tree:
        def afresh(fresh: Tree, kept: Tree) -> Tree:
            return jax.tree.map(lambda a, b: jnp.where(is_first, a, b), fresh, kept)

        stack, state, action = jax.tree.unflatten(structure, map(from_raw, carry, like_leaves))
        frame = frames.unflatten(frame)
        state, action, reward = afresh(first, (state, action, reward))
        stack = stacker and afresh(stacker.start(frame), stacker.push(stack, frame))
        ctx = rules.context(lane, action, reward, is_first)
        action, after, extras = rules.act(weights, key, rules.observe(stack, frame), state, ctx)
        kept = _raw_leaves(state) if rules.spec.state_period else []
        chosen = _raw_leaves(action), _raw_leaves(extras)
        return _raw_leaves((stack, cast(after, state), action)), chosen, kept

    def act_all(weights: Params, carry: Tree, lanes: jax.Array, key: jax.Array, *seen: Tree) -> Tree:
        return vmap_lanes(act, assignment)(weights, carry, lanes[1], spread(key, lanes[0], jnp), *seen)

    return act_all


class RandomAgent:
    """The policy `random` without an action mask. It sees nothing, so it draws a chunk's actions at once."""

    def __init__(self, rules: HostRules, lanes: slice) -> None:
        def act(key: jax.Array) -> Tree:
            return rules.act(None, key, None, None, rules.context(None, None, None, None))[0]

        def act_all(key: jax.Array) -> Tree:
            return tree.leaves(jax.vmap(act)(spread(key, jnp.arange(lanes.start, lanes.stop), jnp)))

        self._keys = np.zeros((rules.spec.unroll + 1, 2), np.uint32)
        self._program = compiled(jax.vmap(act_all), self._keys)

    def start(self, weights: Params, t: int, keys: Array, seen: Seen) -> None:
        if keys is not self._keys:
            self._keys, self._drawn = keys, [np.asarray(leaf) for leaf in self._program(keys)]
        self._action = [leaf[t] for leaf in self._drawn]

    def finish(self, with_state: bool) -> Acted:
        return Acted(self._action, [], [])


class NumpyAgent:
    """A HostPolicy, which acts for all of a worker's lanes, or for each block of an assignment in turn.

    `observe(t)` gives their stacks."""

    def __init__(
        self,
        rules: HostRules,
        observe: Callable[[int], Tree],
        first_lane: int,
        assignment: WeightAssignment | None = None,
    ) -> None:
        self._blocks = assignment and list(
            zip(assignment.blocks, map(rules.with_static, assignment.weights), strict=True)
        )
        self._rules, self._observe, envs = rules, observe, rules.job.envs
        self._lanes = first_lane + np.arange(envs, dtype=np.int32)
        self._first, structure = tree.flatten((rules.first_state, zero_action(rules.space)))
        self._build = structure.builder()
        self._carry = [np.repeat(leaf[None], envs, axis=0) for leaf in self._first]
        self._state, self._extras = tree.flatten(rules.spec.policy_state), tree.flatten(rules.spec.extras)

    def start(self, weights: Params, t: int, keys: Array, seen: Seen) -> None:
        # Copies throughout: the policy may write into what it is given, and into what it has returned.
        self._before = [
            np.array(leaf, first.dtype) for leaf, first in zip(self._carry, self._first, strict=True)
        ]
        for leaf, first in zip(self._before, self._first, strict=True):
            leaf[seen.is_first] = first
        state, action = self._build(leaf.copy() for leaf in self._before)
        reward = seen.reward.copy()
        reward[seen.is_first] = 0
        values = self._observe(t), state, self._lanes.copy(), action, reward, seen.is_first.copy()
        rng = np.random.default_rng(keys[t])

        def act(weights: Params, obs: Tree, state: Tree, *context: Tree) -> Tree:
            return self._rules.act_on_host(weights, rng, obs, state, self._rules.context(*context))

        if not self._blocks:
            self._acted = act(weights, *values)
            return
        each = [
            tree.map_leaves(
                lambda leaf: as_numpy(leaf, "a result").copy(),
                act(own, *tree.map_leaves(operator.itemgetter(lanes), values)),
            )
            for lanes, own in self._blocks
        ]
        self._acted = tree.map_leaves(lambda *leaves: np.concatenate(leaves), *each)

    def finish(self, with_state: bool) -> Acted:
        action, state, extras = self._acted
        actions = tree.leaves(action)
        self._carry = self._checked("state", state, self._state) + actions
        return Acted(
            actions,
            self._checked("extras", extras, self._extras),
            self._before[: len(self._state[0])],
        )

    def _checked(self, name: str, values: Tree, first: tuple[list[ArraySpec], Structure]) -> list[Array]:
        """Its leaves, if storing them as the first ones were would change no name, shape or kind."""
        found, structure = tree.flatten(values)
        leaves = [as_numpy(leaf, name) for leaf in found]
        if structure != first[1] or not all(
            leaf.shape == (len(self._lanes), *spec.shape) and np.can_cast(leaf.dtype, spec.dtype, "same_kind")
            for leaf, spec in zip(leaves, first[0], strict=True)
        ):
            raise JobError(
                f"policy.act returned {structure.unflatten(map(ArraySpec.of, leaves))} for {name}, but at "
                f"first each lane had {first[1].unflatten(first[0])}; keep their names, shapes and types"
            )
        return leaves


Agent = JaxAgent | RandomAgent | NumpyAgent


def _one_carry(rules: HostRules) -> Tree:
    frame = tree.map_leaves(lambda spec: jnp.asarray(np.zeros(spec.shape, spec.dtype)), rules.spec.frame)
    return rules.stacker and rules.stacker.start(frame), rules.first_state, zero_action(rules.space)


def _raw_leaves(values: Tree) -> list[jax.Array]:
    return [raw(leaf) for leaf in jax.tree.leaves(values)]
