"""All that touches Ray. Importing this package does not import Ray: `driver.load` does, when it is needed."""

from stepstream.runtime.ray.connection import Cluster, open_cluster
from stepstream.runtime.ray.discovery import find_cluster

__all__ = ["Cluster", "find_cluster", "open_cluster"]
