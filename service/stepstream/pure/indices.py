"""Index arithmetic on a device: look-ups without checks, a search, random numbers and counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stepstream_workers.keys import Integers, Wide, key_stream, spread

T = TypeVar("T")


def unfused(function: Callable[..., T], *arguments: jax.Array) -> T:
    """`function(*arguments)`, in kernels of its own on a CPU.

    There XLA would fuse it with its neighbours, and work out an index for every element that it gathers,
    which takes up to six times as long. It ignores an optimization barrier, but never fuses across a branch.
    """

    def zeros(*arguments: jax.Array) -> object:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))

    def branch(*arguments: jax.Array) -> object:
        return lax.cond(lax.optimization_barrier(np.True_), function, zeros, *arguments)

    return cast(T, lax.platform_dependent(*arguments, cpu=branch, default=function))


def settled(values: T) -> T:
    """The same small arrays, all computed before any is used.

    Without this XLA may put a read of a table after a write to it, for which it copies the whole table.
    """
    leaves, structure = jax.tree.flatten(values)
    return cast(
        T, jax.tree.unflatten(structure, unfused(lambda *leaves: lax.optimization_barrier(leaves), *leaves))
    )


def in_place(update: Callable[[T], T], tables: T) -> T:
    """`update(tables)`, which on a CPU is a loop of one turn.

    Inside a caller's `lax.cond`, XLA would copy each table twice, but it does not copy what a loop carries.
    """

    def loop(tables: T) -> object:
        turns = lax.optimization_barrier(np.int32(1))
        return lax.fori_loop(np.int32(0), turns, lambda _, tables: update(tables), tables)

    return cast(T, lax.platform_dependent(tables, cpu=loop, default=update))


@jax.custom_batching.custom_vmap
def all_mapped(flags: jax.Array) -> jax.Array:
    """Whether all the flags are true, along the axes of any enclosing `vmap` too."""
    return flags.all()


@all_mapped.def_vmap
def _over_one_more_axis(size: int, is_mapped: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return all_mapped(flags), False


def take(array: jax.Array, index: Integers) -> jax.Array:
    """`array[index]`, for indices that are known to be inside it."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: jax.Array, index: Integers, values: jax.Array, wanted: jax.Array | bool = True) -> jax.Array:
    """`array` with `values` at those indices that are `wanted`. Equal indices must have equal values."""
    index = jnp.where(wanted, index, len(array))
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def last_true(holds: Callable[[jax.Array], jax.Array], most: jax.Array, bound: int, fanout: int) -> jax.Array:
    """The highest number up to `most` that `holds`, or 0. It must hold for all lower numbers too.

    `holds` gets `fanout - 1` candidates along a new last axis, in as many rounds as `bound >= most` needs.
    """
    found, stride = jnp.zeros_like(most), 1
    while stride * fanout <= bound:
        stride *= fanout
    while stride:
        tried = found[..., None] + stride * np.arange(1, min(fanout, bound // stride + 1), dtype=np.int32)
        found += stride * jnp.sum(holds(tried) & (tried <= most[..., None]), axis=-1, dtype=np.int32)
        stride //= fanout
    return found


def random_words(key: jax.Array, rounds: int, n: int) -> list[jax.Array]:
    """`rounds` arrays of `n` random uint32, by the workers' hash: threefry would cost more than a row."""
    words, rows = jax.random.key_data(key), jnp.arange(n, dtype=np.uint32)
    if words.ndim != 1:
        raise ValueError(f"key has the shape {key.shape}; give one, or vmap over them")
    seed = settled(key_stream(Wide(words[0], words[1]), words[-1]).words(jnp)[0])
    return [spread(seed, rows + np.uint32(i * n), jnp)[:, 1] for i in range(rounds)]


def add_up_to(count: jax.Array, more: jax.Array | int, limit: int = 2**31 - 1) -> jax.Array:
    """`count + more`, but no more than `limit`, so that an int32 never wraps."""
    return count + jnp.minimum(more, limit - count)
