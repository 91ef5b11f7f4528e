"""How measurements become verdicts, tables and a chart."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from benchmarks.peers import pages
from benchmarks.peers.launch import launch
from benchmarks.report import Figure, NotMeasured, Row
from benchmarks.timing import wait_until

from benchmarks import report

PEER = """
import subprocess, sys, time
from benchmarks.peers.harness import attempt
from benchmarks.timing import Rate
for mode, speed in (("slow", 10), ("fast", 30)):
    with attempt("S", mode) as report:
        report(Rate(speed, speed - 1, speed + 1))
for task in ("S", "P"):
    with attempt(task, "broken"):
        raise ValueError("no such option")
sys.exit(3)
"""


def run(rows, *arguments):
    return report.run(rows, report.parser("test", None).parse_args(arguments))


def raising(error):
    def measure():
        raise error

    return measure


def test_each_row_is_judged_and_a_failure_stops_no_other(tmp_path):
    rows = [
        Row("a", "×", raising(OSError("gone")), ("≥", 1)),
        Row("b", "×", lambda: Figure(2), ("≥", 2)),
        Row("c", "×", lambda: Figure(1.99), ("≥", 2)),
        Row("d", "s", lambda: Figure(9), ("≤", 8)),
        Row("e", "s", raising(NotMeasured("no gymnax")), ("≤", 8)),
    ]
    found = run(rows, "--json", str(tmp_path / "out.json"))
    saved = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["verdict"] for row in saved.values()] == ["failed", "met", "missed", "missed", "not measured"]
    assert [row["value"] for row in saved.values()] == [None, 2, 1.99, 9, None]
    assert report.exit_code(found) == 1
    assert report.exit_code(run(rows[1:])) == 0


def test_rows_are_picked_by_whole_parts_or_patterns():
    rows = [Row(name, "", lambda: Figure(1)) for name in ("x.S", "x.S.ratio", "x.SS", "y.S")]
    assert [row.name for row in report.pick(rows, ["x.S"])] == ["x.S", "x.S.ratio"]
    assert [row.name for row in report.pick(rows, ["*.S"])] == ["x.S", "y.S"]
    with pytest.raises(SystemExit, match="--only z matches no row"):
        report.pick(rows, ["x", "z"])


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.853, "0.853"), (7800, "7,800"), (12_345, "12.3k"), (999_900, "1M"), (250e6, "250M")],
)
def test_figures_are_shortened(value, text):
    assert report.short(value) == text


def test_a_peer_gets_its_best_mode_and_no_figure_where_it_failed():
    outcome = launch(Path(sys.executable), ["-c", PEER])
    best = outcome.best("S")
    assert (best.value, best.spread) == (30, (29, 31))
    assert best.note.startswith("fast (also tried: slow: 10; broken failed with ValueError")
    with pytest.raises(RuntimeError, match="no such option; its program exited with 3"):
        outcome.best("P")


def test_a_peer_that_hangs_is_ended():
    before = set(psutil.Process().children())
    outcome = launch(Path(sys.executable), ["-c", "import threading; threading.Event().wait()"], 0.1)
    assert outcome == ([], "its program was stopped after 0.1 s")
    wait_until(lambda: set(psutil.Process().children()) <= before, "the peer to end")


def test_pages_show_failures_as_such_and_keep_the_prose(tmp_path):
    found = run(
        [
            Row("slow.S", "rows/s", lambda: Figure(1e6, "a | b")),
            Row("ours.S", "rows/s", lambda: Figure(4e6)),
            Row("broken.S", "rows/s", raising(OSError("<gone>"))),
            Row("ratio", "×", lambda: Figure(4), ("≥", 10)),
        ]
    )
    labels = {"slow": "Slow & co", "ours": "stepstream", "broken": "Broken"}
    page = tmp_path / "peers.md"
    page.write_text(f"Before.\n\n{pages.BEGIN}\nstale\n{pages.END}\n\nAfter.\n")
    pages.replace_tables(page, pages.markdown(found, labels, {"ratio": "Slow"}))
    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n") and "stale" not in text
    assert (
        "| stepstream | 4M |  |\n| Slow & co | 1M | a \\| b |\n| Broken | failed | OSError: \\<gone\\> |"
        in text
    )
    assert "| Slow | 4× |\n" in text
    bars = ElementTree.fromstring(pages.svg(found, labels)).findall("{*}rect[@x]")
    assert [bar.get("width") for bar in bars] == ["400", "100", "0"]
