"""What a manifest records of the process that made its rows."""

from __future__ import annotations

import hashlib
import importlib.metadata
import platform
import sys
from typing import TYPE_CHECKING, Any

from stepstream.datasets.format.manifest import Built
from stepstream_proto.params import encode_params
from stepstream_workers.loading.ids import SUITES
from stepstream_workers.loading.versions import package_name

if TYPE_CHECKING:
    from stepstream_workers.source import Source


def built_by(source: Source[Any], device: str) -> Built:
    params = source.rules.weights, source.rules.env_params
    weights, env_params = (hashlib.sha256(encode_params(each).data).hexdigest() for each in params)
    spec = {
        name: value for name, value in source.spec.to_data().items() if name != "end_info"
    }  # no row has it
    return Built(spec, weights, env_params, library_versions(), device)


def library_versions() -> dict[str, str]:
    """The versions of the libraries that this process has loaded, and that may decide its rows."""
    versions = {"python": platform.python_version()}
    for name in ("stepstream", "jax", "jaxlib", "numpy", "pyarrow", "ray", *map(package_name, SUITES)):
        if name in sys.modules:
            try:
                versions[name] = str(
                    getattr(sys.modules[name], "__version__", None) or importlib.metadata.version(name)
                )
            except importlib.metadata.PackageNotFoundError:
                versions[name] = "unknown"
    return versions
