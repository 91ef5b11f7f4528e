"""The comparison as Markdown tables and an SVG chart. Both are made from a report's rows alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from benchmarks.report import short

TASKS = {
    "collect": "Collecting S, steps/s",
    "S": "Sampling S, rows/s",
    "S-prioritized": "Sampling S by priority, with updates, rows/s",
    "P": "Sampling P, rows/s",
}
BEGIN, END = "<!-- peers: begin -->", "<!-- peers: end -->"
_LABEL_X, _BAR_X, _BAR_WIDTH, _WIDTH, _LINE = 280, 290, 400, 760, 22

Report = Mapping[str, Any]


def entries(report: Report, labels: Mapping[str, str], task: str) -> list[tuple[str, dict[str, Any]]]:
    """Those who tried the task, fastest first."""
    rows = report["rows"]
    found = [(label, rows[f"{name}.{task}"]) for name, label in labels.items() if f"{name}.{task}" in rows]
    return sorted(found, key=lambda entry: -(entry[1]["value"] or 0))


def markdown(report: Report, labels: Mapping[str, str], claims: Mapping[str, str]) -> str:
    lines = ["![The rates in the tables below](peers.svg)", "", _caption(report)]
    for task, title in TASKS.items():
        if found := entries(report, labels, task):
            lines += ["", f"| {title} | Median | Best mode |", "| --- | ---: | --- |"]
            lines += [f"| {label} | {_figure(row)} | {_cell(row['note'])} |" for label, row in found]
    if checked := [(claim, report["rows"][name]) for name, claim in claims.items() if name in report["rows"]]:
        lines += ["", "| stepstream against | Ratio |", "| --- | ---: |"]
        for claim, row in checked:
            unit = "" if row["value"] is None else "×"
            lines.append(f"| {claim} | {_figure(row)}{unit} |")
    return "\n".join(lines) + "\n"


def svg(report: Report, labels: Mapping[str, str]) -> str:
    """A panel of bars for each task, on a linear scale of its own."""
    parts, y = [], 0
    for task, title in TASKS.items():
        if not (found := entries(report, labels, task)):
            continue
        y += _LINE + 10
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        for label, row in found:
            y += _LINE
            width = max(1, round(_BAR_WIDTH * row["value"] / found[0][1]["value"])) if row["value"] else 0
            colour = "#0b69c7" if label.startswith("stepstream") else "#9aa4ae"
            parts += [
                f'<text x="{_LABEL_X}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{_BAR_X}" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{_BAR_X + width + 6}" y="{y}">{_figure(row)}</text>',
            ]
    parts.append(f'<text x="12" y="{y + 32}" font-size="11" fill="#57606a">{escape(_caption(report))}</text>')
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 44}" role="img" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            "<title>stepstream and its peers</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def replace_tables(page: Path, tables: str) -> None:
    """Only what lies between the page's two marks is replaced. A page without them gains them at its end."""
    text = page.read_text() if page.exists() else "# Peers"
    before, begun, rest = text.partition(BEGIN)
    after = rest.partition(END)[2] if begun else "\n"
    page.write_text(f"{before.rstrip()}\n\n{BEGIN}\n{tables}{END}{after}")


def _caption(report: Report) -> str:
    kind = "A smoke run, whose figures mean nothing," if report["quick"] else "One run"
    return f"{kind} on {report['machine']}."


def _figure(row: Mapping[str, Any]) -> str:
    return str(row["verdict"]) if row["value"] is None else short(row["value"])


def _cell(text: str) -> str:
    """A note as a cell of a table, without the modes that lost."""
    return re.sub(r"([\\|<>*`\[\]])", r"\\\1", text.partition(" (also tried")[0])
