"""Episodes from outside, checked against one spec and made into its leaves.

Each episode is copied as it comes, and its lengths are checked. Its values are checked together with those of
its neighbours, since a NumPy call costs more than a short episode's data. If that fails they are checked one
by one, which names the fault.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stepstream.support.logs import log
from stepstream_proto import tree
from stepstream_proto.codec import Array
from stepstream_proto.layout import TRUNCATED
from stepstream_proto.spaces import Box, Dict, Discrete, Space, Tuple, parts
from stepstream_proto.spec import ArraySpec, Spec, reward_spec
from stepstream_proto.tensors import to_numpy
from stepstream_proto.tree import Path, Tree

_FLAGS = "is_terminated", "is_truncated"
_REQUIRED = "obs", "act", "reward", *_FLAGS
_TREES = "obs", "act", "info", "extras"
_FIELDS: list[tuple[str, Path]] = [
    (name, (name,)) for name in (*_REQUIRED, "info", "extras", "policy_version")
]
"""Each field's name and path."""
_REWARD: Path = ("reward",)
_VERSION: Path = ("policy_version",)
_NBYTES = operator.attrgetter("nbytes")
_HELD_BYTES, _HELD_S = 1 << 19, 0.1
"""Episodes are checked once this much is held, or the oldest has waited this long."""


Arrays = dict[Path, Array]
"""An episode's leaves, by paths that begin with their field's name."""


class Checked(NamedTuple):
    """E whole episodes, of T steps in all, end to end. Arrays are `[T, ...]` unless noted."""

    lengths: Array
    """`int64[E]`: each episode's steps."""
    first: list[Array]
    """`[E, ...]`: the leaves of each episode's first frame."""
    obs: list[Array]
    """The leaves of the frame that each step led to."""
    values: list[Array]
    """The leaves of (act, info, extras)."""
    reward: Array
    flags: Array
    """uint8: TERMINATED and TRUNCATED, as in a chunk."""
    policy_version: Array


class EpisodeChecker:
    """Holds episodes to a service's `spec`, or else to the form of the first, which then decides `spec`.

    A service's observations and float actions need its very dtypes. An entry of `info` or `extras` that an
    episode lacks is zero there, one that the service does not store is left out, and any other may have no
    NaN. Threads may share a checker that has a spec.
    """

    def __init__(self, action_space: Space | None, spec: Spec | None = None) -> None:
        self._space, self.spec, self._is_service = action_space, spec, spec is not None
        self._owner = "the service" if spec else "episode 0"
        self._warned: set[Path] = set()

    def checked(self, episodes: Iterable[object]) -> Iterator[Checked]:
        """Copies of the episodes, a few at a time. An error comes only after all the episodes before it.

        Raises:
            ValueError: for a bad episode, by its index and field.
        """
        is_one = isinstance(episodes, Mapping | str) or hasattr(episodes, "is_terminated")
        if is_one or not isinstance(episodes, Iterable):
            raise ValueError(
                f"episodes is a {type(episodes).__name__}; give a list or a generator of episodes"
            )
        return (each for held in self._copies(episodes) for each in self._check_all(held))

    def _copies(self, episodes: Iterable[object]) -> Iterator[dict[int, Arrays]]:
        """Copies by index, a few at a time. Episode 0 is alone, so its faults show at once."""
        held: dict[int, Arrays] = {}
        nbytes, due = 0, 0.0
        try:
            for index, episode in enumerate(episodes):
                try:
                    arrays = _copy(episode)
                    self.spec = self.spec or _spec_of(episode, arrays[_REWARD], self._space)
                except ValueError as error:
                    raise ValueError(f"episode {index}: {error}") from None
                held[index] = arrays
                nbytes += sum(map(_NBYTES, arrays.values()))
                if nbytes >= _HELD_BYTES or time.monotonic() >= due:
                    full, held, nbytes = held, {}, 0
                    yield full
                    due = time.monotonic() + _HELD_S
        finally:  # also if the episodes' source fails; nothing is held when this generator is closed
            if held:
                yield held

    def _check_all(self, held: dict[int, Arrays]) -> Iterator[Checked]:
        """The episodes together, or one by one if any is bad, or if their leaves, shapes or dtypes differ."""
        try:
            yield self._check(list(held.values()))
        except (ValueError, KeyError, TypeError) as error:
            if len(held) == 1:
                raise ValueError(f"episode {min(held)}: {error}") from None
            for index, episode in held.items():
                yield from self._check_all({index: episode})

    def _check(self, held: list[Arrays]) -> Checked:
        """Lays episodes end to end, and checks their values. Its messages are right for a single one."""
        assert self.spec is not None
        lengths, arrays = np.array([len(each[_REWARD]) for each in held]), _joined(held)
        stops = lengths.cumsum()
        if self._is_service:
            self._fit_to_service(arrays, stops[-1])
        for path, array in arrays.items():
            may_have_nans = array.dtype.kind not in "biu" and (self._is_service or path[0] in _REQUIRED)
            if may_have_nans and (nans := np.isnan(array)).any():
                raise ValueError(f"{_label(path)} has a NaN at step {np.argwhere(nans)[0, 0]}")
        reward, flags = _rewards(arrays[_REWARD], self.spec.reward, self._owner), _flags(arrays, stops)
        leaves = {path: self._cast(path, arrays) for path in self._wanted | arrays if path[0] in _TREES}
        _check_actions(self.spec.action_space, [leaves[path] for path in leaves if path[0] == "act"])
        versions = arrays.get(_VERSION, np.zeros(len(flags), np.int32))
        if versions.ndim != 1 or versions.dtype.kind not in "iu" or (abs(versions) >= 2**31).any():
            raise ValueError("policy_version must be an int32, or one for each step")
        frames = [leaves.pop(path) for path in self._wanted if path[0] == "obs"]
        opens = stops - lengths + np.arange(len(lengths))
        results = np.delete(np.arange(len(flags) + len(lengths)), opens)
        first, obs = ([leaf.take(rows, axis=0) for leaf in frames] for rows in (opens, results))
        return Checked(lengths, first, obs, list(leaves.values()), reward, flags, versions.astype(np.int32))

    def _fit_to_service(self, arrays: Arrays, steps: int) -> None:
        """Drops the `info` and `extras` that the service does not store, and adds zeros for those lacking."""
        dropped = [path for path in arrays if path[0] in ("info", "extras") and path not in self._wanted]
        for path in dropped:
            del arrays[path]
        for path, spec in self._wanted.items():
            if path not in arrays and path[0] not in _REQUIRED:
                arrays[path] = np.zeros((steps, *spec.shape), spec.dtype)
                others = ", ".join(_label(other) for other in dropped if other[0] == path[0])
                if others and path not in self._warned:  # it may be misnamed
                    self._warned.add(path)
                    log.warning(
                        "an added episode lacks %s, so that is zero, and has %s, which the service does not "
                        "store",
                        _label(path),
                        others,
                    )

    def _cast(self, path: Path, arrays: Arrays) -> Array:
        """The leaf at `path`, in the spec's dtype. Raises ValueError unless it fits the spec."""
        leaf, spec, fix = arrays.get(path), self._wanted.get(path), ""
        if leaf is not None and spec is not None and leaf.shape[1:] == spec.shape:
            with np.errstate(all="ignore"):
                cast = leaf.astype(spec.dtype, copy=False)
            if cast is leaf or self._may_cast(path[0], leaf, cast):
                return cast
            fix = f"; cast it to {spec.dtype}"
        own = "absent" if leaf is None else ArraySpec(leaf.shape[1:], leaf.dtype)
        raise ValueError(f"{_label(path)} is {own}, but {spec or 'absent'} in {self._owner}{fix}")

    def _may_cast(self, name: str, leaf: Array, cast: Array) -> bool:
        kinds = {leaf.dtype.kind, cast.dtype.kind}
        if self._is_service and (name == "obs" or (name == "act" and not kinds <= {"i", "u"})):
            return False
        is_rounded = self._is_service and kinds == {"f"}
        return is_rounded or np.array_equal(cast, leaf, equal_nan=leaf.dtype.kind == "f")

    @functools.cached_property
    def _wanted(self) -> dict[Path, ArraySpec]:
        """The leaves of obs, act, info and extras, in that order."""
        assert self.spec is not None
        fields = zip(_TREES, (self.spec.frame, self.spec.act, self.spec.info, self.spec.extras), strict=True)
        return {(name, *path): leaf for name, own in fields for path, leaf in tree.items(own)}


def _spec_of(episode: object, reward: Array, space: Space | None) -> Spec:
    """The Spec of a dataset of such episodes. Without a `space`, any action of that form is in it."""
    frame, act, info, extras = (_specs(_getter(episode)(name), name) for name in _TREES)
    space = space or widest_space(act)
    given, allowed = (
        [(path, leaf.shape, leaf.dtype.kind == "f") for path, leaf in tree.items(each)]
        for each in (act, parts(space))
    )
    if given != allowed:
        raise ValueError(f"act is {act} a step, which is not in {space}")
    return Spec(frame, act, info, extras, None, space, envs=1, unroll=1, reward=reward_spec(reward.shape[1:]))


def _specs(field: Tree, name: str) -> Tree:
    """An episode's field, with the spec of one step in place of each leaf."""
    leaves: Arrays = {}
    structure = tree.flatten(_copy_tree({} if field is None else field, (name,), leaves))[1]
    if not leaves and name in _REQUIRED:
        raise ValueError(f"{name} holds no array")
    return structure.unflatten(
        ArraySpec(leaf.shape[1:], _numbers(leaf, path).dtype) for path, leaf in leaves.items()
    )


def _getter(episode: object) -> Callable[[str], Tree]:
    """Gives its fields by name, and None for any that it lacks."""
    if type(episode) is not dict and not isinstance(episode, Mapping):
        return lambda name: getattr(episode, name, None)
    if "infos" in episode and "info" not in episode:
        raise ValueError("it has infos, which would not be stored; name them info")
    return episode.get


def _copy(episode: object) -> Arrays:
    """A copy of its leaves, each of the right length. For a short episode, this is most of the cost."""
    arrays: Arrays = {}
    field = _getter(episode)
    for name, path in _FIELDS:
        if type(node := field(name)) is np.ndarray:
            arrays[path] = node.copy()
        elif node is not None:
            _copy_tree(node, path, arrays)
        elif name in _REQUIRED:
            raise ValueError(
                f"it has no {name}; an episode is a dict or an object with {', '.join(_REQUIRED)}"
            )
    if (reward := arrays[_REWARD]).ndim not in (1, 2) or not reward.size:
        raise ValueError(
            f"reward has the shape {reward.shape}; it needs an entry for each step, of one or more"
        )
    steps = len(reward)
    if _VERSION in arrays and not arrays[_VERSION].ndim:
        arrays[_VERSION] = arrays[_VERSION].repeat(steps)
    for path, array in arrays.items():
        length = steps + 1 if path[0] == "obs" else steps
        if not array.ndim or len(array) != length:
            rule = (
                "as many as reward has"
                if length == steps
                else "one more than reward has, for the final observation"
            )
            raise ValueError(f"{_label(path)} has the shape {array.shape}; it needs {length} entries, {rule}")
    return arrays


def _copy_tree(node: Tree, path: Path, arrays: Arrays) -> Tree:
    """A copy of the node, whose leaves it also adds to `arrays`. A list is an array, as it is in NumPy."""
    is_array = type(node) is np.ndarray
    if not is_array and path[0] in _TREES and isinstance(node, Mapping):
        if len(set(map(type, node))) > 1:
            raise ValueError(f"{_label(path)} has keys of several types; make them all text")
        return {key: _copy_tree(node[key], (*path, str(key)), arrays) for key in sorted(node)}
    if not is_array and path[0] in _TREES and (node is None or isinstance(node, tuple)):
        children = (tree.children(node) or {}).items()
        return tree.maker(node)([_copy_tree(child, (*path, str(key)), arrays) for key, child in children])
    arrays[path] = (node if is_array else _numbers(node, path)).copy()
    return arrays[path]


def _joined(held: list[Arrays]) -> Arrays:
    """The episodes end to end. Their leaves, shapes and dtypes must be the same."""
    joined = held[0]
    if len(held) > 1:
        paths = max(held, key=len)
        joined = {path: np.concatenate([each[path] for each in held], casting="no") for path in paths}
    return {path: _numbers(array, path) for path, array in joined.items()}


def _numbers(leaf: object, path: Path) -> Array:
    """The leaf as an array of real numbers or flags, in native byte order."""
    with contextlib.suppress(ValueError):
        if np.can_cast((array := to_numpy(leaf)).dtype, np.float64):
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    raise ValueError(f"{_label(path)} is not an array of real numbers or flags with one shape for all steps")


def _check_actions(space: Space, leaves: list[Array]) -> None:
    """Refuses whole numbers outside the space. A policy's unclipped noise may well leave a Box of floats."""
    for (path, part), actions in zip(tree.items(parts(space)), leaves, strict=True):
        low, high = (0, part.n - 1) if isinstance(part, Discrete) else (part.low, part.high)
        if actions.dtype.kind in "iu" and (outside := actions[(actions < low) | (actions > high)]).size:
            raise ValueError(f"{_label(('act', *path))} has {outside[0]}, which is not in {part}")


def _rewards(reward: Array, spec: ArraySpec, owner: str) -> Array:
    if (own := reward_spec(reward.shape[1:])) != spec:
        raise ValueError(f"reward is {own} a step, but {spec} in {owner}")
    if (large := reward[np.isfinite(reward) & (np.abs(reward) > np.finfo(np.float32).max)]).size:
        raise ValueError(f"reward has {large[0]}, which is too large for float32")
    return reward.astype(np.float32, copy=False).reshape(len(reward), *spec.shape)


def _flags(arrays: Arrays, stops: Array) -> Array:
    """Both flags as a chunk has them. Episodes end just before `stops`."""
    for name in _FLAGS:
        own = arrays[name,]
        if own.ndim != 1 or ((own != 0) & (own != 1)).any():
            raise ValueError(
                f"{name} must have a 0 or 1 for each of the {len(own)} steps; it is {ArraySpec.of(own)}"
            )
        if np.count_nonzero(own) > np.count_nonzero(own[stops - 1]):
            raise ValueError(
                f"{name} is set at step {own.argmax()} of {len(own)}; only an episode's last step ends it"
            )
    terminated, truncated = (arrays[name,].astype(np.uint8) for name in _FLAGS)
    flags: Array = terminated | truncated * TRUNCATED
    if not flags[stops - 1].all():
        raise ValueError(
            "neither is_terminated nor is_truncated is set at its last step; if it was cut short, "
            "set is_truncated"
        )
    return flags


def widest_space(specs: Tree) -> Space:
    """The space of all that a tree of ArraySpecs can hold."""
    if not isinstance(specs, ArraySpec):
        members = {key: widest_space(child) for key, child in (tree.children(specs) or {}).items()}
        return Tuple(members.values()) if type(specs) is tuple else Dict(members)
    if specs.dtype.kind in "iu":
        return Box(np.iinfo(specs.dtype).min, np.iinfo(specs.dtype).max, specs.shape, specs.dtype)
    low, high = (0, 1) if specs.dtype.kind == "b" else (-np.inf, np.inf)
    return Box(low, high, specs.shape, specs.dtype)


def _label(path: Path) -> str:
    return ".".join(path)
