"""From what a host environment returns to the leaves of a chunk.

Every value is copied at once, since an environment may write its next one into the same buffer.
"""

from __future__ import annotations

import functools
import logging
import operator
import reprlib
from collections.abc import Callable, Container, Iterator, Mapping

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from stepstream_proto import tree
from stepstream_proto.builder import Leaves, Results
from stepstream_proto.codec import Array
from stepstream_proto.last_info import LATE, MAX_NUMBERS, SCORE, blank, late_text, small_entries
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import JobError

Keys = tuple[str | int, ...]
NUMERIC = "biuf"
"""The kinds of dtype that are stored."""
_HOLDS = {bool: "biuf", int: "iuf", float: "f"}
"""The kinds of dtype that take a Python number unchanged, or raise."""
_EXACT = 2**53
_NO_ROOM = np.empty(0, np.uint8)

log = logging.getLogger("stepstream")


class Fields:
    """The values that are kept of an environment's step. `convert` is applied to each observation first.

    `is_named`: the user chose the entries of `info`, so one that no longer fits its column is an error.
    """

    def __init__(self, spec: Spec, convert: Callable[[Tree], Tree] | None, *, is_named: bool) -> None:
        self._frame, self._info = list(keyed(spec.frame)), list(keyed(spec.info))
        self._end_info, self._reward, self._convert = list(keyed(spec.end_info)), spec.reward, convert
        self.plain = spec.frame if convert is None and isinstance(spec.frame, ArraySpec) else None
        """An observation's spec, if it is one array that is stored as it comes."""
        self.converts = convert is not None
        self.has_agents = bool(spec.agents)
        self.has_info = bool(self._info)
        self._step_keys = {keys for keys, _ in self._info} - {keys for keys, _ in self._end_info}
        self._is_named, self._misfits = is_named, set[Keys]()
        self._late_paths: set[Keys] = set()
        """Of all that it has put in LATE, which is bounded since an environment may make up names."""
        self._has_warned = False

    def frames(self, lanes: int) -> list[Array]:
        """Room for one frame of each lane."""
        return [np.empty((lanes, *spec.shape), spec.dtype) for _, spec in self._frame]

    def end_info(self, lanes: int) -> Leaves:
        """Room for each lane's last `info`. One serves every step, since an end overwrites its whole row."""
        return [np.zeros((lanes, *spec.shape), spec.dtype) for _, spec in self._end_info]

    def results(self, lanes: int, end_info: Leaves) -> Results:
        """Room for one step. An entry of `info` that the step lacks stays 0."""
        info = [np.zeros((lanes, *spec.shape), spec.dtype) for _, spec in self._info]
        reward, flags = np.empty((lanes, *self._reward.shape)), np.zeros((2, lanes), bool)
        return Results(self.frames(lanes), reward, flags[0], flags[1], info, end_info)

    def own_frames(self, obs: Tree) -> Leaves:
        """A NativeVector's observations, which are new at each step, and so need no copy."""
        return [np.asarray(entry(obs, keys), spec.dtype) for keys, spec in self._frame]

    def own_info(self, infos: Tree, lanes: int) -> tuple[Leaves, Leaves]:
        """Likewise its `info`, as a step's and as an episode's last."""

        def column(keys: Keys, spec: ArraySpec) -> Array:
            value = _lookup(infos, keys)  # None for an entry that only a checkpoint has
            return np.full((lanes, *spec.shape), blank(spec.dtype)) if value is None else value

        return [column(*each) for each in self._info], [column(*each) for each in self._end_info]

    def put_frame(self, frame: Leaves, lane: int, obs: Tree) -> None:
        obs = obs if self._convert is None else self._convert(obs)
        for leaf, (keys, spec) in zip(frame, self._frame, strict=True):
            if not _store(leaf, lane, value := entry(obs, keys), spec):
                raise _changed("obs", keys, value, spec)

    def rewards(self, given: ArrayLike, lanes: tuple[int, ...] = ()) -> Array:
        """One lane's reward, or that many lanes', in the stored shape. It is never broadcast."""
        array, shape = np.asarray(given), lanes + self._reward.shape
        if not _has_shape(array, shape) or array.dtype.kind not in NUMERIC:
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

    def put_info(self, results: Results, at: int | slice, info: Tree) -> None:
        """Takes one lane's `info`, or a VectorEnv's for all lanes."""
        for leaf, (keys, spec) in zip(results.info, self._info, strict=True):
            if (value := _lookup(info, keys)) is not None and not _store(leaf, at, value, spec):
                self._put_misfit(leaf, at, keys, value, spec)

    def _put_misfit(self, leaf: Array, at: int | slice, keys: Keys, value: Tree, spec: ArraySpec) -> None:
        """Takes a value that its column cannot hold as it is: a blank stands for it, after one warning."""
        if isinstance(at, slice) and getattr(value, "shape", ())[:1] == (len(leaf),):
            for lane, own in enumerate(value):
                if not _store(leaf, lane, np.zeros(spec.shape, spec.dtype) if own is None else own, spec):
                    self._put_misfit(leaf, lane, keys, own, spec)
            return
        if self._is_named:
            raise _changed("info", keys, value, spec, ", or leave it out of env.info")
        leaf[at] = blank(spec.dtype)
        if keys not in self._misfits:
            self._misfits.add(keys)
            error = _changed("info", keys, value, spec, ", or list only the others in env.info")
            log.warning("%s. Until then, such steps store %s for it", error, blank(spec.dtype))

    def put_end_info(self, results: Results, lane: int, info: Tree) -> None:
        """Takes an episode's last `info`. An entry that no column holds goes into LATE."""
        info = info if self._end_info and isinstance(info, Mapping) else {}
        stored, late = self._step_keys, _NO_ROOM
        for leaf, (keys, spec) in zip(results.end_info, self._end_info, strict=True):
            if keys == (LATE,):
                late = leaf[lane]
                late[:] = 0
            elif (value := _lookup(info, keys)) is not None and _store(leaf, lane, value, spec):
                stored = stored | {keys}
            else:
                leaf[lane] = blank(spec.dtype)
        if rest := {name: value for name, value in info.items() if (name,) not in stored and name != SCORE}:
            self._put_late(late, small_entries(numbers(rest, within=(id(info),))), stored)

    def _put_late(self, room: Array, entries: dict[str, Tree], stored: set[Keys]) -> None:
        text = b""
        for name, value in entries.items():
            if (paths := {keys for keys, _ in keyed(value, (name,))}) <= stored:
                continue
            more = late_text(name, value)
            if len(text + more) <= len(room) and len(self._late_paths | paths) <= MAX_NUMBERS:
                text += more
                self._late_paths |= paths
            elif not self._has_warned:
                self._has_warned = True
                log.warning(
                    "episodes have no room for info[%r], which the first step lacked or had in another form; "
                    "give it from the first step on, or name it in env.info, in a new run",
                    name,
                )
        room[: len(text)] = np.frombuffer(text, np.uint8)


def numbers(
    info: Mapping[Tree, Tree], named: Container[str] = (), within: tuple[int, ...] = ()
) -> dict[str, Tree]:
    """The entries that are numbers, as arrays. A list often changes its length, so it must be `named`.

    A plain integer becomes a float64, since a sum that starts as 0 may go on to 0.5. A dict that
    contains itself is read once: `within` has the ids of those around this one.
    """
    found: dict[str, Tree] = {}
    within += (id(info),)
    for name, value in info.items():
        if not isinstance(name, str) or id(value) in within:
            continue
        if isinstance(value, Mapping):
            found |= {name: inner} if (inner := numbers(value, within=within)) else {}
        elif isinstance(value, int | float | np.generic | np.ndarray) or (
            name in named and isinstance(value, list | tuple)
        ):
            array = np.asarray(value)
            is_plain = array.dtype == np.int64 and not isinstance(value, np.ndarray) and _is_exact(array)
            found |= {name: array.astype(float) if is_plain else array} if array.dtype.kind in NUMERIC else {}
    return found


def _store(leaf: Array, at: int | slice, value: Tree, spec: ArraySpec) -> bool:
    """Writes one lane's value, or several lanes'. Returns False if it would be broadcast, cut or wrapped."""
    kinds, shape = _HOLDS.get(type(value), ""), spec.shape if isinstance(at, int) else leaf.shape
    try:
        if spec.dtype.kind in kinds and not shape and (type(value) is not int or abs(value) <= _EXACT):
            leaf[at] = value
            return True
        array = np.asarray(value)
        if not _has_shape(array, shape) or array.dtype.kind in "USc":
            return False
        leaf[at] = array = array.reshape(shape)
    except (TypeError, ValueError, OverflowError):
        return False
    if spec.dtype.kind == "f" and array.dtype.kind in NUMERIC:
        return array.dtype.kind == "f" or _is_exact(array)
    return array.dtype == spec.dtype or np.array_equal(leaf[at], array)


def _has_shape(array: Array, shape: tuple[int, ...]) -> bool:
    """Axes of length 1 do not count, so a number and an array of one are the same."""
    return array.shape == shape or array.squeeze().shape == tuple(n for n in shape if n != 1)


def _is_exact(integers: Array) -> bool:
    """Whether a float64 holds each of them."""
    return not integers.size or -_EXACT <= int(integers.min()) <= int(integers.max()) <= _EXACT


def _lookup(info: Tree, keys: Keys) -> Tree:
    try:
        return entry(info, keys)
    except (KeyError, TypeError, IndexError):
        return None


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
