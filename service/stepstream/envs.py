"""Environments, spaces and wrappers. Importing this module imports JAX."""

from stepstream_proto.spaces import Box, Dict, Discrete, Tuple
from stepstream_workers.envs import (
    Environment,
    FrameStackState,
    adapt,
    list_envs,
    make_array_obs_env,
    make_env,
    make_frame_stack_env,
)
from stepstream_workers.loading.ids import register_env

__all__ = [
    "Box",
    "Dict",
    "Discrete",
    "Environment",
    "FrameStackState",
    "Tuple",
    "adapt",
    "list_envs",
    "make_array_obs_env",
    "make_env",
    "make_frame_stack_env",
    "register_env",
]
