"""The part of a Brax system that can be randomised and published."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from brax.base import System

from stepstream_proto.codec import Array
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.physics import filled

_NOT_MODELLED = dict.fromkeys(("spring", "positional"), ("damping", "armature"))


class BraxParams(NamedTuple):
    """The physical params of a Brax environment."""

    mass: Array | jax.Array
    """`f32[links]`, in kg. Each link's rotational inertia follows its mass."""
    friction: Array | jax.Array
    """`f32[geoms]`: the coefficient of sliding friction."""
    gear: Array | jax.Array
    """`f32[actuators]`: the force or torque of a full action."""
    damping: Array | jax.Array
    """`f32[dofs]`: the force or torque for each unit of speed, as in MuJoCo."""
    armature: Array | jax.Array
    """`f32[dofs]`: the inertia that a rotor adds, as in MuJoCo."""
    gravity: Array | jax.Array
    """`f32[3]`, in m/s²."""


def params_of(system: System) -> BraxParams:
    """A system's own params."""
    friction = np.asarray(system.geom_friction)[:, 0]
    link, dof = system.link, system.dof
    values = link.inertia.mass, friction, system.actuator.gear, dof.damping, dof.armature, system.gravity
    return BraxParams(*(np.asarray(value, friction.dtype) for value in values))  # some gears are integers


def with_changes(params: BraxParams, changes: object, backend: str) -> BraxParams:
    """The params with `changes`, which is a BraxParams or a dict of some of its fields."""
    changes = changes._asdict() if hasattr(changes, "_asdict") else changes
    if not isinstance(changes, Mapping):
        raise JobError(
            f"params is a {type(changes).__name__}; "
            f"for Brax, give a dict with any of {', '.join(params._fields)}"
        )
    arrays = filled("Brax", params._asdict(), changes)
    for name in _NOT_MODELLED.get(backend, ()):
        if name in arrays and not np.array_equal(arrays[name], getattr(params, name)):
            raise JobError(f"Brax's {backend} backend ignores {name}; choose generalized or mjx to change it")
    return params._replace(**arrays)


def system_with(system: System, params: BraxParams, backend: str) -> System:
    """The system with those params. MJX reads MuJoCo's copy of each value, and Brax's backends Brax's."""
    inertia = system.link.inertia
    params = BraxParams(*map(jnp.asarray, params))
    heavier = params.mass / jnp.where(inertia.mass > 0, inertia.mass, 1)
    changes = {
        "link.inertia.mass": params.mass,
        "link.inertia.i": inertia.i * heavier[:, None, None],
        "geom_friction": system.geom_friction.at[:, 0].set(params.friction),
        "actuator.gear": params.gear,
        "dof.damping": params.damping,
        "dof.armature": params.armature,
        "gravity": params.gravity,
    }
    if backend == "mjx":  # its body 0 is the world
        changes |= {
            "body_mass": system.body_mass.at[1:].set(params.mass),
            "body_inertia": system.body_inertia.at[1:].multiply(heavier[:, None]),
            "actuator_gear": system.actuator_gear.at[:, 0].set(params.gear),
            "dof_damping": params.damping,
            "dof_armature": params.armature,
            "opt.gravity": params.gravity,
        }
    return system.tree_replace(changes)
