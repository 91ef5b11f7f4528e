"""Whether a cluster's nodes can import stepstream.

Ray reports an actor that it cannot load with pages of its own frames, so the nodes are asked instead.
"""

import contextlib
from collections.abc import Collection

from stepstream.errors import ClusterError
from stepstream.runtime.ray.driver import load
from stepstream.runtime.ray.placement import near
from stepstream.support.units import counted


def require_stepstream(node_ids: Collection[str] | None = None) -> None:
    """Raises ClusterError if one of those nodes, or of all, says that it lacks stepstream."""

    def lacking_python() -> str | None:  # Nested, so that Ray sends its code and not its name.
        import importlib.util
        import sys

        packages = "stepstream", "stepstream_workers", "stepstream_proto"
        return None if all(map(importlib.util.find_spec, packages)) else sys.executable

    ray = load()
    task = ray.remote(max_retries=0)(lacking_python)
    asked = {
        task.options(**near(node["NodeID"])).remote(): node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"] and (node_ids is None or node["NodeID"] in node_ids)
    }
    lacking = []
    for answer in ray.wait(list(asked), num_returns=len(asked), timeout=30)[0] if asked else []:
        with contextlib.suppress(ray.exceptions.RayError):
            if python := ray.get(answer):
                lacking.append((asked[answer], python))
    if lacking:
        (address, python), *others = sorted(lacking)
        more = f", nor on {counted(len(others), 'other node')}" if others else ""
        raise ClusterError(
            f"stepstream is not installed for Ray's Python on the node {address} ({python}){more}. Install "
            "it on every node, or have it shipped: `stepstream submit CONFIG --address http://HEAD:8265`, "
            "with `-- python train.py` for a script"
        ) from None
