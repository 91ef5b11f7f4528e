"""Wrappers that change observations. They compose in any order, and report the shapes they return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from stepstream_proto import tree
from stepstream_proto.pytrees import Action, EnvParams, EnvState, Observation
from stepstream_proto.tree import Tree
from stepstream_workers.envs.stacking import Stacker
from stepstream_workers.loading.job import JobError, as_job_error
from stepstream_workers.protocol.environment import (
    Environment,
    StepResult,
    as_environment,
    merging_like,
    unpack,
    with_true_obs_shape,
)


class FrameStackState(NamedTuple):
    """The state of an environment from `make_frame_stack_env`.

    Attributes:
        env_state: The wrapped environment's state.
        obs_buffer: Its last frames, oldest first. Each leaf is `(n_frames, obs_dim)` in the flat layout, and
            `(n_frames, *obs_shape)` in the others.
    """

    env_state: EnvState
    obs_buffer: Tree


def as_frame(obs: Observation) -> Observation:
    """`obs.to_array()` where there is such a method, else the array or pytree itself."""
    return obs.to_array() if hasattr(obs, "to_array") else obs


def make_array_obs_env(
    env: object, obs_to_array: Callable[[Observation], Observation] | None = None
) -> Environment:
    """The environment with each observation converted to an array.

    It keeps dtypes, composes with `make_frame_stack_env` in any order, and works under `jit`, `vmap` and
    `scan`.

    Args:
        env: An `Environment`, or any object with its fields.
        obs_to_array: A function of one observation. By default, the observation's own `.to_array()` is
            called, and an array is left as it is.

    Example:
        ```python
        env = make_array_obs_env(make_env("cartpole-control"))
        obs, state = env.reset(jax.random.key(0), env.params, env.config)  # obs is float32[4]
        ```
    """
    inner = as_environment(env)
    convert = _to_array if obs_to_array is None else obs_to_array
    if not callable(convert):
        raise JobError(f"obs_to_array={convert!r} cannot be called; pass a function of one observation")

    def reset(key: jax.Array, params: EnvParams, config: object) -> tuple[Observation, EnvState]:
        obs, state = unpack("env.reset", inner.reset(key, params, config), "obs, state")
        obs = convert(obs)
        _check_finite("env.reset", observation=obs, state=state)
        return obs, state

    def step(
        key: jax.Array, state: EnvState, action: Action, params: EnvParams, config: object
    ) -> StepResult:
        stepped = inner.step(key, state, action, params, config)
        obs, state, reward, done, info = unpack("env.step", stepped, "obs, state, reward, done, info")
        obs = convert(obs)
        _check_finite("env.step", observation=obs, state=state, info=info)
        return obs, state, reward, done, info

    return with_true_obs_shape(inner._replace(reset=reset, step=step))


def make_frame_stack_env(
    env: object, n_frames: int, padding: str = "zero", layout: str = "flat", keys: Sequence[str] | None = None
) -> Environment:
    """The environment whose observation is the last `n_frames` frames, oldest first, as under `frame_stack`.

    An observation with `.to_array()` is converted first. Any other pytree is stacked leaf by leaf, but for
    its `action_mask`. The state is a `FrameStackState`. It keeps dtypes, and works under `jit`, `vmap` and
    `scan`.

    Args:
        env: An `Environment`, or any object with its fields.
        n_frames: How many frames an observation holds.
        padding: What stands before an episode's first frame: "zero", or "repeat" for that frame.
        layout: "flat" gives `(n_frames * obs_dim,)`, "stacked" `(n_frames, *obs_shape)`, and "channels"
            the frames along the last axis.
        keys: The parts of the observation to stack, each a path such as "pixels" or "camera/left". The
            others come as their newest frame. By default all are stacked.

    Raises:
        ValueError: If a key is not in the observation, or if the stack would mix agents: those who take
            turns, or whose rows "flat" would join.

    Example:
        ```python
        env = make_frame_stack_env(make_env("cartpole-control"), 4)
        env.get_obs_shape(env.config)  # (16,)
        ```
    """
    inner = as_environment(env)
    stacker = Stacker(n_frames, padding, layout, keys)
    if inner.n_agents > 1:
        _check_agents(inner, stacker)

    def reset(key: jax.Array, params: EnvParams, config: object) -> tuple[Observation, FrameStackState]:
        obs, state = inner.reset(key, params, config)
        buffer = stacker.start(as_frame(obs))
        return stacker.view(buffer), FrameStackState(state, buffer)

    def step(
        key: jax.Array, state: FrameStackState, action: Action, params: EnvParams, config: object
    ) -> StepResult:
        obs, env_state, reward, done, info = inner.step(key, state.env_state, action, params, config)
        buffer = stacker.push(state.obs_buffer, as_frame(obs))
        return stacker.view(buffer), FrameStackState(env_state, buffer), reward, done, info

    return with_true_obs_shape(merging_like(inner, inner._replace(reset=reset, step=step)))


def _check_finite(function: str, **trees: Tree) -> None:
    with as_job_error():
        for name, values in trees.items():
            tree.check_finite(values, f"the {name} from {function}")


def _check_agents(env: Environment, stacker: Stacker) -> None:
    """Refuses a stack in which one agent's observations could not be told from another's."""
    if env.takes_turns and stacker.n_frames > 1:
        raise JobError(
            f"frame_stack would mix the views of {env.n_agents} players, since they take turns and each "
            "observation is the next mover's; leave frame_stack out. (A wrapper that shows only one player's "
            "view says so by env._replace(n_agents=1).)"
        )
    if stacker.layout == "flat" and not env.takes_turns:
        frame = jax.eval_shape(lambda: as_frame(env.reset(jax.random.PRNGKey(0), env.params, env.config)[0]))
        for (path, leaf), is_stacked in zip(tree.items(frame), stacker.stacked(frame), strict=True):
            if is_stacked and leaf.shape[:1] == (env.n_agents,):
                raise JobError(
                    f"the flat layout of frame_stack would join the rows of {env.n_agents} agents, at "
                    f"{tree.label(path)} {leaf.shape}; set frame_stack.layout to stacked, which gives "
                    "[frames, agents, ...], or to channels, which gives [agents, ..., frames]"
                )


def _to_array(obs: Observation) -> Observation:
    frame = as_frame(obs)
    if not hasattr(frame, "dtype"):
        raise JobError(
            f"the observation is a {type(obs).__name__}, which is no array and has no .to_array() that "
            "returns one; pass obs_to_array"
        )
    return frame
