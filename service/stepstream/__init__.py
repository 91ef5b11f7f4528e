"""Exact, fast rollouts from JAX environments on Ray, streamed to a learner in any process.

Importing this package loads neither JAX nor Ray.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from stepstream.errors import ClusterError, ConfigError, ServiceError, ServiceStopped
from stepstream_proto.params import save_params
from stepstream_proto.records import (
    Episodes,
    Evaluation,
    GoalBatch,
    Rollout,
    Sequence,
    Step,
    StepBatch,
    Transition,
)
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_workers.policy import Context, HostPolicy, Policy

if TYPE_CHECKING:
    from stepstream import pure as pure
    from stepstream.checking import check
    from stepstream.checkpoints.weight_files import load_params
    from stepstream.collection import collect
    from stepstream.config import Config, load_config
    from stepstream.datasets import open_dataset, write_dataset
    from stepstream.run import Run
    from stepstream.service import connect, start, stop
    from stepstream.stats import Stats

__version__ = "0.2.0"
__all__ = [
    "ArraySpec",
    "ClusterError",
    "Config",
    "ConfigError",
    "Context",
    "Episodes",
    "Evaluation",
    "GoalBatch",
    "HostPolicy",
    "Policy",
    "Rollout",
    "Run",
    "Sequence",
    "ServiceError",
    "ServiceStopped",
    "Spec",
    "Stats",
    "Step",
    "StepBatch",
    "Transition",
    "check",
    "collect",
    "connect",
    "load_config",
    "load_params",
    "open_dataset",
    "save_params",
    "start",
    "stop",
    "write_dataset",
]

# Loaded on first use: every actor imports this package, and needs few of them.
_MODULES = {
    "Config": "config",
    "Run": "run",
    "Stats": "stats",
    "check": "checking",
    "collect": "collection",
    "connect": "service",
    "envs": "envs",
    "load_config": "config",
    "load_params": "checkpoints.weight_files",
    "open_dataset": "datasets",
    "pure": "pure",
    "start": "service",
    "stop": "service",
    "write_dataset": "datasets",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'stepstream' has no attribute {name!r}")
        module = importlib.import_module(f"stepstream.{_MODULES[name]}")
        return module if name in ("envs", "pure") else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
