"""Sets a worker process up for its device. Call `prepare` before anything in the process uses JAX."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from stepstream_workers import cgroups
from stepstream_workers.environ import with_variables
from stepstream_workers.loading.job import JobError

GPU_MEMORY = 0.9
"""The part of a GPU's memory that its workers may take between them; CUDA's contexts need the rest."""
MAX_COPY_THREADS = 8
"""At several GB/s each, these outrun a PCIe link."""
CACHE_BYTES = 1 << 30
"""The most that stepstream's own folder of compiled programs keeps."""
CACHE_AGE_S = 7 * 24 * 3600
"""How long it keeps an entry. JAX passes over one that is half written, but never replaces it."""

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_FRACTIONS = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"  # JAX refuses to start with both
_threads = 0


def variables(gpus: float, threads: int) -> dict[str, str]:
    """The variables to set in a process with that share of a GPU, or with that many CPU threads.

    On a GPU it takes memory as needed, up to its share, unless the user's own variables say otherwise.
    """
    if gpus:
        chosen = {"JAX_PLATFORMS": "", _PREALLOCATE: os.environ.get(_PREALLOCATE) or "false"}
        if not any(map(os.environ.get, _FRACTIONS)):
            chosen[_FRACTIONS[0]] = f"{GPU_MEMORY * gpus:.4f}"
        return chosen
    # Left alone, XLA starts a thread for every core in every worker, which halves their speed.
    return {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "PJRT_NPROC": str(threads)}


def without_preallocation() -> contextlib.AbstractContextManager[None]:
    """If JAX starts inside the block, it takes GPU memory only as needed, unless the user says otherwise."""
    return with_variables({_PREALLOCATE: os.environ.get(_PREALLOCATE, "false")})


def copy_threads(gpus: float, workers_on_node: int) -> int:
    """How many threads a worker copies a chunk with. Only a GPU worker has idle cores for that."""
    return min(cpu_threads(workers_on_node), MAX_COPY_THREADS) if gpus else 1


def cpu_threads(workers_on_node: int) -> int:
    """One worker's share of the cores that this process may use, within a container's quota of CPU time."""
    return max(1, cgroups.usable_cores() // max(1, workers_on_node))


def own_threads() -> int:
    """How many threads this process may keep busy: in a worker, what `prepare` was given."""
    return _threads or cpu_threads(1)


def prepare(gpus: float, threads: int = 1) -> str:
    """Starts JAX on the GPU share or the CPU, with the compilation cache on. Returns the device's name."""
    global _threads
    _threads = threads
    os.environ.update(variables(gpus, threads))
    import jax

    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])  # in case JAX was imported already
    if not jax.config.jax_compilation_cache_dir and (folder := cache_folder()):  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(folder))
        trim(folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # Or a repeatable job could be handed the kernels that another job chose by timing.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if not gpus:
        return "cpu"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        device = jax.devices("gpu")[0]
    except RuntimeError as error:
        raise JobError(
            f"this worker was given GPU {visible} (workers.gpus={gpus:g}), but JAX cannot use it: {error}\n"
            'Install JAX for CUDA on its node (pip install "jax[cuda13]"), or set workers.gpus=0.'
        ) from None
    return f"gpu:{visible} ({device.device_kind})"


def cache_folder() -> Path | None:
    """stepstream's folder of compiled programs. None if there is no home, or a read-only one."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepstream", "jax")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder


def trim(folder: Path) -> None:
    """Deletes the entries that are older than CACHE_AGE_S, and the oldest beyond CACHE_BYTES."""
    with contextlib.suppress(OSError):  # another worker is trimming too
        entries, total = [(path.stat(), path) for path in folder.glob("*-cache")], 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += stat.st_size
            if total > CACHE_BYTES or time.time() - stat.st_mtime > CACHE_AGE_S:
                path.unlink()
