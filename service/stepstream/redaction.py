"""What is left of settings once credentials are out, for messages and for files that get passed around."""

import re
from collections.abc import Mapping
from typing import Any


def public_url(url: str) -> str:
    return re.sub(r"://.*@", "://", url).partition("?")[0].rstrip("/")


def storable(config: Mapping[str, Any]) -> dict[str, Any]:
    """`runtime_env` is left out whole, since its variables may hold anything."""
    kept = {key: value for key, value in config.items() if key != "runtime_env"}
    if "://" in (prefill := config["replay"]["prefill"] or ""):
        kept["replay"] = config["replay"] | {"prefill": public_url(prefill)}
    return kept
