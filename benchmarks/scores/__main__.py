"""Each example's last score, as a mean over seeds, and Breakout's PPO in a plain gymnax loop beside its own.

A row's note has the lowest and highest score, their standard deviation, and the mean updates and steps. No
figure is a time, so the machine may be busy. A whole run takes over an hour on two cores, and needs
`.[dev,jaxmarl,pgx]`, mctx and PyTorch:

    python -m benchmarks.scores --keep scores --plot docs/curves.svg
"""

from __future__ import annotations

import functools
import importlib.util
import math
import statistics
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.report import Figure, NotMeasured, Row, short
from benchmarks.scores.runs import EXAMPLES, Point, curve

PANELS_IN_A_ROW = 4


def summary(curves: list[list[Point]]) -> Figure:
    updates, steps, scores = zip(*(each[-1] for each in curves), strict=True)
    deviation = statistics.stdev(scores) if len(scores) > 1 else math.nan
    work = f"{short(statistics.mean(updates))} updates, {short(statistics.mean(steps))} steps"
    return Figure(statistics.mean(scores), f"± {short(deviation)}; {work}", (min(scores), max(scores)))


def plot(curves: dict[str, list[list[Point]]], path: Path) -> None:
    """A panel for each example, and a line for each seed."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import EngFormatter

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "curves", "font.size": 7})
    n_rows = math.ceil(len(curves) / PANELS_IN_A_ROW)
    figure = plt.figure(figsize=(8, 1.5 * n_rows + 0.3), layout="constrained")
    for index, (name, seeds) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(n_rows, PANELS_IN_A_ROW, index, title=name)
        for points in seeds:
            axes.plot([point.updates for point in points], [point.score for point in points], linewidth=0.8)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("updates")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = report.parser("benchmarks.scores", __doc__)
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0; default: %(default)s")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="save each curve there, and skip those it has"
    )
    parser.add_argument("--plot", type=Path, metavar="SVG", help="draw the curves there")
    options = parser.parse_args()
    curves: dict[str, list[list[Point]]] = {}

    def measure(name: str, folder: Path) -> Figure:
        if not importlib.util.find_spec(EXAMPLES[name].needs):
            raise NotMeasured(f"{EXAMPLES[name].needs} is not installed")
        curves[name] = [curve(name, seed, folder) for seed in range(1 if options.quick else options.seeds)]
        return summary(curves[name])

    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        result = report.run(
            [Row(name, "", functools.partial(measure, name, folder)) for name in EXAMPLES], options
        )
    if options.plot:
        plot({name: seeds for name, seeds in curves.items() if len(seeds[0]) > 1}, options.plot)
    return report.exit_code(result)


if __name__ == "__main__":
    raise SystemExit(main())
