"""Episodes from outside, checked against each other and made into a dataset's leaves."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import Array, dtype_named
from stepstream_proto.layout import TRUNCATED
from stepstream_proto.spaces import Box, Dict, Discrete, Space, Tuple, parts
from stepstream_proto.spec import ArraySpec, Spec, reward_spec
from stepstream_proto.tensors import to_numpy
from stepstream_proto.tree import Path, Tree

_REQUIRED = "obs", "act", "reward", "is_terminated", "is_truncated"
_TREES = "obs", "act", "info", "extras"


class Checked(NamedTuple):
    """One episode of T steps. `obs` has T + 1 entries in each leaf, and the rest have T."""

    obs: list[Array]
    values: list[Array]
    """The leaves of (act, info, extras)."""
    reward: Array
    flags: Array
    """`uint8[T]`: TERMINATED and TRUNCATED, as in a chunk."""
    policy_version: Array


class EpisodeChecker:
    """Holds each episode to the form of the first, which decides `spec`."""

    def __init__(self, action_space: Space | None) -> None:
        self._space = action_space
        self.spec: Spec | None = None

    def check(self, index: int, episode: object) -> Checked:
        """A copy of the episode. Raises ValueError, naming the episode's index and the field."""
        try:
            return self._check(episode)
        except ValueError as error:
            raise ValueError(f"episode {index}: {error}") from None

    def _check(self, episode: object) -> Checked:
        fields = {name: _field(episode, name) for name in (*_REQUIRED, "info", "extras")}
        if isinstance(episode, Mapping) and "infos" in episode and "info" not in episode:
            raise ValueError("it has infos, which would not be stored; name them info")
        reward = _array(fields["reward"], "reward")
        if reward.ndim not in (1, 2) or not reward.size:
            raise ValueError(
                f"reward has the shape {reward.shape}; it needs an entry for each step, of one or more"
            )
        trees = {name: _arrays(fields[name], name, len(reward)) for name in _TREES}
        terminated, truncated = (_flags(fields[name], name, len(reward)) for name in _REQUIRED[3:])
        if not (terminated[-1] or truncated[-1]):
            raise ValueError(
                "neither is_terminated nor is_truncated is set at its last step; if it was cut short, "
                "set is_truncated"
            )
        spec = self.spec = self.spec or self._spec_of(trees, reward)
        if reward_spec(reward.shape[1:]) != spec.reward:
            raise ValueError(
                f"reward is {reward_spec(reward.shape[1:])} a step, but {spec.reward} in episode 0"
            )
        obs, act, info, extras = (_as_spec(trees[name], self._leaves[name], name) for name in _TREES)
        for (path, part), actions in zip(self._action_parts, act, strict=True):
            if actions.dtype.kind not in "iu":  # a policy's unclipped noise may well leave a Box
                continue
            low, high = (0, part.n - 1) if isinstance(part, Discrete) else (part.low, part.high)
            if (outside := actions[(actions < low) | (actions > high)]).size:
                raise ValueError(f"{_label('act', path)} has {outside[0]}, which is not in {part}")
        if (large := reward[np.isfinite(reward) & (np.abs(reward) > np.finfo(np.float32).max)]).size:
            raise ValueError(f"reward has {large[0]}, which is too large for float32")
        reward = _finite(reward.astype(np.float32).reshape(len(reward), *spec.reward.shape), "reward")
        flags = terminated | truncated * TRUNCATED
        return Checked(obs, [*act, *info, *extras], reward, flags, _versions(episode, len(reward)))

    def _spec_of(self, trees: dict[str, Tree], reward: Array) -> Spec:
        """The first episode's spec. It keeps the leaves of that, to check each episode against."""
        frame, act, info, extras = (
            tree.map_leaves(lambda leaf: ArraySpec(leaf.shape[1:], leaf.dtype), trees[name])
            for name in _TREES
        )
        for name, found in ("obs", frame), ("act", act):
            if not tree.leaves(found):
                raise ValueError(f"{name} holds no array")
        space = self._space or widest_space(act)
        shapes = [[(path, leaf.shape) for path, leaf in tree.items(each)] for each in (act, parts(space))]
        kinds = [[leaf.dtype.kind == "f" for leaf in tree.leaves(each)] for each in (act, parts(space))]
        if shapes[0] != shapes[1] or kinds[0] != kinds[1]:
            raise ValueError(f"act is {act} a step, which is not in {space}")
        self._leaves = {
            name: dict(tree.items(own)) for name, own in zip(_TREES, (frame, act, info, extras), strict=True)
        }
        self._action_parts = tree.items(parts(space))
        return Spec(
            frame, act, info, extras, None, space, envs=1, unroll=1, reward=reward_spec(reward.shape[1:])
        )


def _field(episode: object, name: str) -> Tree:
    value = episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)
    if value is None and name in _REQUIRED:
        raise ValueError(f"it has no {name}; an episode is a dict or an object with {', '.join(_REQUIRED)}")
    return {} if value is None else value


@functools.lru_cache
def _native(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """The numeric dtype in native byte order. NumPy takes longer to name one than to copy an array."""
    return dtype_named(dtype.name)


def _array(value: object, name: str) -> Array:
    try:
        array = np.array(to_numpy(value), order="C")
        if array.dtype.kind != "c":
            return array.astype(_native(array.dtype), copy=False)
    except ValueError:
        pass
    raise ValueError(f"{name} is not an array of real numbers or flags with one shape for all steps")


def _arrays(node: Tree, name: str, steps: int, path: Path = ()) -> Tree:
    """A list is an array, as it is in NumPy. Dicts and tuples keep their form."""
    if node is None or isinstance(node, Mapping | tuple):
        node = dict(node) if isinstance(node, Mapping) else node
        if isinstance(node, dict) and len(set(map(type, node))) > 1:
            raise ValueError(f"{_label(name, path)} has keys of several types; make them all text")
        found = tree.children(node) or {}
        return tree.maker(node)(
            [_arrays(child, name, steps, (*path, str(key))) for key, child in found.items()]
        )
    array, wanted = _array(node, _label(name, path)), steps + (name == "obs")
    if array.shape[:1] != (wanted,):
        rule = (
            "one more than reward has, for the final observation"
            if name == "obs"
            else "as many as reward has"
        )
        raise ValueError(
            f"{_label(name, path)} has the shape {array.shape}; it needs {wanted} entries, {rule}"
        )
    return _finite(array, _label(name, path)) if name in ("obs", "act") else array


def _finite(array: Array, name: str) -> Array:
    if array.dtype.kind not in "biu" and (nans := np.isnan(array)).any():
        raise ValueError(f"{name} has a NaN at step {np.argwhere(nans)[0, 0]}")
    return array


def _flags(value: object, name: str, steps: int) -> Array:
    flags = _array(value, name)
    if flags.shape != (steps,) or ((flags != 0) & (flags != 1)).any():
        raise ValueError(
            f"{name} must have a 0 or 1 for each of the {steps} steps; it is {ArraySpec.of(flags)}"
        )
    if flags[:-1].any():
        raise ValueError(
            f"{name} is set at step {flags.argmax()} of {steps}; only an episode's last step ends it"
        )
    return flags.astype(np.uint8)


def _versions(episode: object, steps: int) -> Array:
    """`int32[steps]`: the episode's `policy_version`, which may be one number, and is 0 if it has none."""
    if isinstance(value := _field(episode, "policy_version"), dict):
        return np.zeros(steps, np.int32)
    versions = _array(value, "policy_version")
    if (
        versions.shape not in ((), (steps,))
        or versions.dtype.kind not in "iu"
        or (abs(versions) >= 2**31).any()
    ):
        raise ValueError(f"policy_version must be an int32, or one for each of the {steps} steps")
    return np.full(steps, versions, np.int32)


def _as_spec(found: Tree, wanted: Mapping[Path, ArraySpec], name: str) -> list[Array]:
    """The leaves, in the first episode's dtypes where that changes no value."""
    has = dict(tree.items(found))
    leaves = []
    for path in {**wanted, **has}:
        leaf, first = has.get(path), wanted.get(path)
        if leaf is not None and first is not None and leaf.shape[1:] == first.shape:
            with np.errstate(all="ignore"):
                cast = leaf.astype(first.dtype, copy=False)
            if cast is leaf or np.array_equal(cast, leaf, equal_nan=leaf.dtype.kind == "f"):
                leaves.append(cast)
                continue
        own = "absent" if leaf is None else ArraySpec(leaf.shape[1:], leaf.dtype)
        raise ValueError(f"{_label(name, path)} is {own}, but {first or 'absent'} in episode 0")
    return leaves


def widest_space(specs: Tree) -> Space:
    """The space of all that a tree of ArraySpecs can hold."""
    if not isinstance(specs, ArraySpec):
        members = {key: widest_space(child) for key, child in (tree.children(specs) or {}).items()}
        return Tuple(members.values()) if type(specs) is tuple else Dict(members)
    if specs.dtype.kind in "iu":
        return Box(np.iinfo(specs.dtype).min, np.iinfo(specs.dtype).max, specs.shape, specs.dtype)
    low, high = (0, 1) if specs.dtype.kind == "b" else (-np.inf, np.inf)
    return Box(low, high, specs.shape, specs.dtype)


def _label(name: str, path: Path) -> str:
    return ".".join((name, *path))
