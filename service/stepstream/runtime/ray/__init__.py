"""All that touches Ray. Importing this package does not import Ray: `driver.load` does, when it is needed.

Embedded Ray needs some private names, all in `embedded.py`, which is why the dependency has an upper limit.
On a user's cluster stepstream keeps to the public API, except where there is none:

- Drains are asked for with the call behind `ray status`. If a newer Ray lacks it, a drained node is lost.
- The command lines of Ray's processes tell which clusters this machine is a node of, which Python Ray's
  workers run, and where the autoscaler's config is.
"""

from stepstream.runtime.ray.connection import Cluster, open_cluster

__all__ = ["Cluster", "open_cluster"]
