"""`cartpole-control`: keep a pole upright on a cart, with the dynamics of Gymnasium's CartPole-v1."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import EnvState
from stepstream_proto.spaces import Discrete
from stepstream_workers.envs.drawing import ACCENT, INK, Canvas
from stepstream_workers.protocol.environment import Environment, StepResult, find_state
from stepstream_workers.protocol.settings import override, scaled

_WIDEST_VIEW = 10.0  # m to each side, for a track that is longer or endless
_RANDOMIZED = "cart_mass", "pole_mass", "pole_length", "force_magnitude"


class CartPoleConfig(NamedTuple):
    max_steps: int = 500
    x_threshold: float = 2.4  # m
    theta_threshold: float = math.radians(12)


class CartPoleParams(NamedTuple):
    gravity: float | jax.Array = 9.8  # m/s²
    cart_mass: float | jax.Array = 1.0  # kg
    pole_mass: float | jax.Array = 0.1  # kg
    pole_length: float | jax.Array = 0.5  # m, from the hinge to the centre of mass
    force_magnitude: float | jax.Array = 10.0  # N
    dt: float | jax.Array = 0.02  # s


class CartPoleObs(NamedTuple):
    x: jax.Array
    x_dot: jax.Array
    theta: jax.Array
    theta_dot: jax.Array

    def to_array(self) -> jax.Array:
        return jnp.stack(self, axis=-1)


class CartPoleState(NamedTuple):
    """The state, as separate scalars, so that under vmap each is one contiguous vector."""

    x: jax.Array
    x_dot: jax.Array
    theta: jax.Array
    theta_dot: jax.Array
    t: jax.Array


def reset(
    key: jax.Array, params: CartPoleParams, config: CartPoleConfig
) -> tuple[CartPoleObs, CartPoleState]:
    start = jax.random.uniform(key, (4,), jnp.float32, -0.05, 0.05)
    obs = CartPoleObs(start[0], start[1], start[2], start[3])
    return obs, CartPoleState(*obs, t=jnp.int32(0))


def step(
    key: jax.Array, state: CartPoleState, action: jax.Array, params: CartPoleParams, config: CartPoleConfig
) -> StepResult:
    """Action 1 pushes right and 0 left. Every step earns 1, the last included."""
    per_mass = 1 / (params.cart_mass + params.pole_mass)
    lever = params.pole_mass * params.pole_length * per_mass
    sin, cos = jnp.sin(state.theta), jnp.cos(state.theta)
    force = jnp.where(action == 1, params.force_magnitude, -params.force_magnitude)
    push = force * per_mass + lever * state.theta_dot**2 * sin
    theta_acc = (params.gravity * sin - cos * push) / (params.pole_length * (4 / 3) - lever * cos**2)
    x_acc = push - lever * theta_acc * cos
    obs = CartPoleObs(
        x=state.x + params.dt * state.x_dot,
        x_dot=state.x_dot + params.dt * x_acc,
        theta=state.theta + params.dt * state.theta_dot,
        theta_dot=state.theta_dot + params.dt * theta_acc,
    )
    t = state.t + 1
    terminated = (jnp.abs(obs.x) > config.x_threshold) | (jnp.abs(obs.theta) > config.theta_threshold)
    truncated = t >= config.max_steps
    info = {"terminated": terminated, "truncated": truncated}
    return obs, CartPoleState(*obs, t=t), jnp.float32(1), terminated | truncated, info


def render(state: EnvState, params: CartPoleParams, config: CartPoleConfig) -> Array:
    """The whole track, seen from the side."""
    cart = find_state(state, CartPoleState)
    x, theta, pole = float(cart.x), float(cart.theta), 2 * float(params.pole_length)
    track = min(config.x_threshold, _WIDEST_VIEW)
    canvas = Canvas(height=200, width=480, span=2 * track + 1, centre=(0, 0.55))
    canvas.line((-track, -0.14), (track, -0.14), 0.02, INK)
    canvas.line((x - 0.15, 0), (x + 0.15, 0), 0.26, INK)
    canvas.line((x, 0), (x + pole * math.sin(theta), pole * math.cos(theta)), 0.08, ACCENT)
    return canvas.pixels


def make(**kwargs: float) -> Environment:
    """The environment, with any fields of CartPoleConfig or CartPoleParams changed."""
    config, params = override("cartpole-control", CartPoleConfig(), CartPoleParams(), kwargs)
    return Environment(
        config,
        params,
        lambda _: Discrete(2),
        lambda _: (4,),
        reset,
        step,
        functools.partial(scaled, names=_RANDOMIZED),
        render,
    )
