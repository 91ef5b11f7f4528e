"""`stepstream collect`, `inspect`, `export` and `import`."""

import signal
import sys
from typing import Annotated

import typer

from stepstream.cli.options import (
    AddressOption,
    ConfigArgument,
    JsonOption,
    SetOption,
    interrupt,
    print_result,
    say,
)
from stepstream.support.units import short_count, short_size

DatasetArgument = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder or URL.")]


def collect(
    config: ConfigArgument,
    steps: Annotated[str, typer.Option(metavar="N", help="Such as 100M. Rounded up to whole chunks.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A folder that all nodes share, or a URL.")],
    resume: Annotated[bool, typer.Option("--resume", help="Keep the parts there, and add the rest.")] = False,
    overrides: SetOption = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write steps to a Parquet dataset."""
    from stepstream import collection

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        done = collection.collect(config, steps, out, resume, overrides=overrides, address=address)
    except KeyboardInterrupt as stop:
        say("stopped. Finished parts are kept; run again with --resume")
        raise typer.Exit(128 + (stop.args[0] if stop.args else signal.SIGINT)) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    lines = [
        f"{done.path} has {done.steps:,} steps and {done.episodes:,} episodes, {short_size(done.nbytes)}"
    ]
    if done.new_steps:
        rate = short_count(done.new_steps / done.seconds)
        lines.append(f"collected {done.new_steps:,} steps in {done.seconds:.1f} s ({rate} steps/s)")
    if done.new_steps < done.steps:
        lines.append("the parts that were already there were not read; `stepstream inspect` verifies them")
    print_result(as_json, done._asdict(), lines)


def inspect(
    path: DatasetArgument,
    verify: Annotated[bool, typer.Option(help="Read every file and compare its checksum.")] = True,
    commit: Annotated[
        bool, typer.Option("--commit", help="First make a killed recording's journals into Parquet parts.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a dataset's counts, returns and lengths, and name any damaged or missing part."""
    from stepstream.datasets.format.catalog import Catalog, how_to_repair
    from stepstream.datasets.format.store import Store
    from stepstream.datasets.read.summary import render, summarize
    from stepstream.datasets.write.recording import close_abandoned

    if commit:
        close_abandoned(Store(path))
    summary = summarize(Catalog.opened(path), verify=verify)
    print_result(as_json, summary, [render(summary)])
    if summary["faults"]:
        for fault in summary["faults"]:
            say(f"error: {fault['message']}")
        damaged = [fault["part"] for fault in summary["faults"] if not fault["is_missing"]]
        say(f"{how_to_repair(damaged, summary['origin'])}.")
        raise typer.Exit(1)


def export(
    path: DatasetArgument,
    minari: Annotated[str, typer.Option(metavar="ID", help="The Minari id, as in cartpole/random-v0.")],
    episodes: Annotated[int | None, typer.Option(metavar="N", help="Stop after this many.")] = None,
    n_frames: Annotated[int | None, typer.Option(help="Restack. Default: as collected.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a dataset's whole episodes as a Minari dataset."""
    from stepstream.datasets import open_dataset
    from stepstream.datasets.minari.to_minari import export_minari

    dataset = open_dataset(path, n_frames)
    total = min(dataset.n_episodes, episodes or dataset.n_episodes)

    def report(done: int) -> None:
        if sys.stderr.isatty():
            print(f"\r{done:,}/{total:,} episodes", end="\n" * (done == total), file=sys.stderr, flush=True)

    done = export_minari(dataset, minari, max_episodes=episodes, report=report)
    lines = [f"wrote {minari} to {done.path}: {done.episodes:,} episodes, {done.steps:,} steps"]
    if left_out := len(dataset) - done.steps:
        why = "episodes that had not ended" if total == dataset.n_episodes else "other episodes"
        lines.append(f"left out {left_out:,} steps of {why}")
    print_result(as_json, done._asdict() | {"id": minari, "steps_left_out": left_out}, lines)


def import_(
    minari: Annotated[str, typer.Option(metavar="ID", help="A dataset that Minari has on this machine.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder, or a URL.")],
    as_json: JsonOption = False,
) -> None:
    """Write a Minari dataset's episodes as a Parquet dataset."""
    from stepstream.datasets.minari.from_minari import import_minari

    data = import_minari(minari, out)
    print_result(
        as_json,
        {"path": data.path, "steps": len(data), "episodes": data.n_episodes},
        [f"{data.path} has {len(data):,} steps and {data.n_episodes:,} episodes"],
    )
