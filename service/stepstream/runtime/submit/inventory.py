"""A program that runs on the cluster before the job, and prints its Python and its installed packages.

Any Python may be the one to start it, so it uses only the standard library.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import json
import os
import shlex
import sys

MARK = "stepstream answer: "
_FLAG = "--python_worker_command="


def rays_python() -> str:
    """The Python of Ray's workers, which is on PATH only if its environment was active at `ray start`."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            with open(f"/proc/{pid}/cmdline", errors="replace") as file:
                for argument in file.read().split("\0"):
                    if argument.startswith(_FLAG):
                        return shlex.split(argument[len(_FLAG) :])[0]
            with open(f"/proc/{pid}/stat", errors="replace") as file:
                pid = int(file.read().rpartition(")")[2].split()[1])
    return sys.executable


def packages() -> dict[str, str]:
    """The version of each package that would be imported. A failed install may leave one without a name."""
    found = [each.metadata for each in importlib.metadata.distributions()]
    return {each["Name"]: each["Version"] for each in reversed(found) if each and "Name" in each}


def gpu_nodes() -> list[list[str]]:
    """The names of the packages on each node that has a GPU."""
    ray = importlib.import_module("ray")
    ray.init()
    on = importlib.import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    task = ray.remote(num_cpus=0, memory=1)(packages)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    asked = [task.options(scheduling_strategy=on(node, soft=True)).remote() for node in nodes]
    return [list(found) for found in ray.get(asked)]


if __name__ == "__main__":
    if "again" in sys.argv:
        found = {"python": sys.executable, "version": sys.version_info[:3], "packages": packages()}
        print(MARK + json.dumps({**found, "gpu_nodes": gpu_nodes() if "gpus" in sys.argv else []}))
    else:
        python = rays_python()
        os.execv(python, [python, __file__, "again", *sys.argv[1:]])
