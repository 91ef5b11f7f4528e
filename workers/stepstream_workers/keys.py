"""Random keys, as a pure function of (seed, worker, lane, step, purpose).

Nothing is split or carried, so neither `unroll` nor a restart changes them. The host hashes each step to 64
bits; the device mixes the lane in with a dozen integer operations, where threefry would take hundreds.
Environments and policies get ordinary raw keys, and draw from them with `jax.random` as usual.
"""

from __future__ import annotations

import enum
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    import jax

Integers: TypeAlias = "Array | jax.Array"
"""An array of keys or indices, on the host or on a device."""


class Purpose(enum.IntEnum):
    """What a key is used for."""

    ACT = 0
    STEP = 1
    RESET = 2
    """Of the episode whose first action is that step."""
    PARAMS = 3
    """Randomised parameters: of step 0, or with `randomize_on_reset` of the episode's first step."""


def step_keys(seed: int, worker: int, first_step: int, n_steps: int) -> Array:
    """The keys that a worker's lanes share, as `uint32[n_steps, purposes, 2]`."""
    stream = _mix64(_mix64(np.array([seed], np.uint64)) ^ np.uint64(worker))
    counters = np.arange(n_steps * len(Purpose), dtype=np.uint64) + np.uint64(first_step * len(Purpose))
    return _mix64(stream ^ _mix64(counters)).view(np.uint32).reshape(n_steps, len(Purpose), 2)


class StepKeys:
    """`step_keys`, made many steps ahead: a short run of them costs as much as a long one."""

    _AHEAD = 4096

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._worker, self._first, self._keys = 0, 0, step_keys(seed, 0, 0, 0)

    def get(self, worker: int, first_step: int, n_steps: int) -> Array:
        if worker != self._worker or not 0 <= first_step - self._first <= len(self._keys) - n_steps:
            self._worker, self._first = worker, first_step
            self._keys = step_keys(self._seed, worker, first_step, max(n_steps, self._AHEAD))
        return self._keys[first_step - self._first :][:n_steps]


def spread(step_key: Integers, lanes: Integers, xp: ModuleType = np) -> Tree:
    """One step's key to `uint32[lanes, 2]`, all different. `xp` is NumPy or jax.numpy."""
    first = _mix32(step_key[0] ^ lanes.astype(np.uint32))
    return xp.stack([first, _mix32(step_key[1] + first)], axis=-1)


def lane_keys(seed: int, worker: int, step: int, envs: int, purpose: Purpose) -> Array:
    """`uint32[envs, 2]`: the keys that a worker's lanes use at that step, to replay them elsewhere."""
    keys: Array = spread(step_keys(seed, worker, step, 1)[0, purpose], np.arange(envs))
    return keys


def episode_seeds(keys: Array, envs: int) -> Array:
    """The seed of a host episode that begins at each step: `int64[steps, envs]`, of 31 bits."""
    by_step = keys[:, Purpose.RESET].T[..., None]
    seeds: Array = (spread(by_step, np.arange(envs))[..., 1] >> 1).astype(np.int64)
    return seeds


def policy_key(seed: int) -> Array:
    """The key that every worker gives the policy's factory."""
    return _mix64(np.array([seed], np.uint64)).view(np.uint32)


def _mix64(x: Array) -> Array:
    """SplitMix64's output function: a bijection in which each input bit flips half of the output."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = x ^ (x >> np.uint64(31))
    return mixed


def _mix32(x: Integers) -> Integers:
    """MurmurHash3's output function, which does in 32 bits what `_mix64` does in 64."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
