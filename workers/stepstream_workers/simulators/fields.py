"""From what a host environment returns to the leaves of a chunk.

Every value is copied at once, since an environment may write its next one into the same buffer.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from stepstream_proto import tree
from stepstream_proto.builder import Leaves, Results
from stepstream_proto.codec import Array
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import JobError

Keys = tuple[str | int, ...]
NUMERIC = "biuf"
"""The kinds of dtype that are stored."""
_HOLDS = {bool: "biuf", int: "iuf", float: "f"}
"""The kinds of dtype that take a Python number unchanged, or raise."""


class Fields:
    """The values that are kept of an environment's step. `convert` is applied to each observation first."""

    def __init__(self, spec: Spec, convert: Callable[[Tree], Tree] | None) -> None:
        self._frame, self._info = list(keyed(spec.frame)), list(keyed(spec.info))
        self._end_info, self._reward, self._convert = list(keyed(spec.end_info)), spec.reward, convert
        self.plain = spec.frame if convert is None and isinstance(spec.frame, ArraySpec) else None
        """An observation's spec, if it is one array that is stored as it comes."""
        self.has_agents = bool(spec.agents)
        self.has_info = bool(self._info)

    def frames(self, lanes: int) -> list[Array]:
        """Room for one frame of each lane."""
        return [np.empty((lanes, *spec.shape), spec.dtype) for _, spec in self._frame]

    def results(self, lanes: int) -> Results:
        """Room for one step. An entry of `info` that the step lacks stays 0."""
        info, end_info = (
            [np.zeros((lanes, *spec.shape), spec.dtype) for _, spec in each]
            for each in (self._info, self._end_info)
        )
        reward, flags = np.empty((lanes, *self._reward.shape)), np.zeros((2, lanes), bool)
        return Results(self.frames(lanes), reward, flags[0], flags[1], info, end_info)

    def put_frame(self, frame: Leaves, lane: int, obs: Tree) -> None:
        obs = obs if self._convert is None else self._convert(obs)
        for leaf, (keys, spec) in zip(frame, self._frame, strict=True):
            if not _store(leaf, lane, value := entry(obs, keys), spec):
                raise _changed("obs", keys, value, spec)

    def rewards(self, given: ArrayLike, lanes: tuple[int, ...] = ()) -> Array:
        """One lane's reward, or that many lanes', in the stored shape. It is never broadcast."""
        array, shape = np.asarray(given), lanes + self._reward.shape
        if array.squeeze().shape != tuple(n for n in shape if n != 1) or array.dtype.kind not in NUMERIC:
            raise _changed("the reward", (), given, self._reward)
        return array.reshape(shape)

    def put_frames(self, frame: Leaves, space: gymnasium.Space, obs: Tree, lanes: Array | None) -> None:
        """Takes those lanes, or all, of a VectorEnv's observations, whose batched space is `space`."""
        if self._convert is None:
            for leaf, (keys, spec) in zip(frame, self._frame, strict=True):
                batch = np.asarray(entry(obs, keys))
                if not _store(leaf, slice(None), batch if lanes is None else batch[lanes], spec):
                    raise _changed("a lane's obs", keys, batch[0], spec)
            return
        each = list(gymnasium.vector.utils.iterate(space, obs))
        for row, lane in enumerate(range(len(each)) if lanes is None else lanes):
            self.put_frame(frame, row, each[lane])

    def put_info(self, results: Results, lane: int, info: Tree) -> None:
        self._put(results.info, self._info, lane, info)

    def put_end_info(self, results: Results, lane: int, info: Tree) -> None:
        """Takes an episode's last `info`. An entry that has changed its form is 0."""
        for leaf, (keys, spec) in zip(results.end_info, self._end_info, strict=True):
            with contextlib.suppress(KeyError, TypeError):
                if not _store(leaf, lane, entry(info, keys), spec):
                    leaf[lane] = 0

    def put_infos(self, results: Results, infos: Tree) -> None:
        """Takes a VectorEnv's `info`, in which each entry has a row for each lane; or a list, by lane."""
        for lanes, info in enumerate(infos) if isinstance(infos, list) else [(slice(None), infos)]:
            self._put(results.info, self._info, lanes, info)

    def _put(self, leaves: Leaves, specs: list[tuple[Keys, ArraySpec]], at: int | slice, info: Tree) -> None:
        for leaf, (keys, spec) in zip(leaves, specs, strict=True):
            try:
                value = entry(info, keys)
            except (KeyError, TypeError):
                continue
            if not _store(leaf, at, value, spec):
                raise _changed("info", keys, value, spec, ", or leave it out of env.info")


def _store(leaf: Array, at: int | slice, value: Tree, spec: ArraySpec) -> bool:
    """Writes one lane's value, or several lanes'. Returns False if it would be broadcast, cut or wrapped."""
    kinds = _HOLDS.get(type(value))
    try:
        if kinds is not None and spec.dtype.kind in kinds and not spec.shape:
            leaf[at] = value
            return True
        array = np.asarray(value)
        if array.shape != (spec.shape if isinstance(at, int) else leaf.shape) or array.dtype.kind in "USc":
            return False
        leaf[at] = array
    except (TypeError, ValueError, OverflowError):
        return False
    is_rounded = spec.dtype.kind == "f" and array.dtype.kind != "O"
    return array.dtype == spec.dtype or is_rounded or np.array_equal(leaf[at], array)


def _changed(name: str, keys: Keys, value: Tree, spec: ArraySpec, other_fix: str = "") -> JobError:
    return JobError(
        f"{name}{''.join(f'[{key!r}]' for key in keys)} is {reprlib.repr(value)}, but at first it was "
        f"{spec}; keep its type and shape the same{other_fix}"
    )


def entry(values: Tree, keys: Keys) -> Tree:
    """`values[keys[0]][keys[1]]...`"""
    return functools.reduce(operator.getitem, keys, values)


def keyed(values: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, Tree]]:
    """Each leaf, in the tree's order, with the keys and indices that lead to it."""
    if (children := tree.children(values)) is None:
        yield keys, values
        return
    for index, (key, child) in enumerate(children.items()):
        yield from keyed(child, (*keys, key if isinstance(values, dict) else index))


def lane_info(infos: Mapping[str, Tree] | list[Tree], lane: int) -> dict[str, Tree]:
    """One lane's `info`, from a VectorEnv's. There, `_name` marks the lanes that have the entry `name`."""
    if isinstance(infos, list):
        return dict(infos[lane])
    found = {}
    for name, value in infos.items():
        is_mask = isinstance(name, str) and name.startswith("_") and name[1:] in infos
        if is_mask or (f"_{name}" in infos and not infos[f"_{name}"][lane]):
            continue
        if isinstance(value, Mapping):
            found[name] = lane_info(value, lane)
        elif getattr(value, "shape", ()):
            found[name] = value[lane]
    return found


def own_actions(space: gymnasium.Space, actions: Tree) -> Tree:
    """A batch of actions in the environment's own dtypes. It is a copy, which the environment may change."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {name: own_actions(member, actions[name]) for name, member in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(own_actions(*pair) for pair in zip(space, actions, strict=True))
    own = actions.astype(space.dtype)
    if isinstance(space, gymnasium.spaces.Box) and own.dtype == np.float64 != actions.dtype:
        for bound in space.low, space.high:  # in 32 bits, a bound such as 0.1 lies outside the space
            with np.errstate(over="ignore"):
                np.copyto(own, bound, where=actions == bound.astype(actions.dtype))
    return own
