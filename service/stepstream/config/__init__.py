"""A run's settings: their schema, and loading them from a file, a dict and overrides. No Ray, no JAX."""

from stepstream.config.load import ConfigSource, Overrides, load_config
from stepstream.config.schema import (
    CheckpointConfig,
    ClusterConfig,
    Config,
    DatasetConfig,
    EnvConfig,
    EvalConfig,
    FrameStackConfig,
    PolicyConfig,
    ReplayConfig,
    SequenceConfig,
    WorkersConfig,
    WrapperConfig,
)
from stepstream.support.units import parse_count

__all__ = [
    "CheckpointConfig",
    "ClusterConfig",
    "Config",
    "ConfigSource",
    "DatasetConfig",
    "EnvConfig",
    "EvalConfig",
    "FrameStackConfig",
    "Overrides",
    "PolicyConfig",
    "ReplayConfig",
    "SequenceConfig",
    "WorkersConfig",
    "WrapperConfig",
    "load_config",
    "parse_count",
]
