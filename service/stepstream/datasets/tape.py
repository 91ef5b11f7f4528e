"""Runs of consecutive steps, laid end to end in memory, and the stacks and windows that they give.

A step's *place* is its index in every array. A run has `depth - 1` places before its first step, for the
frames that open it, and one after its last, for the frame that follows.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stepstream.datasets.groups import Group, Groups
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import ENDED, TERMINATED, TRUNCATED
from stepstream_proto.records import WORKER_SHIFT, Transition
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.stacks import opaque
from stepstream_proto.tree import Tree

_LAST = 4
"""A flag: the run holds no later step."""
_FIXED_BYTES = 29


class _Sparse:
    """Values that few places have."""

    def __init__(self, specs: list[ArraySpec], places: int) -> None:
        self.rows, self._count = np.zeros(places, np.int32), 0
        self._pieces = [[np.empty((0, *spec.shape), spec.dtype)] for spec in specs]

    def put(self, places: Array, leaves: list[Array]) -> None:
        self.rows[places] = np.arange(self._count, self._count + len(places))
        self._count += len(places)
        for pieces, leaf in zip(self._pieces, leaves, strict=True):
            pieces.append(leaf)

    def take(self, leaf: int, places: Array) -> Array:
        pieces = self._pieces[leaf]
        if len(pieces) > 1:
            pieces[:] = [np.concatenate(pieces)]
        return pieces[0].take(self.rows.take(places), axis=0)


def place_bytes(groups: Groups) -> int:
    """A place's share of a tape's memory, but for final frames."""
    columns, period = groups.columns, groups.spec.state_period or 1
    dense = sum(column.spec.nbytes for column in (*columns.obs, *columns.values))
    return _FIXED_BYTES + dense + sum(column.spec.nbytes for column in columns.state) // period


class Tape:
    """Has room for that many `places`. `spec` says how to stack, which need not be as it was collected."""

    def __init__(self, groups: Groups, spec: Spec, places: int) -> None:
        self._groups, self._spec, self._used = groups, spec, 0
        columns = groups.columns
        self.frames = [np.zeros((places, *c.spec.shape), c.spec.dtype) for c in columns.obs]
        """What each place's action saw."""
        self.values = [np.empty((places, *c.spec.shape), c.spec.dtype) for c in columns.values]
        self.flags, self.reward = np.zeros(places, np.uint8), np.empty(places, np.float32)
        self.age, self.version = np.zeros(places, np.int32), np.empty(places, np.int32)
        self._key = np.empty(places, np.int64)
        self.finals = _Sparse([column.spec for column in columns.obs], places)
        self.states = _Sparse([column.spec for column in columns.state], places)
        self._depths, self._shapes = spec.depths, [leaf.shape for leaf in tree.leaves(spec.obs)]
        self._obs = tree.flatten(spec.frame)[1].builder()
        self._values = tree.flatten((groups.spec.act, groups.spec.info, groups.spec.extras))[1].builder()

    def add(self, worker: int, lanes: Array | None, start: int, stop: int) -> Array:
        """Loads those steps of some of a worker's lanes, or of all. Returns each lane's place for `start`."""
        source, depth = self._groups.spec, self._spec.depth
        chosen: Any = slice(None) if lanes is None else lanes
        lanes = np.arange(source.envs) if lanes is None else lanes
        width, base = depth + stop - start, self._used
        self._used += len(lanes) * width
        first = base + np.arange(len(lanes)) * width + depth - 1

        def runs(array: Array) -> Array:
            return array[base : self._used].reshape(len(lanes), width, *array.shape[1:])

        def put(array: Array, t: int, values: Array) -> None:
            at = t - start + depth - 1
            opaque(runs(array)[:, at : at + values.shape[1]], 2)[...] = opaque(values, 2)[chosen]

        # The frame seen at step t is in row t - 1, or in the opening of a part that begins at t.
        opening = self._groups.opening(worker, start) if depth <= source.depth else None
        earliest = start if opening is not None else max(0, start - depth)
        if opening is not None:
            for frames, opened in zip(self.frames, opening, strict=True):
                put(frames, start - depth + 1, opened[:, -depth:])
        elif start < depth:
            for frames, opened in zip(self.frames, self._groups.opening(worker, 0) or (), strict=True):
                put(frames, 0, opened[:, -1:])
        for group in self._groups.between(worker, earliest, stop):
            rows = _rows(group, earliest, stop)
            for frames, seen in zip(self.frames, group.seen_next, strict=True):
                put(frames, group.start + rows.start + 1, seen[:, rows])
            if group.stop > start:
                rows = _rows(group, start, stop)
                t = group.start + rows.start
                mine: list[Array] = [self.flags, self.age, self.version, self.reward, *self.values]
                theirs = (group.flags, group.age, group.version, group.reward, *group.values)
                for array, values in zip(mine, theirs, strict=True):
                    put(array, t, values[:, rows])
                self._add_sparse(group, rows, lanes, first + t - start)

        seq, within = np.divmod(np.arange(start, stop), source.unroll)
        keys = (worker << WORKER_SHIFT) + seq * source.chunk_steps + within
        np.add(keys, lanes[:, None] * source.unroll, out=runs(self._key)[:, depth - 1 : -1])
        last = first + stop - start - 1
        self.age[last + 1] = np.where(self.flags[last], 0, self.age[last] + 1)
        self.flags[last] |= _LAST
        return first

    def _add_sparse(self, group: Group, rows: slice, lanes: Array, first: Array) -> None:
        lane, t = np.nonzero(group.flags[lanes, rows] != 0)
        ranks = group.end_rank[lanes[lane], t + rows.start]
        self.finals.put(first[lane] + t, [final.take(ranks, axis=0) for final in group.finals])
        if group.states:
            period = self._groups.spec.state_period or 1
            t = np.arange(-group.start % period, group.stop - group.start, period)
            wanted = np.flatnonzero((t >= rows.start) & (t < rows.stop))
            places = (first[:, None] + t[wanted] - rows.start).reshape(-1)
            states = [s[lanes[:, None], wanted].reshape(len(places), *s.shape[2:]) for s in group.states]
            self.states.put(places, states)

    def seen(self, places: Array) -> Tree:
        """What the action at each place saw."""
        return self._stacks(places, ahead=0)

    def result(self, places: Array) -> Tree:
        """What the action at each place led to: at an end, the episode's last observation."""
        return self._stacks(places, ahead=1)

    def others(self, places: Array) -> tuple[Tree, Tree, Tree]:
        """Each place's act, info and extras."""
        act, info, extras = self._values(values.take(places, axis=0) for values in self.values)
        return act, info, extras

    def transitions(self, places: Array, n_step: int, gamma: float) -> Transition:
        """A window is cut short at its episode's end, and at its run's."""
        last, flags = places, self.flags.take(places)
        reward, discount = self.reward.take(places), np.full(places.shape, gamma)
        if n_step > 1:
            reward = reward.astype(np.float64)
            for _ in range(n_step - 1):
                if not (is_open := flags == 0).any():
                    break
                last = last + is_open
                flags = self.flags.take(last)
                with np.errstate(all="ignore"):
                    reward = np.where(is_open, reward + discount * self.reward.take(last), reward)
                discount = np.where(is_open, discount * gamma, discount)
        terminated = flags & TERMINATED != 0
        act, info, extras = self.others(places)
        return Transition(
            obs=self.seen(places),
            act=act,
            reward=reward.astype(np.float32, copy=False),
            next_obs=self.result(last),
            is_terminated=terminated,
            is_truncated=flags & TRUNCATED != 0,
            discount=np.where(terminated, 0, discount).astype(np.float32),
            info=info,
            extras=extras,
            policy_version=self.version.take(places),
            key=self._key.take(places).view(np.uint32).reshape(*places.shape, 2),
            weight=np.ones(places.shape, np.float32),
        )

    def _stacks(self, places: Array, ahead: int) -> Tree:
        flat = places.reshape(-1)
        age = self.age.take(flat) + ahead
        ends = np.flatnonzero(self.flags.take(flat) & ENDED) if ahead else flat[:0]
        leaves = []
        for index, (frames, depth) in enumerate(zip(self.frames, self._depths, strict=True)):
            stacks = _windows(frames, flat + (ahead + 1 - depth), depth)
            stacks[ends, -1] = self.finals.take(index, flat[ends])
            young = np.flatnonzero(age < depth - 1)
            for slot in range(depth - 1 if len(young) else 0):
                rows = young[age[young] < depth - 1 - slot]
                repeats = self._spec.padding == "repeat"
                stacks[rows, slot] = stacks[rows, depth - 1 - age[rows]] if repeats else 0
            leaves.append(stacks.reshape(*places.shape, *self._shapes[index]))
        return self._obs(iter(leaves))


def _rows(group: Group, start: int, stop: int) -> slice:
    return slice(max(start, group.start) - group.start, min(stop, group.stop) - group.start)


def _windows(frames: Array, firsts: Array, depth: int) -> Array:
    """`[len(firsts), depth, ...]`. A stack's frames are neighbours, so each stack is one copy."""
    shape, nbytes = (len(firsts), depth, *frames.shape[1:]), frames[:1].nbytes
    if not nbytes:
        return np.empty(shape, frames.dtype)
    whole, raw = np.dtype((np.void, depth * nbytes)), frames.reshape(-1).view(np.uint8)
    overlapping: Array = np.ndarray((len(frames) - depth + 1,), whole, raw.data, strides=(nbytes,))
    stacks: Array = overlapping[firsts].view(frames.dtype).reshape(shape)
    return stacks
