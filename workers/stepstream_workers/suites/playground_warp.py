"""MuJoCo Warp's steps as functions of one lane, whose state holds nothing of any other.

Warp keeps the contacts of all lanes in shared buffers, of a size that is fixed beforehand. It fills them anew
in every physics step, so here they last for one call: each call gets buffers for as many lanes as it is
mapped over, checks that they sufficed, and leaves them out of the state that it returns. Such a state can be
reset, saved, sliced and mapped over like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx
from mujoco.mjx.third_party.mujoco_warp import OverflowType
from mujoco.mjx.warp.types import DATA_NON_VMAP, DataWarp

from stepstream_proto.pytrees import EnvState
from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import JobError

Results = TypeVar("Results", bound=tuple[Tree, ...])
"""An observation, a state, and perhaps more."""
Sizes = dict[str, int]
"""`naconmax` and `naccdmax`: the room for contacts, and for convex ones. Empty where a task's own stand."""

_BUFFERS = [name for name in DATA_NON_VMAP if DataWarp.__annotations__[name] is jax.Array]
_TOLERATED = OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS | OverflowType.EPA_HORIZON
"""These say that a solver stopped early, which many tasks ask for."""
_CONTACTS = OverflowType.BROADPHASE | OverflowType.NARROWPHASE | OverflowType.CCD
_ROWS = OverflowType.NEFC | OverflowType.NJMAX_NNZ


def is_data(node: object) -> bool:
    """Whether a node of a state is the simulator's data."""
    return isinstance(node, mjx.Data)


def call_for_lane(
    function: Callable[..., Results], model: mujoco.MjModel, sizes: Callable[[int], Sizes], *arguments: Tree
) -> Results:
    """`function(sizes(lanes), *arguments)`, a reset or a step, where `lanes` counts those of every `vmap`.

    Nested maps become one. MJX would give a lane another's model where only an outer one varies that.

    Raises:
        jax.errors.JaxRuntimeError: As it runs, if a buffer overflowed.
    """

    def one(lanes: int, *arguments: Tree) -> tuple[EnvState, Tree, jax.Array]:
        arguments = _map_data(functools.partial(_with_buffers, model, sizes(lanes)), arguments)
        obs, state, *others = function(sizes(lanes), *arguments)
        flags = [_overflows(node) for node in jax.tree.leaves(state, is_data) if is_data(node)]
        state = _map_data(functools.partial(_replaced, dict.fromkeys(_BUFFERS) | sizes(1)), state)
        return state, (obs, *others), jnp.asarray(flags, np.int32)

    @jax.custom_batching.custom_vmap
    def batch(arguments: Tree) -> tuple[EnvState, Tree]:
        lanes = len(jax.tree.leaves(arguments)[0])
        state, results, flags = jax.vmap(functools.partial(one, lanes))(*arguments)
        # The results pass through the check, or XLA would drop it.
        fail = functools.partial(jax.pure_callback, _fail, jax.eval_shape(lambda: results), flags)
        return state, jax.lax.cond(flags.any(), fail, lambda: results)

    @batch.def_vmap
    def batches(size: int, is_mapped: Tree, arguments: Tree) -> tuple[Tree, Tree]:
        def joined(leaf: jax.Array, is_mapped: bool) -> jax.Array:
            leaf = leaf if is_mapped else jnp.broadcast_to(leaf, (size, *leaf.shape))
            return jax.lax.collapse(leaf, 0, 2)

        results = batch(jax.tree.map(joined, arguments, is_mapped[0]))
        parted = jax.tree.map(lambda leaf: leaf.reshape(size, len(leaf) // size, *leaf.shape[1:]), results)
        return parted, jax.tree.map(lambda _: True, results)

    results = batch(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], arguments))
    state, (obs, *others) = jax.tree.map(lambda leaf: leaf[0], results)
    return cast(Results, (obs, state, *others))


def _with_buffers(model: mujoco.MjModel, sizes: Sizes, data: mjx.Data) -> mjx.Data:
    own = data._impl
    sizes = sizes or {"naconmax": own.naconmax, "naccdmax": own.naccdmax}
    nvmax = own.nvmax if own.nvmax < model.nv else None
    empty = mjx.make_data(model, impl="warp", njmax=own.njmax, nvmax=nvmax, **sizes)._impl
    return _replaced({name: getattr(empty, name) for name in _BUFFERS} | sizes, data)


def _replaced(fields: Mapping[str, object], data: mjx.Data) -> mjx.Data:
    return data.replace(_impl=data._impl.replace(**fields))


def _map_data(function: Callable[[mjx.Data], mjx.Data], state: EnvState) -> EnvState:
    return jax.tree.map(lambda node: function(node) if is_data(node) else node, state, is_leaf=is_data)


def _overflows(data: mjx.Data) -> jax.Array:
    """A lane's OverflowType. Warp sets it in a step, but not in the `forward` with which a reset ends."""
    own = data._impl
    is_full = jnp.maximum(own.nacon, own.ncollision).max() > own.naconmax
    flags = own.overflow | jnp.where(is_full, int(OverflowType.NARROWPHASE), 0)
    flags |= jnp.where(own.nefc > own.njmax, int(OverflowType.NEFC), 0)
    return jnp.asarray(flags & ~int(_TOLERATED))


def _fail(flags: jax.Array) -> NoReturn:
    found = OverflowType(int(np.bitwise_or.reduce(np.asarray(flags), axis=None)))
    fixes = {_CONTACTS: "contacts_per_lane (or naconmax, where that is set)", _ROWS: "njmax"}
    settings = " and ".join(setting for kinds, setting in fixes.items() if found & kinds)
    raise JobError(
        f"MuJoCo Warp's buffers overflowed ({found.name}), so the physics would be wrong; "
        f"raise {settings or 'that limit'} in env.kwargs or the task's config, or use impl='jax'"
    )
