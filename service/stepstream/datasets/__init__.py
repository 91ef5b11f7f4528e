"""Steps stored as Parquet files: writing them, and reading them back. Reading loads neither Ray nor JAX.

Imports run one way: `minari`, then `write`, then `read`, then `format`.
"""

import importlib

from stepstream.datasets.read.dataset import Dataset, open_dataset
from stepstream.datasets.read.episodes import Episode
from stepstream.datasets.write.progress import Progress
from stepstream.datasets.write.writing import write_dataset
from stepstream.errors import DatasetError

__all__ = ["Dataset", "DatasetError", "Episode", "Progress", "open_dataset", "write_dataset"]


def __getattr__(name: str) -> object:
    if name != "Collected":  # it belongs to the layer above, which runs a service
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("stepstream.collection").Collected
