"""A benchmark's rows: picking them, printing each as it is measured, and saving them as JSON."""

from __future__ import annotations

import argparse
import fnmatch
import json
import operator
import os
import platform
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import Rate

FORMAT = 1
_RULES = {"≥": operator.ge, "≤": operator.le}


class NotMeasured(RuntimeError):
    """This machine or installation lacks something that the figure needs."""


class Figure(NamedTuple):
    value: float
    note: str = ""
    spread: tuple[float, float] | None = None

    @staticmethod
    def of(rate: Rate, note: str = "", scale: float = 1) -> Figure:
        return Figure(rate.median * scale, note, (rate.low * scale, rate.high * scale))


class Row(NamedTuple):
    name: str
    unit: str
    measure: Callable[[], Figure]
    target: tuple[str, float] | None = None
    """≥ or ≤, and the bound."""


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        f"python -m {module}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument(
        "--only", nargs="+", metavar="ROW", help="rows by name, by leading parts (stored.S) or by pattern"
    )
    made.add_argument("--list", action="store_true", help="name the rows, and measure nothing")
    made.add_argument("--quick", action="store_true", help="a smoke run, whose figures mean nothing")
    made.add_argument("--json", type=Path, metavar="FILE", help="also save the rows there")
    return made


def pick(rows: Sequence[Row], patterns: Sequence[str] | None) -> list[Row]:
    def matches(row: Row, pattern: str) -> bool:
        return fnmatch.fnmatchcase(row.name, pattern) or row.name.startswith(f"{pattern}.")

    for pattern in patterns or ():
        if not any(matches(row, pattern) for row in rows):
            raise SystemExit(f"--only {pattern} matches no row; --list names them")
    return [row for row in rows if not patterns or any(matches(row, pattern) for pattern in patterns)]


def run(rows: Sequence[Row], options: argparse.Namespace, accelerator: str = "") -> dict[str, Any]:
    """Measures the picked rows in order. One that fails is reported, and the rest still run."""
    rows = pick(rows, options.only)
    if options.list:
        print(*(row.name for row in rows), sep="\n")
        raise SystemExit(0)
    if options.json:
        try:
            options.json.touch()
        except OSError as error:
            raise SystemExit(f"--json {options.json} cannot be written: {error.strerror}") from None
    width, began = max(len(row.name) for row in rows), time.monotonic()
    where = ", ".join(filter(None, (accelerator, machine())))
    report: dict[str, Any] = {"format": FORMAT, "quick": options.quick, "machine": where, "rows": {}}
    print(where + ("; a smoke run, so no target is judged" if options.quick else ""))
    print(f"{'row':<{width}} {'figure':>8} {'':<8} {'target':<8} {'':<12} note", flush=True)
    for row in rows:
        entry = report["rows"][row.name] = _measure(row, judge=not options.quick)
        value = "" if entry["value"] is None else short(entry["value"])
        target = f"{row.target[0]} {short(row.target[1])}" if row.target else ""
        spread = "–".join(map(short, entry["spread"] or ()))
        note = "; ".join(filter(None, (spread, entry["note"])))
        line = f"{row.name:<{width}} {value:>8} {row.unit:<8} {target:<8} {entry['verdict']:<12} {note}"
        print(line.rstrip(), flush=True)
        report["seconds"] = round(time.monotonic() - began, 1)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    verdicts = [entry["verdict"] for entry in report["rows"].values()]
    counts = [f"{verdicts.count(verdict)} {verdict}" for verdict in dict.fromkeys(verdicts) if verdict]
    print(", ".join([*counts, f"{report['seconds']:.0f} s"]))
    return report


def exit_code(report: dict[str, Any]) -> int:
    """A missed target is a result; only a measurement that broke is a failure."""
    return int(any(entry["verdict"] == "failed" for entry in report["rows"].values()))


def short(value: float) -> str:
    for limit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= max(1e4, 0.9995 * limit):
            return f"{value / limit:.3g}{suffix}"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def machine() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    info, model = Path("/proc/cpuinfo"), platform.machine()
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            model = line.partition(":")[2].strip()
    return f"{cores} cores of {model}, Python {platform.python_version()}"


def _measure(row: Row, *, judge: bool) -> dict[str, Any]:
    entry = {"unit": row.unit, "target": row.target, "value": None, "spread": None}
    try:
        figure = row.measure()
    except NotMeasured as error:
        return entry | {"verdict": "not measured", "note": str(error)}
    except Exception as error:
        traceback.print_exc()
        return entry | {"verdict": "failed", "note": f"{type(error).__name__}: {error}".splitlines()[0]}
    verdict = ""
    if row.target and judge:
        verdict = "met" if _RULES[row.target[0]](figure.value, row.target[1]) else "missed"
    return entry | figure._asdict() | {"verdict": verdict}
