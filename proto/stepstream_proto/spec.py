"""The shapes and dtypes of everything that a service produces."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstream_proto import tree
from stepstream_proto.codec import dtype_named
from stepstream_proto.spaces import Space, space_from_data, space_to_data
from stepstream_proto.tree import Structure, Tree

MASK_NAME = "action_mask"
LAYOUTS = "flat", "stacked", "channels"
_TREES = ("frame", "act", "info", "extras", "policy_state", "end_info", "reward")


@dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(array: Tree) -> ArraySpec:
        return ArraySpec(tuple(array.shape), np.dtype(array.dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


SCALAR_REWARD = ArraySpec((), np.dtype(np.float32))


def reward_spec(shape: tuple[int, ...]) -> ArraySpec:
    """How a reward of that shape is stored. One number is a scalar, however many axes it came with."""
    if math.prod(shape) == 1:
        return SCALAR_REWARD
    if len(shape) != 1 or not shape[0]:
        raise ValueError(
            f"env.step returned a reward of shape {shape}; it must be one number, or a vector with one for "
            "each agent"
        )
    return ArraySpec(tuple(shape), SCALAR_REWARD.dtype)


def channels(shape: tuple[int, ...]) -> int:
    """The length of a frame's channel axis, which is its last. An image of two axes has none, so 1."""
    return shape[-1] if shape and len(shape) != 2 else 1


def stack_shape(shape: tuple[int, ...], n_frames: int, layout: str) -> tuple[int, ...]:
    """The shape of a stack of frames of that shape."""
    if layout == "channels":
        return (*(shape if len(shape) == 2 else shape[:-1]), n_frames * channels(shape))
    return (n_frames * math.prod(shape),) if layout == "flat" else (n_frames, *shape)


def stacked_leaves(frame: Tree, keys: Sequence[str] | None) -> list[bool]:
    """Whether each leaf of a frame is stacked: those under `keys`, or all of them, but never an action mask.

    A key is a path from the root, such as `camera/left`. Raises ValueError for one that stacks nothing.
    """
    paths = tree.flatten(frame)[1].paths()
    if keys is None:
        return [MASK_NAME not in path for path in paths]
    labels = [tree.label(path) for path in paths]
    chosen = set()
    for key in keys:
        under = {label for label in labels if f"{label}/".startswith(f"{key}/")}
        if not (stackable := {label for label in under if MASK_NAME not in label.split("/")}):
            fault = "is an action mask, which is never stacked" if under else "is not in the observation"
            known = (
                f"its leaves are {', '.join(labels)}" if any(paths) else "it is one array, so give no keys"
            )
            raise ValueError(f"frame_stack.keys: {key!r} {fault}; {known}")
        chosen |= stackable
    return [label in chosen for label in labels]


@dataclass(frozen=True)
class Spec:
    """The shapes and dtypes of one step of one lane, as trees of ArraySpec, and how steps are grouped."""

    frame: Tree
    """One observation before stacking."""
    act: Tree
    """One action."""
    info: Tree
    """The entries of the environment's `info` that are stored with each step."""
    extras: Tree
    """What the policy gives beside an action."""
    policy_state: Tree
    """What the policy carries from step to step."""
    action_space: Space
    """The environment's action space."""
    envs: int
    """Lanes in each worker."""
    unroll: int
    """Steps of each lane in a chunk."""
    n_frames: int | None = None
    """Frames in an observation, or None if they are not stacked."""
    padding: str = "zero"
    """What a stack holds before an episode's first frame: `zero`, or `repeat` for that frame."""
    layout: str = "flat"
    """How a stack's frames are arranged: `flat`, `stacked` or `channels`."""
    state_period: int | None = None
    """The policy's state is kept at every step whose index in its lane is a multiple of this."""
    end_info: Tree = None
    """The entries of `info` that are kept only for an episode's last step."""
    reward: ArraySpec = SCALAR_REWARD
    """`f32[]`, or `f32[agents]`. Returns have the same shape. A lane is one game, and ends as a whole."""
    stack_keys: tuple[str, ...] | None = None
    """The parts of a frame that are stacked, or None for all. The others come as their newest frame."""
    impl: str | None = None
    """`Environment.impl`, which a resume cannot change."""

    @property
    def obs(self) -> Tree:
        """One observation as the policy and the learner see it."""
        leaves, structure = tree.flatten(self.frame)
        return structure.unflatten(map(self._stacked, leaves, stacked_leaves(self.frame, self.stack_keys)))

    @property
    def obs_shape(self) -> Tree:
        """The observation's shape, or a tree of shapes."""
        return tree.map_leaves(lambda leaf: leaf.shape, self.obs)

    @property
    def depth(self) -> int:
        """Frames in a stack: 1 without stacking."""
        return self.n_frames or 1

    @property
    def depths(self) -> list[int]:
        """`depth` for each leaf of the frame, or 1 for a leaf that is not stacked."""
        return [self.depth if is_stacked else 1 for is_stacked in stacked_leaves(self.frame, self.stack_keys)]

    @property
    def agents(self) -> int | None:
        """The length of a reward, or None if it is a scalar."""
        return self.reward.size if self.reward.shape else None

    @property
    def chunk_steps(self) -> int:
        """Steps in a chunk."""
        return self.envs * self.unroll

    def _stacked(self, leaf: ArraySpec, is_stacked: bool) -> ArraySpec:
        if self.n_frames is None or not is_stacked:
            return leaf
        return ArraySpec(stack_shape(leaf.shape, self.n_frames, self.layout), leaf.dtype)

    def differences(self, before: Spec, names: Sequence[str] = ()) -> list[str]:
        """For an error: each of those fields, or of all, that is not as it was `before`."""
        return [
            f"{name} is {getattr(self, name)}, but was {getattr(before, name)}"
            for name in names or [field.name for field in dataclasses.fields(self)]
            if tree.items(getattr(self, name)) != tree.items(getattr(before, name))
        ]

    def to_data(self) -> dict[str, Any]:
        """Plain data, fit for msgpack or JSON."""
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name in _TREES:
            leaves, structure = tree.flatten(data[name])
            data[name] = {"structure": structure, "leaves": [(a.shape, a.dtype.name) for a in leaves]}
        for name in "end_info", "reward", "stack_keys", "impl":  # left out where a reader can do without
            if getattr(self, name) == getattr(Spec, name):
                del data[name]
        return data | {"action_space": space_to_data(self.action_space)}

    @staticmethod
    def from_data(data: dict[str, Any]) -> Spec:
        """The Spec that `to_data` described."""
        fields = dict(data)
        for name in data.keys() & _TREES:
            leaves = (ArraySpec(tuple(shape), dtype_named(dtype)) for shape, dtype in data[name]["leaves"])
            fields[name] = Structure.from_data(data[name]["structure"]).unflatten(leaves)
        fields["action_space"] = space_from_data(data["action_space"])
        if "stack_keys" in data:
            fields["stack_keys"] = tuple(data["stack_keys"])
        return Spec(**fields)
