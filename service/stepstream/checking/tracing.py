"""The checks that need only a trace: jit, vmap, and types that stay the same from step to step."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from stepstream.checking.findings import Fatal, Finding, running, warning
from stepstream_proto.pytrees import Action, EnvParams, EnvState
from stepstream_proto.tree import Tree
from stepstream_workers.envs import Environment
from stepstream_workers.leaves import KEY, as_default_key, zero_action


def trace_faults(env: Environment) -> Iterator[Finding]:
    """The faults that tracing a reset and two steps shows."""
    with running("env.get_action_space"):
        space = env.get_action_space(env.config)
    action = zero_action(space)

    def reset(key: jax.Array, params: EnvParams) -> Tree:
        return env.reset(as_default_key(key), params, env.config)

    def step(key: jax.Array, state: EnvState, action: Action, params: EnvParams) -> Tree:
        return env.step(as_default_key(key), state, action, params, env.config)[:2]

    generators = _host_generators()
    first = _traced("env.reset", reset, KEY, params=env.params)
    second = _traced("env.step", step, KEY, first[1], action, params=env.params)
    found = list(_changes(first, "env.reset", second, "env.step"))
    yield from found
    if not any(finding.is_error for finding in found):
        third = _traced("env.step", step, KEY, second[1], action, params=env.params)
        yield from _changes(second, "the first step", third, "the second")
    if _host_generators() != generators:
        yield warning(
            "host-random",
            "env.reset or env.step draws from numpy.random or random. That happens only while it compiles, "
            "so the value never changes and ignores the seed; draw from the key with jax.random",
        )


def _host_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _traced(name: str, function: Callable[..., Tree], *lane_args: Tree, params: EnvParams) -> Tree:
    """The types of a lane's `(obs, state)`. Raises Fatal unless the function takes jit and vmap."""
    try:
        with running(name):
            result = jax.eval_shape(function, *lane_args, params)
    except Fatal as fatal:
        # Such as `items[index] = value`, which fails only because the arrays are no longer NumPy's.
        if fatal.finding.kind == "crash" and _runs_eagerly(function, lane_args, params):
            fatal.finding = fatal.finding._replace(kind="jit", message=f"{name} cannot be jitted")
        raise
    # By vmap, since it gives no lane axis to a leaf that all lanes share, as MuJoCo Warp's contacts.
    two_lanes = jax.eval_shape(jax.vmap(lambda args: args, in_axes=None, axis_size=2), lane_args)
    with running(name, under_vmap=True):
        jax.eval_shape(jax.vmap(function, (*[0] * len(lane_args), None)), *two_lanes, params)
    return result


def _runs_eagerly(function: Callable[..., Tree], lane_args: Tree, params: EnvParams) -> bool:
    try:
        function(*jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), lane_args), params)
    except Exception:
        return False
    return True


def _changes(before: Tree, before_name: str, after: Tree, after_name: str) -> Iterator[Finding]:
    def differ(what: str, old: object, new: object) -> str:
        return f"{what} {old} after {before_name}, but {new} after {after_name}"

    for name, old_tree, new_tree in zip(("obs", "state"), before, after, strict=True):
        trees = jax.tree.structure(old_tree), jax.tree.structure(new_tree)
        if trees[0] != trees[1]:  # type: ignore[operator]
            yield Finding("shape", f"{differ(f'{name} is', *trees)}; return the same tree from both")
            continue
        pairs = zip(jax.tree_util.tree_leaves_with_path(old_tree), jax.tree.leaves(new_tree), strict=True)
        for (path, old), new in pairs:
            leaf = name + jax.tree_util.keystr(path)
            if old.shape != new.shape:
                yield Finding("shape", f"{differ(f'{leaf} has shape', old.shape, new.shape)}; keep one shape")
            elif old.dtype != new.dtype:
                message = f"{differ(f'{leaf} is', old.dtype, new.dtype)}; give both the same dtype"
                yield Finding("dtype", message, is_error=not _gives_way(old, new))


def _gives_way(old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct) -> bool:
    """Whether `old` is a Python number, as in `total=0`, that takes the dtype of `new` without loss."""
    return bool(old.weak_type and jnp.result_type(old.dtype.type(0).item(), new.dtype) == new.dtype)
