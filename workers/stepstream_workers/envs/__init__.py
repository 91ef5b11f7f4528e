"""Environments: the protocol, the built-in ones, and wrappers. All are pure JAX."""

from stepstream_workers.envs.adapting import adapt
from stepstream_workers.envs.build import build_env, build_randomizer, list_envs, make_env
from stepstream_workers.envs.stacking import Stacker
from stepstream_workers.envs.wrappers import FrameStackState, make_array_obs_env, make_frame_stack_env
from stepstream_workers.protocol.environment import Environment

__all__ = [
    "Environment",
    "FrameStackState",
    "Stacker",
    "adapt",
    "build_env",
    "build_randomizer",
    "list_envs",
    "make_array_obs_env",
    "make_env",
    "make_frame_stack_env",
]
