"""Writing steps to Parquet, and reading them back. Reading loads neither Ray nor JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from stepstream.datasets.read.dataset import Dataset, open_dataset
from stepstream.datasets.read.episodes import Episode
from stepstream.datasets.write.progress import Progress
from stepstream.datasets.write.writing import write_dataset
from stepstream.errors import DatasetError

if TYPE_CHECKING:
    from stepstream.collection import Collected, collect

__all__ = [
    "Collected",
    "Dataset",
    "DatasetError",
    "Episode",
    "Progress",
    "collect",
    "open_dataset",
    "write_dataset",
]


def __getattr__(name: str) -> Any:
    if name not in ("Collected", "collect"):  # they belong to the layer above, which runs a service
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("stepstream.collection"), name)
