"""Sets a worker process up for its device. Call `prepare` before anything in the process uses JAX."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

GPU_MEMORY = 0.9
"""The part of a GPU's memory that its workers divide; CUDA's contexts need the rest."""
CACHE_BYTES = 1 << 30
"""The most that stepstream's own folder of compiled programs keeps."""


class DeviceError(RuntimeError):
    """The worker was given a GPU that it cannot use."""


def variables(gpus: float, threads: int) -> dict[str, str]:
    """The environment for a process with that share of a GPU, or with that many CPU threads."""
    if gpus:
        return {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{GPU_MEMORY * gpus:.4f}", "JAX_PLATFORMS": ""}
    # Left alone, XLA starts a thread for every core in every worker, which halves their speed.
    return {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "PJRT_NPROC": str(threads)}


def avoid_wrong_sums() -> None:
    """On a CPU, jaxlib 0.10.2 gets some fused sums wrong past 32,768 rows. Call it before JAX starts.

    See https://github.com/jax-ml/jax/issues/39103. Version 0.11.0 is included as a precaution.
    """
    flag, flags = "--xla_cpu_experimental_ynn_fusion_type", os.environ.get("XLA_FLAGS", "")
    if importlib.metadata.version("jaxlib") in ("0.10.2", "0.11.0") and flag not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {flag}=-reduce".strip()


def cpu_threads(workers_on_node: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // max(1, workers_on_node))


def prepare(gpus: float, threads: int = 1) -> str:
    """Starts JAX on the GPU share or the CPU, with the compilation cache on. Returns the device's name."""
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses to start where both spellings are set
    os.environ.update(variables(gpus, threads))
    avoid_wrong_sums()
    import jax

    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])  # in case JAX was imported already
    _use_compilation_cache()
    if not gpus:
        return "cpu"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        device = jax.devices("gpu")[0]
    except RuntimeError as error:
        raise DeviceError(
            f"this worker was given GPU {visible} (workers.gpus={gpus:g}), but JAX cannot use it: {error}\n"
            'Install JAX for CUDA on its node (pip install ".[cuda]"), or set workers.gpus=0.'
        ) from None
    return f"gpu:{visible} ({device.device_kind})"


def _use_compilation_cache() -> None:
    import jax

    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepstream", "jax")
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # no home, or a read-only one: compile each time
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        _trim(folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _write_entries_whole()


def _trim(folder: Path) -> None:
    """Deletes the oldest entries beyond CACHE_BYTES."""
    with contextlib.suppress(OSError):  # another worker is trimming too
        entries, total = [(path.stat(), path) for path in folder.glob("*-cache")], 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += stat.st_size
            if total > CACHE_BYTES:
                path.unlink()


def _write_entries_whole() -> None:
    """JAX writes a cache entry in place: a worker can read half of one, or die and leave half for good.

    It has no setting for this, so its writer is wrapped to write aside and rename.
    """
    cache = getattr(sys.modules.get("jax._src.lru_cache"), "LRUCache", None)
    if cache is None or hasattr(put := cache.put, "__wrapped__"):
        return

    @functools.wraps(put)
    def put_whole(self: Any, key: str, value: bytes) -> None:
        folder = str(getattr(self, "path", ""))
        if getattr(self, "eviction_enabled", True) or not os.path.isdir(folder):  # it locks, or is remote
            put(self, key, value)
            return
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as scratch:
            aside = copy.copy(self)
            aside.path = Path(scratch)
            put(aside, key, value)
            for entry in aside.path.iterdir():
                entry.replace(Path(folder, entry.name))

    cache.put = put_whole
