"""What a start costs, each time in a fresh Python. The sides take turns, after one untimed start each.

  first-batch   seconds from starting Python to a batch of workload S, with compiled programs in the cache;
                `other` is Ray's backend in the checkout that --against names, such as an earlier release
  first-update  seconds to the end of a learner's first round, for a PPO and a DQN of `benchmarks.training`;
                `one-file` is its loop in one jax.jit, which has no cache of compiled programs
  memory        the most that the process has held after 20 such rounds

The DQN rows need flashbax, as in `benchmarks.training`.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks import report
from benchmarks.report import Figure, NotMeasured, Row
from benchmarks.timing import PATIENCE_S, Rate

WORKLOAD = {"env": "cartpole-control", "frame_stack": {"n_frames": 4}, "workers": {"gpus": 0}}
FIRST_BATCH = """
import json, sys, time
import stepstream

with stepstream.start(json.loads(sys.argv[1])) as run:
    run.sample(256)
    print(time.time(), 0)
"""
FIRST_UPDATE = r"""
import contextlib, importlib, re, sys, time

name, backend = sys.argv[1:]
algorithm = importlib.import_module(f"benchmarks.training.{name}")
case = algorithm.Case("gymnax/CartPole-v1", *{"ppo": (64, 64), "dqn": (256, 64, 1)}[name])
if backend == "one-file":
    opened = contextlib.nullcontext(algorithm.one_process(case))
else:
    opened = algorithm.through_service(case, *{"ppo": [0], "dqn": []}[name], backend=backend)
with opened as side:
    side.train(1)
    done = time.time()
    side.train(19)
    print(done, re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
"""
Start = Callable[[], tuple[float, float]]


def fresh(program: str, *arguments: str, path: str = "") -> tuple[float, float]:
    """The seconds until the program's mark, and the gigabytes that it reports."""
    variables = os.environ | ({"PYTHONPATH": path} if path else {})
    variables.pop("RAY_ADDRESS", None)
    command, began = [sys.executable, "-c", program, *arguments], time.time()
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, env=variables)
    if "No module named" in done.stderr:
        raise NotMeasured(done.stderr.splitlines()[-1])
    if done.returncode:
        raise RuntimeError(done.stderr)
    mark, kibibytes = map(float, done.stdout.split()[-2:])
    return mark - began, kibibytes * 1024 / 1e9


def in_turns(sides: Mapping[str, Start], turns: int) -> dict[str, list[tuple[float, float]]]:
    rounds = [{name: start() for name, start in sides.items()} for _ in range(turns + 1)]
    return {name: [each[name] for each in rounds[1:]] for name in sides}


def rows(against: Path | None, quick: bool) -> Iterator[Row]:
    @functools.cache
    def taken(what: str) -> dict[str, list[tuple[float, float]]]:
        if what != "batch":
            names = "inline", "one-file", "ray"
            return in_turns(
                {name: functools.partial(fresh, FIRST_UPDATE, what, name) for name in names},
                1 if quick else 3,
            )
        sides: dict[str, Start] = {
            name: functools.partial(fresh, FIRST_BATCH, json.dumps(WORKLOAD | {"backend": name}))
            for name in ("inline", "ray")
        }
        if against is not None:
            path = os.pathsep.join(str(against / top) for top in ("proto", "workers", "service"))
            sides["other"] = functools.partial(fresh, FIRST_BATCH, json.dumps(WORKLOAD), path=path)
        return in_turns(sides, 1 if quick else 5)

    def figure(what: str, column: int, side: str, over: str | None = None) -> Figure:
        values = [each[column] for each in taken(what)[side]]
        if over is not None:
            values = [value / each[column] for value, each in zip(values, taken(what)[over], strict=True)]
        return Figure.of(Rate.of(values))

    def row(name: str, unit: str, *arguments: object, most: float | None = None) -> Row:
        return Row(name, unit, functools.partial(figure, *arguments), most and ("≤", most))

    for side in "inline", "ray":
        yield row(f"first-batch.{side}", "s", "batch", 0, side)
    yield row("first-batch.inline.of-ray", "×", "batch", 0, "inline", "ray", most=0.4)
    if against is not None:
        yield row("first-batch.other", "s", "batch", 0, "other")
        yield row("first-batch.ray.of-other", "×", "batch", 0, "ray", "other", most=1)
    for name in "ppo", "dqn":
        for side in "inline", "one-file", "ray":
            yield row(f"first-update.{name}.{side}", "s", name, 0, side)
        for side in "inline", "one-file":
            yield row(f"memory.{name}.{side}", "GB", name, 1, side)
        yield row(f"memory.{name}.inline.of-one-file", "×", name, 1, "inline", "one-file", most=1.25)


def main() -> int:
    parser = report.parser("benchmarks.starting", __doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version, to start on Ray")
    options = parser.parse_args()
    if options.against and not (options.against / "service/stepstream").is_dir():
        parser.error(f"--against {options.against} is no checkout of stepstream")
    return report.exit_code(report.run(list(rows(options.against, options.quick)), options))


if __name__ == "__main__":
    raise SystemExit(main())
