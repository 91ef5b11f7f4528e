"""Steps stored as Parquet files: writing them, and reading them back. Reading loads neither Ray nor JAX.

Imports run one way: `minari`, then `write`, then `read`, then `format`.
"""

from stepstream.datasets.read.dataset import Dataset, open_dataset
from stepstream.datasets.read.episodes import Episode
from stepstream.datasets.write.progress import Progress
from stepstream.datasets.write.writing import write_dataset
from stepstream.errors import DatasetError

__all__ = ["Dataset", "DatasetError", "Episode", "Progress", "open_dataset", "write_dataset"]
