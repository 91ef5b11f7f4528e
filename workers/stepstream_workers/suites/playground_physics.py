"""The part of an MJX model that can be randomised and published: a dict of its fields, by MuJoCo's names."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from mujoco import mjx
from mujoco.mjx.warp.types import _BATCH_DIM

from stepstream_proto.tree import Tree
from stepstream_workers.leaves import raw
from stepstream_workers.loading.ids import describe
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.arguments import blaming
from stepstream_workers.suites.physics import filled

Params = dict[str, Tree]
ModelRandomizer = Callable[[mjx.Model, jax.Array], tuple[mjx.Model, Tree]]
"""A domain randomiser: `(model, keys) -> (model, in_axes)`. What it varies gets a row for each key."""

USUAL_FIELDS = (
    "actuator_gear",
    "body_inertia",
    "body_mass",
    "dof_armature",
    "dof_damping",
    "dof_frictionloss",
    "geom_friction",
    "gravity",
)


def params_of(model: mjx.Model, changes: object) -> Params:
    """The usual fields, and any other that `changes` sets. One number stands for a whole field."""
    if not isinstance(changes, Mapping):
        raise JobError(
            f"params is a {type(changes).__name__}; for Playground, give a dict of the model's fields, such "
            "as body_mass, or a domain randomiser (model, keys) -> (model, in_axes)"
        )
    fields = _fields(model)
    if model.impl == mjx.Impl.WARP:
        for name in changes.keys() & fields.keys():
            if not _BATCH_DIM["Model"].get(name if hasattr(model, name) else f"opt__{name}"):
                raise JobError(f"MuJoCo Warp has one {name} for all lanes, so it is no param; use impl='jax'")
    usual = {name: np.asarray(fields[name]) for name in USUAL_FIELDS if fields[name].size}
    return usual | filled("Playground", fields, changes)


def are_params(value: object) -> bool:
    """Whether it is a model's params, and not None or a wrapper's."""
    return isinstance(value, Mapping) and {"body_mass", "gravity"} <= value.keys()


def varied_by(randomizer: ModelRandomizer, model: mjx.Model) -> Params:
    """The model's own values of the fields that the randomiser draws."""
    keys, fields = jax.ShapeDtypeStruct((1, *raw(jax.random.key(0)).shape), np.uint32), _fields(model)
    form = "which is a function (model, keys) -> (model, in_axes)"
    with blaming(f"{describe(randomizer)} does not work as a domain randomiser of this model, {form}"):
        drawn = jax.eval_shape(lambda keys: _fields(randomizer(model, keys)[0]), keys)
    varied = {name: own for name, own in fields.items() if drawn[name].shape == (1, *own.shape)}
    if not varied:
        raise JobError(f"{describe(randomizer)} varies no field of the model; give one a row for each key")
    return varied


def model_with(model: mjx.Model, params: Params) -> mjx.Model:
    """The model with those params."""
    paths = {name if hasattr(model, name) else f"opt.{name}": value for name, value in params.items()}
    return model.tree_replace(jax.tree.map(jnp.asarray, paths))


def sample_by(randomizer: ModelRandomizer, model: mjx.Model, key: jax.Array, params: Params) -> Params:
    """One draw of a Playground randomiser, from the model with `params`."""
    drawn = _fields(randomizer(model_with(model, params), raw(key)[None])[0])
    return {name: drawn[name].reshape(np.shape(own)) for name, own in params.items()}


def sample_scaled(key: jax.Array, params: Params) -> Params:
    """Multiplies masses, friction and gears each by a uniform draw from 0.8 to 1.2. Inertia follows mass."""
    mass, friction, gear = jax.random.uniform(key, (3,), np.float32, 0.8, 1.2)
    factors = {"body_mass": mass, "body_inertia": mass, "geom_friction": friction, "actuator_gear": gear}
    return {name: own * factors[name] if name in factors else own for name, own in params.items()}


def _fields(model: mjx.Model) -> Params:
    """The fields of the model and of its `opt` that JAX traces. The others fix the program's structure."""
    records = model.opt, model
    found = {field.name: getattr(one, field.name) for one in records for field in dataclasses.fields(one)}
    return {name: value for name, value in found.items() if isinstance(value, jax.Array)}
