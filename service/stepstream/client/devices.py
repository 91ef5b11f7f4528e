"""Copies a learner's records to its JAX device. It imports JAX only when asked for one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    import jax

Device: TypeAlias = "bool | jax.Device | jax.sharding.Sharding | None"
"""Where records go: True is JAX's default device, and None leaves them as NumPy arrays."""
PINNED_BYTES = 256 << 10
"""A smaller array goes straight to the device: its copy takes less time than a second call."""


def copier(device: Device, *, pinned: bool | None = None) -> Callable[[Tree], Tree]:
    """A function that puts a tree of NumPy arrays on `device`: a JAX device or sharding, True or None.

    With `pinned`, large arrays leave from pinned host memory, which a GPU reads by itself at the link's
    speed. That is the default on a GPU.
    """
    if device is None or device is False:
        return lambda records: records
    import jax

    if device is not True and not isinstance(device, jax.Device | jax.sharding.Sharding):
        raise ValueError(f"device={device!r} must be True, a jax.Device or a jax.sharding.Sharding")
    target = None if device is True else device
    sharding = target if isinstance(target, jax.sharding.Sharding) else jax.device_put(0, target).sharding
    if pinned is None:
        # Staging commits an array to its device, and among several True must leave JAX free to move it.
        is_free = device is True and jax.device_count() > 1
        pinned = not is_free and all(each.platform == "gpu" for each in sharding.device_set)
    if not pinned:
        return lambda records: jax.device_put(records, target)
    host = sharding.with_memory_kind("pinned_host")

    def stage(leaf: object) -> object:
        return jax.device_put(leaf, host) if getattr(leaf, "nbytes", 0) >= PINNED_BYTES else leaf

    return lambda records: jax.device_put(jax.tree.map(stage, records), sharding)
