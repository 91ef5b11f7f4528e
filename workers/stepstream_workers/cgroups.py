"""The control groups by which Linux limits a container's or a batch job's processes."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _folders(controller: str, proc: Path) -> Iterator[Path]:
    """The folders of a process's cgroup and of those above it, in v1 and v2. Off Linux there are none."""
    try:
        memberships, mounts = (os.fsdecode((proc / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except FileNotFoundError:
        return
    lines = (line.split(":", 2) for line in memberships.splitlines())
    groups = {name: Path(path) for _, names, path in lines for name in names.split(",")}
    for mount in map(str.split, mounts.splitlines()):
        root, folder, kind, options = mount[3], mount[4], mount[-3], mount[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            group = groups.get("" if kind == "cgroup2" else controller)
            # A container mounts only its own part of the tree.
            below = group.relative_to(root) if group and group.is_relative_to(root) else Path()
            yield from (Path(folder, each) for each in (below, *below.parents))


def limits(controller: str, proc: Path, *spellings: list[str]) -> Iterator[list[int]]:
    """The numbers that make up each limit that a process's cgroups set.

    Args:
        controller: "cpu" or "memory".
        proc: the process's folder, such as `/proc/self`.
        spellings: the files that hold the numbers, for each version of cgroups.
    """
    for folder, names in itertools.product(_folders(controller, proc), spellings):
        with contextlib.suppress(OSError, ValueError):  # no limit is "max", or no file
            yield [int(word) for name in names for word in (folder / name).read_text().split()]


def cpu_quota(proc: Path = Path("/proc/self")) -> float:
    """How many cores' worth of time the process's cgroups allow it. Infinite if they set no limit."""
    found = limits("cpu", proc, ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((quota / period for quota, period in found if quota > 0), default=math.inf)


def usable_cores() -> int:
    """How many cores this process can keep busy: those that it may run on, within its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))
