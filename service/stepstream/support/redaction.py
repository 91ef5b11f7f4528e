"""Takes credentials out of settings, for messages and for files that get passed around."""

import re
from collections.abc import Mapping
from typing import Any


def public_url(url: str) -> str:
    """The URL without its user, password and query."""
    return re.sub(r"://.*@", "://", url).partition("?")[0].rstrip("/")


def storable(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as checkpoints and datasets record it: without `runtime_env`, which may hold any secret."""
    kept = {key: value for key, value in config.items() if key != "runtime_env"}
    if "://" in (prefill := config["replay"]["prefill"] or ""):
        kept["replay"] = config["replay"] | {"prefill": public_url(prefill)}
    if "://" in (data := (offline := config["replay"].get("offline", {})).get("data") or ""):
        kept["replay"] = kept["replay"] | {"offline": offline | {"data": public_url(data)}}
    return kept
