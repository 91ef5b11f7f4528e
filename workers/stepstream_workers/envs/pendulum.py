"""`pendulum-control`: swing a pendulum up and hold it, with the dynamics of Gymnasium's Pendulum-v1."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import EnvState
from stepstream_proto.spaces import Box
from stepstream_workers.envs.drawing import ACCENT, INK, Canvas
from stepstream_workers.protocol.environment import Environment, StepResult, find_state
from stepstream_workers.protocol.settings import override, scaled


class PendulumConfig(NamedTuple):
    max_steps: int = 200
    max_torque: float = 2.0  # N·m
    max_speed: float = 8.0  # rad/s


class PendulumParams(NamedTuple):
    gravity: float | jax.Array = 10.0  # m/s²
    mass: float | jax.Array = 1.0  # kg
    length: float | jax.Array = 1.0  # m
    dt: float | jax.Array = 0.05  # s


class PendulumObs(NamedTuple):
    cos_theta: jax.Array
    sin_theta: jax.Array
    theta_dot: jax.Array

    def to_array(self) -> jax.Array:
        return jnp.stack(self, axis=-1)


class PendulumState(NamedTuple):
    theta: jax.Array  # 0 is upright
    theta_dot: jax.Array
    t: jax.Array


def reset(
    key: jax.Array, params: PendulumParams, config: PendulumConfig
) -> tuple[PendulumObs, PendulumState]:
    start = jax.random.uniform(key, (2,), jnp.float32, -1, 1)
    state = PendulumState(theta=start[0] * jnp.pi, theta_dot=start[1], t=jnp.int32(0))
    return _observe(state), state


def step(
    key: jax.Array, state: PendulumState, action: jax.Array, params: PendulumParams, config: PendulumConfig
) -> StepResult:
    """The action is a torque of shape (1,), clipped to the space. Only the time limit ends an episode."""
    torque = jnp.clip(jnp.asarray(action, jnp.float32).reshape(()), -config.max_torque, config.max_torque)
    from_upright = (state.theta + jnp.pi) % (2 * jnp.pi) - jnp.pi
    cost = from_upright**2 + 0.1 * state.theta_dot**2 + 0.001 * torque**2
    inertia = params.mass * params.length**2 / 3
    theta_acc = 1.5 * params.gravity / params.length * jnp.sin(state.theta) + torque / inertia
    theta_dot = jnp.clip(state.theta_dot + params.dt * theta_acc, -config.max_speed, config.max_speed)
    state = PendulumState(state.theta + params.dt * theta_dot, theta_dot, state.t + 1)
    truncated = state.t >= config.max_steps
    return _observe(state), state, -cost, truncated, {"terminated": jnp.bool_(False), "truncated": truncated}


def render(state: EnvState, params: PendulumParams, config: PendulumConfig) -> Array:
    """The rod, scaled to fill the picture. A positive angle is anticlockwise."""
    theta = float(find_state(state, PendulumState).theta)
    canvas = Canvas(height=256, width=256, span=2.4)
    canvas.line((0, 0), (-math.sin(theta), math.cos(theta)), 0.16, ACCENT)
    canvas.line((0, 0), (0, 0), 0.08, INK)
    return canvas.pixels


def make(**kwargs: float) -> Environment:
    """The environment, with any fields of PendulumConfig or PendulumParams changed."""
    config, params = override("pendulum-control", PendulumConfig(), PendulumParams(), kwargs)
    return Environment(
        config,
        params,
        lambda config: Box(-config.max_torque, config.max_torque, (1,)),
        lambda _: (3,),
        reset,
        step,
        functools.partial(scaled, names=("mass", "length")),
        render=render,
    )


def _observe(state: PendulumState) -> PendulumObs:
    return PendulumObs(jnp.cos(state.theta), jnp.sin(state.theta), state.theta_dot)
