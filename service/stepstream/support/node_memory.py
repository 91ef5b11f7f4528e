"""How much memory this node lets a service use."""

import itertools
import os
from pathlib import Path

from stepstream.errors import ConfigError
from stepstream_workers import cgroups

_RAY_THRESHOLD = 0.95


def memory_limit(proc: Path = Path("/proc/self")) -> int:
    """The usable bytes: those of this machine, container or batch job, up to where Ray kills actors."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = cgroups.limits("memory", proc, ["memory.max"], ["memory.limit_in_bytes"])
    return int(min([physical, *itertools.chain(*limits)]) * _kill_threshold())


def check_replay_fits(needed: int, capacity: int, step_bytes: float) -> None:
    """Raises ConfigError unless this node can hold `needed` bytes, its part of `capacity` steps."""
    if needed > (limit := memory_limit()):
        raise ConfigError(
            f"replay.capacity={capacity:_} needs {needed / 2**30:,.1f} GiB of memory on a node that has "
            f"{limit / 2**30:,.1f} GiB to use ({step_bytes:,.0f} bytes a step, and a service may take "
            f"{_kill_threshold():.0%} of a node); lower it, or spread it over more nodes with replay.shards"
        )


def _kill_threshold() -> float:
    if os.environ.get("RAY_memory_monitor_refresh_ms") == "0":  # noqa: SIM112 (Ray's spelling)
        return 1.0
    return min(1.0, float(os.environ.get("RAY_memory_usage_threshold") or _RAY_THRESHOLD))  # noqa: SIM112
