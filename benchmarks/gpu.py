"""The GPU path: steps stored, against the limits of copying, and each of its choices against an alternative.

It uses one GPU; `make gpu` runs it after the GPU tests. `stored.S.4x2` is four workers on shares of that GPU,
feeding two shards. A `choice` above 1 is faster than its alternative. Without a GPU the same rows run on the
CPU with smaller chunks, which tries the code and judges no goal.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import costs, report
from benchmarks.bench import Bench
from benchmarks.gpu_choices import CHOICES, Choice
from benchmarks.processes import Team, Work
from benchmarks.report import Figure, NotMeasured, Row
from benchmarks.timing import WINDOWS, Rate
from stepstream.runtime.jobs import job_of
from stepstream_workers import device

GPU_CHUNKS = {"S": (65_536, 64), "MLP": (65_536, 64), "P": (512, 64)}
"""Environments and unroll, for chunks of 100 to 250 MB."""
CPU_CHUNKS = {"S": (1024, 128), "MLP": (1024, 128), "P": (32, 128)}
LAYOUTS = {"S": [(1, 1), (4, 2)], "MLP": [(1, 1)], "P": [(1, 1), (4, 2)]}
"""Workers and shards."""
CHUNKS_STORED = 4  # for each worker


def gpu_names() -> list[str]:
    """Asked of the driver's own tool, so that this process holds none of them."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return [] if done.returncode else done.stdout.strip().splitlines()


def _device_copy(gpus: float, n_bytes: int, pinned: bool) -> dict[str, Work]:
    device.prepare(gpus)
    import jax

    change, array = jax.jit(lambda x: x + 1), jax.device_put(np.zeros(n_bytes // 4, np.uint32))
    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host") if pinned else None

    def work() -> int:
        fresh = change(array)  # JAX copies an array only once
        if pinned:
            jax.device_put(fresh, host).block_until_ready()
        else:
            np.asarray(fresh)
        return n_bytes

    return {"copy": work}


def _host_copy(n_bytes: int) -> dict[str, Work]:
    return {"copy": costs.copier(n_bytes)}


class GpuBench:
    def __init__(self, bench: Bench, on_gpu: bool) -> None:
        self._bench, self._on_gpu = bench, on_gpu
        self._small = bench.quick or not on_gpu
        self._copy_bytes = (16 if bench.quick else 256) << 20
        self._widest = device.copy_threads(1, 1)

    def rows(self) -> Iterator[Row]:
        yield Row("limit.device-to-host", "GB/s", functools.partial(self._device_to_host, False))
        yield Row("limit.device-to-host.pinned", "GB/s", functools.partial(self._device_to_host, True))
        yield Row("limit.host-copy", "GB/s", functools.partial(self._host_to_host, 1))
        yield Row("limit.host-copy.parallel", "GB/s", functools.partial(self._host_to_host, self._widest))
        for workload in LAYOUTS:
            for layout in self._layouts(workload):
                name = f"stored.{workload}.{layout[0]}x{layout[1]}"
                yield Row(name, "steps/s", functools.partial(self._stored, workload, layout))
        speed, share = (("≥", 250e6), ("≥", 0.8)) if self._on_gpu else (None, None)
        yield Row("goal.S", "steps/s", lambda: self._stored("S", self._best("S")), speed)
        for workload in ("S", "P"):
            yield Row(f"goal.{workload}.of-limit", "×", functools.partial(self._of_limit, workload), share)
        for name, choice in CHOICES.items():
            yield Row(f"choice.{name}", "×", functools.partial(self._choice, choice))
        for workload in LAYOUTS:
            yield Row(f"alone.{workload}", "steps/s", functools.partial(self._alone, workload))

    def _layouts(self, workload: str) -> list[tuple[int, int]]:
        most = 2 if self._small else 4
        return [(min(workers, most), shards) for workers, shards in LAYOUTS[workload]]

    def _share(self, workers: int) -> float:
        return 1 / workers if self._on_gpu else 0

    def _changes(self, workload: str, layout: tuple[int, int]) -> dict[str, Any]:
        (workers, shards), (envs, unroll) = layout, (GPU_CHUNKS if self._on_gpu else CPU_CHUNKS)[workload]
        return {
            "workers.count": workers,
            "workers.gpus": self._share(workers),
            "workers.envs": envs,
            "workers.unroll": unroll,
            "replay.shards": shards,
            "replay.capacity": CHUNKS_STORED * workers * envs * unroll,
        }

    def _copy(self, build: Any, arguments: tuple[Any, ...], processes: int) -> Figure:
        def measure() -> Rate:
            with Team(build, [arguments] * processes) as team:
                return team.rate("copy", self._bench.sample_s)

        rate = self._bench.once([build.__name__, arguments, processes], measure)
        return Figure.of(rate, f"processes: {processes}", 1e-9)

    def _device_to_host(self, pinned: bool) -> Figure:
        processes = min(4, self._widest)
        return self._copy(_device_copy, (self._share(processes), self._copy_bytes, pinned), processes)

    def _host_to_host(self, processes: int) -> Figure:
        return self._copy(_host_copy, (self._copy_bytes,), processes)

    def _choice(self, choice: Choice) -> Figure:
        """The two take turns, each in a process with half of the GPU's memory."""
        config = self._bench.config(choice.workload, self._changes(choice.workload, (1, 1)))
        job = dataclasses.replace(job_of(config), reset="ended", **choice.both)
        other_job, seconds = dataclasses.replace(job, **choice.job), self._bench.sample_s * 2 / 3
        with (
            Team(choice.build, [(self._share(2), job)]) as chosen,
            Team(functools.partial(choice.build, **choice.arguments), [(self._share(2), other_job)]) as other,
        ):
            turns = [[team.window("work", seconds) for team in (chosen, other)] for _ in range(1 + WINDOWS)]
        del turns[0]  # in which the other may have been compiling
        rates = [report.short(Rate.of(list(side)).median) for side in zip(*turns, strict=True)]
        note = f"{rates[0]} a second, against {rates[1]} with {choice.alternative}"
        return Figure.of(Rate.of([ours / theirs for ours, theirs in turns]), note)

    def _alone(self, workload: str) -> Figure:
        """Computing only, with no copy to the host."""
        changes = self._changes(workload, (1, 1))
        config = self._bench.config(workload, changes)
        note = f"one worker, {config.workers.envs} envs × {config.workers.unroll} steps"
        return Figure.of(self._bench.alone(workload, changes), note)

    def _stored(self, workload: str, layout: tuple[int, int]) -> Figure:
        found = self._bench.stored(workload, self._changes(workload, layout))
        speed = found.steps.median * found.bytes_per_step / 1e9
        return Figure.of(
            found.steps, f"{layout[0]}x{layout[1]}, {speed:.3g} GB/s, bound by {found.bottleneck}"
        )

    def _best(self, workload: str) -> tuple[int, int]:
        rates = {}
        for layout in self._layouts(workload):
            with contextlib.suppress(Exception):  # its own row reports it
                rates[layout] = self._stored(workload, layout).value
        if not rates:
            raise NotMeasured(f"no layout stored {workload}")
        return max(rates, key=rates.__getitem__)

    def _of_limit(self, workload: str) -> Figure:
        """Each limit is taken at its highest."""
        to_host = max(self._device_to_host(pinned).value for pinned in (False, True))
        limit = min(to_host, max(self._host_to_host(processes).value for processes in (1, self._widest)))
        found = self._bench.stored(workload, self._changes(workload, self._best(workload)))
        which = "device-to-host" if limit == to_host else "host-copy"
        return Figure(found.steps.median * found.bytes_per_step / 1e9 / limit, f"{which}, {limit:.3g} GB/s")


def main() -> int:
    options, names = report.parser("benchmarks.gpu", __doc__).parse_args(), gpu_names()
    with Bench(options.quick) as bench:
        rows = list(GpuBench(bench, bool(names)).rows())
        return report.exit_code(report.run(rows, options, names[0] if names else "no GPU"))


if __name__ == "__main__":
    raise SystemExit(main())
