"""stepstream against its targets, on this machine's CPUs, with two workers and one shard.

  S         CartPole, 4 frames, a random policy, room for 1M steps
  MLP       S with a 2×64 policy
  P         4 frames of 84×84 noise, room for 100k steps
  loop      gymnax's step under vmap, jit and scan in one process, with no replay
  alone     the workers' compiled unroll, in as many processes, with nothing stored
  stored    steps that reach replay; under `network`, by Ray's calls, as they do between nodes
  sampled   rows that reach a learner in batches of 256; workers are held unless `collecting`
  streamed  steps that reach a learner from a queue, as whole chunks

A rate is the median of three windows, and its note begins with the lowest and the highest. `alone` and
`stored` take turns for seven windows each, and `of-alone` is the median of those seven ratios.
"""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import costs, report, service
from benchmarks.bench import BETWEEN_NODES, PRIORITIZED, Bench, Changes
from benchmarks.report import Figure, Row, short
from benchmarks.timing import rate

LARGE = {"replay.capacity": 10_000_000}


def collecting(bench: Bench, workload: str, share: float, most_bytes: float | None) -> Iterator[Row]:
    def paired() -> service.Paired:
        return bench.paired(workload)

    def network() -> Figure:
        found = bench.stored(workload, BETWEEN_NODES)
        return Figure.of(found.steps, f"the shard takes {found.shard_cores:.0%} of a core")

    def of_loop() -> Figure:
        return Figure(paired().stored.median / bench.loop()[0].median)

    yield Row(f"alone.{workload}", "steps/s", lambda: Figure.of(paired().alone))
    yield Row(f"stored.{workload}", "steps/s", lambda: Figure.of(paired().stored))
    yield Row(f"stored.{workload}.of-alone", "×", lambda: Figure.of(paired().share), ("≥", share))
    if workload == "S":
        yield Row("stored.S.of-loop", "×", of_loop, ("≥", 2))
    if most_bytes:
        size = "≤", most_bytes
        yield Row(f"bytes.{workload}", "a step", lambda: Figure(paired().bytes_per_step), size)
    yield Row(f"network.stored.{workload}", "steps/s", network)


def sampling(bench: Bench, sampler: str, changes: Changes, least: float) -> Iterator[Row]:
    def quiet() -> Figure:
        return Figure.of(bench.sampled("S", changes).rows)

    def busy() -> Figure:
        found = bench.sampled("S", changes, held=False)
        return Figure.of(found.rows, f"while {short(found.steps_stored)} steps/s are stored")

    def slowdown() -> Figure:
        small, large = quiet().value, bench.sampled("S", (changes or {}) | LARGE).rows.median
        return Figure(small / large, f"{short(large)} rows/s at 10× the capacity, against {short(small)}")

    yield Row(f"sampled.S.{sampler}", "rows/s", quiet, ("≥", least))
    yield Row(f"capacity.{sampler}", "× slower", slowdown, ("≤", 1.5))
    yield Row(f"collecting.S.{sampler}", "rows/s", busy)


def rows(bench: Bench) -> Iterator[Row]:
    def many_workers() -> Figure:
        count = 3 if bench.quick else 16
        few = bench.stored("S", LARGE).steps.median  # 1M steps would not hold a chunk from each of 16
        many = bench.stored("S", LARGE | {"workers.count": count}).steps.median
        return Figure(few / many, f"{short(many)} steps/s from {count} workers, {short(few)} from 2")

    def delay() -> service.Delay:
        config, repeats = bench.config("table"), 2 if bench.quick else 7
        return bench.on_ray("delay", lambda: service.publish_delay(config, bench.collect_s, repeats))

    def delay_beyond() -> Figure:
        found = delay()
        beyond = found.seconds.median - 3 * found.unroll_s
        return Figure(1e3 * beyond, f"an unroll takes {1e3 * found.unroll_s:.1f} ms")

    def streamed() -> Figure:
        config = bench.config("S", {"replay.mode": "queue"})
        return Figure.of(bench.on_ray("streamed", lambda: service.streamed(config, bench.collect_s)))

    uncompressed = BETWEEN_NODES | {"replay.compress": False}  # blank frames would shrink to nothing

    def ingest() -> Figure:
        found = bench.stored("blank", uncompressed)
        return Figure.of(found.steps, "blank 84×84 frames, through Ray", found.bytes_per_step / 1e9)

    def ingest_per_core() -> Figure:
        cores = bench.stored("blank", uncompressed).shard_cores
        return Figure(ingest().value / cores, "for each core that the shard's own process takes")

    def ray_call() -> Figure:
        calls = bench.on_ray("calls", lambda: costs.ray_calls(bench.sample_s / 2))
        return Figure(1e3 / calls.median, "there and back", (1e3 / calls.high, 1e3 / calls.low))

    def host_copy() -> Figure:
        return Figure.of(rate(costs.copier(256 << 20), bench.sample_s / 2), "one thread, 256 MB", 1e-9)

    yield Row("loop.S", "steps/s", lambda: Figure.of(*bench.loop()))
    yield from collecting(bench, "S", 0.75, 40)
    yield from collecting(bench, "MLP", 0.85, None)
    yield from collecting(bench, "P", 0.85, 7800)
    yield from sampling(bench, "uniform", None, 2e6)
    yield from sampling(bench, "prioritized", PRIORITIZED, 400e3)
    yield Row("sampled.P", "rows/s", lambda: Figure.of(bench.sampled("P").rows))
    yield Row("network.sampled.S", "rows/s", lambda: Figure.of(bench.sampled("S", BETWEEN_NODES).rows))
    yield Row("network.sampled.P", "rows/s", lambda: Figure.of(bench.sampled("P", BETWEEN_NODES).rows))
    yield Row("streamed.S", "steps/s", streamed)
    yield Row("workers", "× lower", many_workers, ("≤", 1.3))
    yield Row("weights.delay", "ms", lambda: Figure.of(delay().seconds, "10 MB, to a stored step", 1e3))
    yield Row("weights.beyond-3-unrolls", "ms", delay_beyond, ("≤", 100))
    yield Row("cost.host-copy", "GB/s", host_copy)
    yield Row("cost.ingest", "GB/s", ingest)
    yield Row("cost.ingest.per-core", "GB/s", ingest_per_core)
    yield Row("cost.ray-call", "ms", ray_call)


def main() -> int:
    options = report.parser("benchmarks", __doc__).parse_args()
    with Bench(options.quick) as bench:
        return report.exit_code(report.run(list(rows(bench)), options))


if __name__ == "__main__":
    raise SystemExit(main())
