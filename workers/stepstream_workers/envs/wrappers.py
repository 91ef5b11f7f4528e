"""Wrappers that change observations. They compose in any order, and report the shapes they return."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from stepstream_workers.envs.environment import (
    Environment,
    StepResult,
    as_environment,
    unpack,
    with_true_obs_shape,
)
from stepstream_workers.envs.stacking import Stacker
from stepstream_workers.loading.job import JobError


class FrameStackState(NamedTuple):
    """The wrapped environment's state, and its last `n_frames` frames with the newest in the last slot."""

    env_state: Any
    obs_buffer: Any  # (n_frames, obs_dim), or (n_frames, *obs_shape) in the stacked layout


def as_frame(obs: Any) -> Any:
    """`obs.to_array()` where there is such a method, else the array or pytree itself."""
    return obs.to_array() if hasattr(obs, "to_array") else obs


def make_array_obs_env(env: Any, obs_to_array: Callable[[Any], Any] | None = None) -> Environment:
    """Passes every observation through `obs_to_array`, or else its own `.to_array()`. Arrays need neither."""
    inner = as_environment(env)
    convert = _to_array if obs_to_array is None else obs_to_array
    if not callable(convert):
        raise JobError(f"obs_to_array={convert!r} cannot be called; pass a function of one observation")

    def reset(key: Any, params: Any, config: Any) -> tuple[Any, Any]:
        obs, state = unpack("env.reset", inner.reset(key, params, config), "obs, state")
        return convert(obs), state

    def step(key: Any, state: Any, action: Any, params: Any, config: Any) -> StepResult:
        stepped = inner.step(key, state, action, params, config)
        obs, state, reward, done, info = unpack("env.step", stepped, "obs, state, reward, done, info")
        return convert(obs), state, reward, done, info

    return with_true_obs_shape(inner._replace(reset=reset, step=step))


def make_frame_stack_env(env: Any, n_frames: int, padding: str = "zero", layout: str = "flat") -> Environment:
    """Makes each observation the last `n_frames` frames, oldest first, and the state a FrameStackState.

    An observation with `.to_array()` is converted first. Any other pytree is stacked leaf by leaf, but for
    its `action_mask`. Dtypes are kept.

    Args:
        padding: What stands before an episode's first frame: "zero", or "repeat" for that frame.
        layout: "flat" gives `(n_frames * obs_dim,)`, "stacked" `(n_frames, *obs_shape)`, and "channels"
            the frames along the last axis.
    """
    inner = as_environment(env)
    stacker = Stacker(n_frames, padding, layout)

    def reset(key: Any, params: Any, config: Any) -> tuple[Any, FrameStackState]:
        obs, state = inner.reset(key, params, config)
        buffer = stacker.start(as_frame(obs))
        return stacker.view(buffer), FrameStackState(state, buffer)

    def step(key: Any, state: FrameStackState, action: Any, params: Any, config: Any) -> StepResult:
        obs, env_state, reward, done, info = inner.step(key, state.env_state, action, params, config)
        buffer = stacker.push(state.obs_buffer, as_frame(obs))
        return stacker.view(buffer), FrameStackState(env_state, buffer), reward, done, info

    return with_true_obs_shape(inner._replace(reset=reset, step=step))


def _to_array(obs: Any) -> Any:
    frame = as_frame(obs)
    if not hasattr(frame, "dtype"):
        raise JobError(
            f"the observation is a {type(obs).__name__}, which is no array and has no .to_array() that "
            "returns one; pass obs_to_array"
        )
    return frame
