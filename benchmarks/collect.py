"""Collecting workload S to a local disk with two workers. Each job is a fresh process with its own Ray.

  disk      steps that reach committed Parquet, over 50M; either of its two targets is enough
  read      one process, with that dataset in the page cache
  memory    the peak of the job's whole process tree (PSS), over 50M and over 500M steps (8 GB of disk)
  billion   only with --billion (16 GB of disk): 1B steps undisturbed, then again with workers and the whole
            job killed along the way; every file of the two must have the same checksum

Datasets are deleted as soon as they have been measured.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pyarrow.parquet as pq

import stepstream
from benchmarks import report, workloads
from benchmarks.bench import Bench
from benchmarks.report import Figure, NotMeasured, Row, short
from benchmarks.timing import PATIENCE_S, wait_until
from stepstream.collection import Collected
from stepstream.datasets import Progress

Kill = tuple[float, Any]
"""At that share of the steps: a worker's number, or "job"."""

_BYTES_A_STEP = 17
_SAMPLE_S = 0.5
_KILLS: list[Kill] = [(0.1, 0), (0.25, 1), (0.4, "job"), (0.55, 1), (0.7, "job"), (0.85, 0)]
_QUICK_KILLS: list[Kill] = [(0.05, 0), (0.4, "job")]


class Ended(NamedTuple):
    collected: Collected | None
    """None if the job was killed."""
    kills: int
    peak_bytes: int
    cpu_s_a_step: float
    """The workers', from the first report to the last."""


def job(out: str, steps: int, quick: bool, kills: list[Kill]) -> None:
    """In the child: collects, kills on schedule, and prints a line of JSON for each event."""
    config = workloads.config("S", quick, {"dataset.part_steps": 200_000 if quick else None})

    def hear(progress: Progress) -> None:
        with contextlib.suppress(psutil.Error):
            cpu_s = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in progress.pids if pid)
            print(json.dumps({"steps": progress.steps, "cpu_s": cpu_s}), flush=True)
        if kills and kills[0][0] <= progress.steps / progress.total < 1:
            pid = os.getpid() if kills[0][1] == "job" else progress.pids[kills[0][1]]
            if pid is not None:
                print(json.dumps({"killed": kills.pop(0)}), flush=True)
                os.kill(pid, signal.SIGKILL)

    done = stepstream.collect(config, steps, out, resume=True, address="local", progress=hear)
    print(json.dumps({"collected": done}), flush=True)


def run_job(out: Path, steps: int, quick: bool, kills: Sequence[Kill] = ()) -> Ended:
    program = "import json, sys, benchmarks.collect as c; c.job(*json.loads(sys.argv[1]))"
    command = [sys.executable, "-c", program, json.dumps([str(out), steps, quick, kills])]
    peak, seen = 0, set()
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log) as child:
        try:
            process, heard = psutil.Process(child.pid), (0, time.monotonic())
            while child.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    seen.update(family)
                    peak = max(peak, sum(map(_memory, family)))
                if (size := os.fstat(log.fileno()).st_size) > heard[0]:
                    heard = size, time.monotonic()
                elif time.monotonic() - heard[1] > 2 * PATIENCE_S:
                    raise TimeoutError(f"the job reported nothing for {2 * PATIENCE_S:g} s")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_SAMPLE_S)
        finally:
            child.kill()
        log.seek(0)
        events = [json.loads(line) for line in log if line.startswith(b"{")]
    wait_until(lambda: not any(map(_is_alive, seen)), "the job's processes to end")
    killed = [event["killed"] for event in events if "killed" in event]
    if child.returncode and not (killed and killed[-1][1] == "job"):
        raise RuntimeError(f"the job ended with code {child.returncode}")
    reports = [event for event in events if "steps" in event]
    made, cpu_s = (reports[-1][key] - reports[0][key] for key in ("steps", "cpu_s"))
    collected = Collected(*events[-1]["collected"]) if not child.returncode else None
    return Ended(collected, len(killed), peak, cpu_s / max(1, made))


def _memory(process: psutil.Process) -> int:
    try:
        info = process.memory_full_info()
    except psutil.Error:
        return 0
    return int(getattr(info, "pss", info.rss))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def scratch(parent: Path, steps: int) -> Iterator[Path]:
    needed, free = steps * _BYTES_A_STEP + 10**9, shutil.disk_usage(parent).free
    if free < needed:
        raise NotMeasured(
            f"needs {needed / 1e9:.0f} GB in {parent}, which has {free / 1e9:.0f}; see --folder"
        )
    with tempfile.TemporaryDirectory(prefix="stepstream-collect-", dir=parent) as folder:
        yield Path(folder)


def read_rates(folder: Path) -> dict[str, float]:
    """Rows a second, from the call to the last of up to 20M rows."""
    dataset, rates = stepstream.open_dataset(folder), {}
    readers: dict[str, Iterator[int]] = {
        "steps": (batch.step.reward.size for batch in dataset.steps()),
    }
    for name, reader in readers.items():
        began, rows = time.perf_counter(), 0
        for count in reader:
            if (rows := rows + count) >= 20_000_000:
                break
        rates[name] = rows / (time.perf_counter() - began)
    began = time.perf_counter()
    dataset.verify()
    return rates | {"verify": len(dataset) / (time.perf_counter() - began)}


def rows(bench: Bench, parent: Path) -> Iterator[Row]:
    few, many = (1_000_000, 3_000_000) if bench.quick else (50_000_000, 500_000_000)

    def measured(steps: int) -> tuple[Ended, Collected, dict[str, float]]:
        def measure() -> tuple[Ended, Collected, dict[str, float]]:
            bench.stop_ray()
            with scratch(parent, steps) as folder:
                ended = run_job(folder, steps, bench.quick)
                assert ended.collected is not None
                return ended, ended.collected, read_rates(folder) if steps == few else {}

        return bench.once(["collect", steps], measure)

    def disk(steps: int = few) -> Figure:
        done = measured(steps)[1]
        return Figure(
            done.steps / done.seconds, f"{short(done.steps)} steps, with compiling and the last sync"
        )

    def of_replay() -> Figure:
        stored = bench.stored("S").steps.median
        return Figure(disk().value / stored, f"of {short(stored)} steps/s into replay")

    def memory(steps: int) -> Figure:
        note = f"{short(steps)} steps, at {short(disk(steps).value)} steps/s"
        return Figure(measured(steps)[0].peak_bytes / 1e6, note)

    yield Row("disk.S", "steps/s", disk, ("≥", 4e6))
    yield Row("disk.S.of-replay", "×", of_replay, ("≥", 0.5))
    yield Row("disk.S.cpu", "ns/step", lambda: Figure(1e9 * measured(few)[0].cpu_s_a_step, "in the workers"))
    yield Row("disk.S.bytes", "a step", lambda: Figure(measured(few)[1].nbytes / measured(few)[1].steps))
    for name, note in ("steps", "in order"), ("verify", "SHA-256"):
        yield Row(f"read.{name}", "rows/s", lambda n=name, note=note: Figure(measured(few)[2][n], note))
    yield Row("memory.few", "MB", lambda: memory(few))
    yield Row("memory.many", "MB", lambda: memory(many))
    yield Row("memory.growth", "×", lambda: Figure(memory(many).value / memory(few).value), ("≤", 1.2))


def billion_rows(bench: Bench, parent: Path) -> Iterator[Row]:
    steps = 3_000_000 if bench.quick else 1_000_000_000

    def run(kills: list[Kill]) -> tuple[Figure, Collected, dict[str, str], float]:
        with scratch(parent, steps) as folder:
            began, made, done = time.perf_counter(), 0, None
            while done is None:
                done, count, *_ = run_job(folder, steps, bench.quick, kills[made:])
                made += count
            seconds, jobs = time.perf_counter() - began, sum(whom == "job" for _, whom in kills[:made])
            if made < len(kills):
                raise RuntimeError(f"the run ended after only {made} of its {len(kills)} kills")
            began, dataset = time.perf_counter(), stepstream.open_dataset(folder)
            dataset.verify()
            found = sum(pq.read_metadata(path).num_rows for path in folder.glob("*.parquet"))
            if not found == len(dataset) == done.steps >= steps:
                raise RuntimeError(f"the files have {found:,} rows, and the dataset {len(dataset):,}")
            note = f"{found:,} steps, start-up included; {made - jobs} kills of a worker, {jobs} of the job"
            checksums = {part.name: part.sha256 for part in dataset.manifest.parts}
            return Figure(seconds, note), done, checksums, time.perf_counter() - began

    def calm() -> tuple[Figure, Collected, dict[str, str], float]:
        return bench.once("calm", lambda: run([]))

    def killed() -> tuple[Figure, Collected, dict[str, str], float]:
        return bench.once("killed", lambda: run(_QUICK_KILLS if bench.quick else _KILLS))

    def differing() -> Figure:
        one, other = calm()[2], killed()[2]
        count = sum(one.get(name) != other.get(name) for name in {*one, *other})
        return Figure(count, f"of {len(one)}, by SHA-256, between the two runs")

    yield Row("billion.undisturbed", "s", lambda: calm()[0])
    yield Row("billion.killed", "s", lambda: killed()[0])
    yield Row(
        "billion.size", "GB", lambda: Figure(killed()[1].nbytes / 1e9, f"{killed()[1].episodes:,} episodes")
    )
    yield Row("billion.verify", "s", lambda: Figure(killed()[3], "every file matches its checksum"))
    yield Row("billion.differing", "parts", differing, ("≤", 0))


def main() -> int:
    parser = report.parser("benchmarks.collect", __doc__)
    parser.add_argument("--billion", action="store_true", help="the long run with kills, and nothing else")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()), help="where to write")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"--folder {options.folder} is not a folder")
    with Bench(options.quick) as bench:
        chosen = (billion_rows if options.billion else rows)(bench, options.folder)
        return report.exit_code(report.run(list(chosen), options))


if __name__ == "__main__":
    raise SystemExit(main())
