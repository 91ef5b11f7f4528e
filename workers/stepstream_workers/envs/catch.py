"""`catch-pixels`: catch a ball that falls at a slant, from 84×84 frames.

The paddle is locked until the ball is straight above it, and is then just fast enough to follow. That frame
looks the same whichever way the ball is flying, and a locked paddle cannot serve as a memory. So a policy
that sees one frame wins at most half of its games, and one that sees two can win them all.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import EnvState
from stepstream_proto.spaces import Discrete
from stepstream_workers.protocol.environment import Environment, StepResult, find_state
from stepstream_workers.protocol.settings import override

CELLS, CELL_PIXELS = 12, 7
LOCKED_STEPS, FREE_STEPS = 2, 3
BALL_SHADE, PADDLE_SHADE = 255, 128

_CELL_OF_PIXEL = np.arange(CELLS * CELL_PIXELS, dtype=np.int32) // CELL_PIXELS


class CatchConfig(NamedTuple):
    max_steps: int = 10  # never reached: the ball lands on the fifth step


class CatchParams(NamedTuple):
    """The game's params, of which there are none."""


class CatchState(NamedTuple):
    ball: jax.Array  # column
    drift: jax.Array  # columns a step: -1 or 1
    paddle: jax.Array  # column
    t: jax.Array


def reset(key: jax.Array, params: CatchParams, config: CatchConfig) -> tuple[jax.Array, CatchState]:
    start = jax.random.randint(key, (), 0, 2 * (CELLS - 2 * FREE_STEPS), jnp.int32)
    paddle, drift = FREE_STEPS + start // 2, start % 2 * 2 - 1
    state = CatchState(paddle - LOCKED_STEPS * drift, drift, paddle, jnp.int32(0))
    return _draw(state), state


def step(
    key: jax.Array, state: CatchState, action: jax.Array, params: CatchParams, config: CatchConfig
) -> StepResult:
    """Actions 0, 1 and 2 are left, stay and right. The landing earns 1 for a catch, else -1."""
    move = jnp.where(state.t < LOCKED_STEPS, 0, jnp.clip(jnp.asarray(action, jnp.int32) - 1, -1, 1))
    state = CatchState(state.ball + state.drift, state.drift, state.paddle + move, state.t + 1)
    terminated = state.t >= LOCKED_STEPS + FREE_STEPS
    truncated = state.t >= config.max_steps
    reward = (terminated * jnp.where(state.ball == state.paddle, 1, -1)).astype(jnp.float32)
    info = {"terminated": terminated, "truncated": truncated}
    return _draw(state), state, reward, terminated | truncated, info


def render(state: EnvState, params: CatchParams, config: CatchConfig) -> Array:
    """The frame that the policy sees."""
    return np.repeat(np.asarray(_draw(find_state(state, CatchState)))[..., None], 3, axis=-1)


def make(**kwargs: float) -> Environment:
    config, params = override("catch-pixels", CatchConfig(), CatchParams(), kwargs)
    side = CELLS * CELL_PIXELS
    return Environment(
        config, params, lambda _: Discrete(3), lambda _: (side, side), reset, step, render=render
    )


def _draw(state: CatchState) -> jax.Array:
    cell = jnp.asarray(_CELL_OF_PIXEL)

    def square(row: int | jax.Array, column: jax.Array, shade: int) -> jax.Array:
        return jnp.where((cell == row)[:, None] & (cell == column)[None], jnp.uint8(shade), jnp.uint8(0))

    ball = square(2 * state.t, state.ball, BALL_SHADE)
    return ball | square(CELLS - 1, state.paddle, PADDLE_SHADE)
