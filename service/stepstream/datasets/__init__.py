"""Collecting steps into Parquet, and reading them back. Reading loads neither Ray nor JAX."""

from stepstream.datasets.collection import Collected, collect
from stepstream.datasets.dataset import Dataset, open_dataset
from stepstream.datasets.episodes import Episode
from stepstream.datasets.progress import Progress
from stepstream.errors import DatasetError

__all__ = ["Collected", "Dataset", "DatasetError", "Episode", "Progress", "collect", "open_dataset"]
