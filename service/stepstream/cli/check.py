"""`stepstream check` and `stepstream envs`. Neither needs a cluster."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import textwrap
from typing import Annotated, TypedDict

import typer

from stepstream.cli.options import ConfigArgument, JsonOption, SetOption
from stepstream_workers import device
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import JobError
from stepstream_workers.loading.versions import check_version

_BUILT_IN = "built-in"


class _Listing(TypedDict):
    """A suite's ids, or why it has none."""

    ids: list[str]
    problem: str | None


def check(
    config: ConfigArgument,
    settings: SetOption = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time other sizes, and suggest envs and unroll.")
    ] = False,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Steps to play in each lane. Default: past the time limit.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Try the environment and policy here, and print shapes, a memory plan and steps/s."""
    from stepstream.config import load_config

    loaded = load_config(config, settings)
    # JAX reads these as it starts: a worker's kind of device, and its share of the cores.
    if loaded.workers.gpus == 0:
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("PJRT_NPROC", str(device.cpu_threads(loaded.workers.count)))
    from stepstream import checking

    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints is no part of the report
        try:
            report = checking.check(loaded, steps=steps, tune=tune)
        except checking.CheckError as error:
            report = error.report
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    raise typer.Exit(1 if report.errors else 0)


def envs(
    suite: Annotated[str | None, typer.Argument(metavar="[SUITE]", help="List only this suite.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the environments that are installed, and how to install the other suites."""
    known = [_BUILT_IN, *ids.SUITES]
    if suite is not None and suite not in known:
        raise ValueError(f"unknown suite {suite!r}; {ids.nearest(suite, known)}")
    with contextlib.redirect_stdout(sys.stderr):  # some suites print as they are imported
        listing = {name: _entry(name) for name in ([suite] if suite else known)}
    if as_json:
        print(json.dumps(listing, indent=2))
        return
    width = shutil.get_terminal_size().columns - 2
    for name, entry in listing.items():
        print(f"{name}: {entry['problem'] or len(entry['ids'])}")
        for line in textwrap.wrap(
            "  ".join(entry["ids"]), width, break_on_hyphens=False, break_long_words=False
        ):
            print(f"  {line}")


def _entry(suite: str) -> _Listing:
    if suite == _BUILT_IN:
        return {"ids": ids.env_names(), "problem": None}
    if not ids.is_installed(suite):
        return {"ids": [], "problem": f"not installed; {ids.install_command(suite)}"}
    try:
        check_version(suite)
        return {"ids": ids.suite_ids(suite), "problem": None}
    except JobError as error:
        return {"ids": [], "problem": str(error)}
    except Exception as error:  # one broken installation must not hide the others
        return {"ids": [], "problem": f"cannot be imported ({error!r}); {ids.install_command(suite)}"}
