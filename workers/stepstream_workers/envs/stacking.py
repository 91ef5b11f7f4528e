"""Frame stacking for one environment, on pytrees."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import jax
import jax.numpy as jnp

from stepstream_proto.pytrees import Observation
from stepstream_proto.spec import LAYOUTS, MASK_NAME
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import nearest
from stepstream_workers.loading.job import JobError


@dataclass(frozen=True)
class Stacker:
    """A stack of the last `n_frames` frames, oldest first, in each leaf's own dtype.

    A buffer's leaf is `(n_frames, prod(shape))` in the flat layout and `(n_frames, *shape)` in the
    others. A leaf under the name `action_mask` is never stacked: buffer and view hold the newest, as it came.
    """

    n_frames: int
    padding: str = "zero"
    layout: str = "flat"

    def __post_init__(self) -> None:
        if isinstance(self.n_frames, bool) or not isinstance(self.n_frames, Integral) or self.n_frames < 1:
            raise JobError(f"n_frames={self.n_frames!r} stacks nothing; give a whole number, 1 or more")
        for name, known in (("padding", ("zero", "repeat")), ("layout", LAYOUTS)):
            if (value := getattr(self, name)) not in known:
                raise JobError(f"{name}={value!r} is unknown; {nearest(str(value), known)}")

    def start(self, frame: Observation) -> Tree:
        """The buffer at an episode's first frame."""

        def start_leaf(leaf: jax.Array) -> jax.Array:
            slot = self._slot(leaf)
            pad = slot if self.padding == "repeat" else jnp.zeros_like(slot)
            return jnp.concatenate([jnp.broadcast_to(pad, (self.n_frames - 1, *slot.shape[1:])), slot])

        return _map_stacked(start_leaf, frame)

    def push(self, buffer: Tree, frame: Observation) -> Tree:
        """Drops the oldest frame and appends `frame`."""
        return _map_stacked(lambda leaf, old: jnp.concatenate([old[1:], self._slot(leaf)]), frame, buffer)

    def view(self, buffer: Tree) -> Observation:
        """The observation, with each leaf of the layout's `stack_shape`."""
        if self.layout == "channels":
            return _map_stacked(_frames_last, buffer)
        return _map_stacked(jnp.ravel, buffer) if self.layout == "flat" else buffer

    def _slot(self, leaf: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        slot: jax.Array = (leaf.ravel() if self.layout == "flat" else leaf)[None]
        return slot.astype(slot.dtype)  # drops a weak type, which would cost a second compile


def is_action_mask(path: tuple[object, ...]) -> bool:
    """Whether a path from `jax.tree_util` passes through a key or field named `action_mask`."""
    return any(getattr(entry, "name", getattr(entry, "key", None)) == MASK_NAME for entry in path)


def _frames_last(frames: jax.Array) -> jax.Array:
    if frames.ndim in (1, 3):  # of numbers, or of images without channels
        return jnp.moveaxis(frames, 0, -1)
    return jnp.concatenate(list(frames), axis=-1)


def _map_stacked(function: Callable[..., jax.Array], tree: Tree, *others: Tree) -> Tree:
    return jax.tree_util.tree_map_with_path(
        lambda path, leaf, *rest: jnp.asarray(leaf) if is_action_mask(path) else function(leaf, *rest),
        tree,
        *others,
    )
