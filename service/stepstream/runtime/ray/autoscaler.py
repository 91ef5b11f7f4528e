"""How far the connected cluster can grow. Ray has no call for that, so this looks at the head's machine."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import yaml

from stepstream.runtime.ray import connection
from stepstream.runtime.ray.driver import load, running_flags
from stepstream.runtime.ray.peer import this_node_id

_HEAD = "node:__internal_head__"  # The resource that Ray gives its head node.


def gpu_limit() -> float | None:
    """The most GPUs that the autoscaler may bring the cluster to: 0 without one, None if it does not say."""
    with connection.open_cluster() as cluster:
        if cluster.token:  # It is embedded.
            return 0
        ray = load()
        if any(node["NodeID"] == this_node_id() and _HEAD in node["Resources"] for node in ray.nodes()):
            return _limit_on_head(cluster.address)
        task = ray.remote(num_cpus=0, resources={_HEAD: 0.001})(_limit_on_head)
        try:
            return cast(float | None, ray.get(task.remote(cluster.address), timeout=60))
        except ray.exceptions.RayError:  # The head may lack stepstream.
            return None


def _limit_on_head(address: str) -> float | None:
    port = address[address.rindex(":") :]
    flags = next((each for each in running_flags("monitor.py") if each["--gcs-address"].endswith(port)), None)
    if flags is None:  # KubeRay runs its autoscaler in another container, and names each pod's group.
        return None if os.environ.get("RAY_NODE_TYPE_NAME") or os.environ.get("RAY_CLUSTER_NAME") else 0
    if "--autoscaling-config" not in flags:  # It only watches.
        return 0
    try:
        return launcher_gpu_limit(
            yaml.safe_load(Path(flags["--autoscaling-config"]).expanduser().read_bytes())
        )
    except (OSError, yaml.YAMLError):
        return None


def launcher_gpu_limit(launcher: Mapping[str, Any]) -> float | None:
    """The GPUs that a cluster launcher file allows, or None where it leaves them to the cloud to fill in."""
    total = 0.0
    for name, node_type in launcher.get("available_node_types", {}).items():
        workers = node_type.get("max_workers", launcher.get("max_workers", 0))
        resources = node_type.get("resources") or {}
        if workers and not resources:
            return None
        workers = min(workers, launcher.get("max_workers", workers))
        total += resources.get("GPU", 0) * (workers + (name == launcher.get("head_node_type")))
    return total if "available_node_types" in launcher else None
