"""The environment protocol, which is defined in `stepstream_workers.protocol`."""

from stepstream_workers.protocol.environment import Environment, unpack, with_true_obs_shape

__all__ = ["Environment", "unpack", "with_true_obs_shape"]
