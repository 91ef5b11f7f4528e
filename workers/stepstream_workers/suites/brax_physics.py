"""The part of a Brax system that can be randomised and published."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from stepstream_workers.envs.settings import scaled
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError


class BraxParams(NamedTuple):
    mass: Any
    """`f32[links]`, in kg. Each link's rotational inertia follows its mass."""
    friction: Any
    """`f32[geoms]`: the coefficient of sliding friction."""
    gear: Any
    """`f32[actuators]`: the force or torque of a full action."""
    damping: Any
    """`f32[dofs]`."""
    armature: Any
    """`f32[dofs]`."""
    gravity: Any
    """`f32[3]`, in m/s²."""


def params_of(system: Any) -> BraxParams:
    friction = np.asarray(system.geom_friction)[:, 0]
    link, dof = system.link, system.dof
    values = link.inertia.mass, friction, system.actuator.gear, dof.damping, dof.armature, system.gravity
    return BraxParams(*(np.asarray(value, friction.dtype) for value in values))  # some gears are integers


def with_changes(params: BraxParams, changes: Any) -> BraxParams:
    """`changes` is a BraxParams, or a dict of some fields. One number stands for a whole field."""
    changes = changes._asdict() if hasattr(changes, "_asdict") else changes
    if not isinstance(changes, Mapping):
        raise JobError(
            f"params is a {type(changes).__name__}; "
            f"for Brax, give a dict with any of {', '.join(params._fields)}"
        )
    check_kwargs("Brax's params", changes, params._fields)
    for name, value in changes.items():
        own = getattr(params, name)
        try:
            params = params._replace(**{name: np.broadcast_to(np.asarray(value, own.dtype), own.shape)})
        except (TypeError, ValueError):
            raise JobError(f"Brax's {name} is {value!r}; give one number, or {own.size} of them") from None
    return params


def sample_params(key: Any, params: BraxParams) -> Any:
    return scaled(key, params, ("mass", "friction", "gear"))


def system_with(system: Any, params: BraxParams, backend: str) -> Any:
    """MJX reads MuJoCo's copy of each value, and Brax's own backends read Brax's."""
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
