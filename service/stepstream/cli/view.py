"""How `serve` and `status` show a service."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from stepstream.cli.options import say
from stepstream.errors import ServiceStopped
from stepstream.run import Run
from stepstream.stats import Stats
from stepstream.support.units import by_agent, short_count, short_size
from stepstream.support.waiting import Deadline

_ADVICE = {
    "workers": "they compute all the time; more workers or GPUs give more steps",
    "transport": "workers wait to hand chunks over; add shards, or make chunks larger",
    "limiter": "workers wait for the learner to sample (replay.samples_per_insert)",
    "learner": "workers wait for the learner to take chunks or publish weights",
    "disk": "workers wait for the recording to be written; give record.dir a faster disk",
}


class Rates:
    """Steps stored and sampled a second, over the last few readings of a service's statistics."""

    def __init__(self) -> None:
        self._readings: collections.deque[tuple[float, int, int]] = collections.deque(maxlen=4)
        self.stored = self.sampled = 0.0

    def add(self, stats: Stats) -> None:
        self._readings.append(last := (time.monotonic(), stats.steps_stored, stats.steps_sampled))
        seconds, stored, sampled = (now - then for now, then in zip(last, self._readings[0], strict=True))
        if seconds:
            self.stored, self.sampled = stored / seconds, sampled / seconds


def as_data(name: str, stats: Stats, rates: Rates) -> dict[str, object]:
    """One reading, as `--json` prints it."""
    actors = {kind: getattr(stats, kind) for kind in ("workers", "eval_workers", "shards")}
    return {
        "name": name,
        **{key: None if math.isnan(value) else value for key, value in stats.to_dict().items()},
        "stored_per_s": rates.stored,
        "sampled_per_s": rates.sampled,
        "bottleneck": stats.bottleneck,
        **{kind: [dataclasses.asdict(actor) for actor in listed] for kind, listed in actors.items()},
    }


def line(stats: Stats, rates: Rates) -> str:
    """One reading, as a line for a log."""
    shards = sum(shard.state == "running" for shard in stats.shards)
    return (
        f"{short_count(rates.stored)} steps/s | stored {short_count(stats.steps_stored)} | "
        f"lost {short_count(stats.steps_lost)}{_note(stats)} | fill {stats.size / stats.capacity:.0%} | "
        f"sampled {short_count(rates.sampled)}/s | return {_return(stats)} | "
        f"version {stats.policy_version} | workers {stats.live_workers}/{len(stats.workers)} | "
        f"shards {shards}/{len(stats.shards)} | bottleneck {stats.bottleneck}"
    )


def panel(name: str, stats: Stats, rates: Rates, most_actors: int | None = 12) -> Group:
    """One reading, as a summary and a table of actors for a terminal."""
    totals = stats.steps_produced, stats.steps_stored, stats.steps_in_flight, stats.steps_lost
    fill, cause = stats.size / stats.capacity, stats.bottleneck
    rows = {
        "steps/s": f"{short_count(rates.stored)} stored, {short_count(rates.sampled)} sampled",
        "steps": "{:,} produced = {:,} stored + {:,} in flight + {:,} lost".format(*totals) + _note(stats),
        "replay": f"{fill:.0%} of {short_count(stats.capacity)} steps, {short_size(stats.replay_bytes)}",
        "return": f"{_return(stats)} after {stats.episodes:,} episodes, at version {stats.policy_version}",
        "bottleneck": f"{cause} ({stats.time_shares[cause]:.0%}): {_ADVICE[cause]}",
    }
    summary = Table.grid(padding=(0, 2))
    for label, value in rows.items():
        summary.add_row(Text(label, "dim"), Text(value))
    actors = Table("actor", "state", "node", "pid", "device", "restarts", box=None, pad_edge=False)
    listed = [
        *(
            (f"{kind} {w.index}", w.state, w.node, w.pid or "", w.device, w.restarts)
            for kind, workers in (("worker", stats.workers), ("eval", stats.eval_workers))
            for w in workers
        ),
        *(
            (f"shard {s.index}", f"{s.state}, {short_count(s.size)} steps", s.node, s.pid, "", s.restarts)
            for s in stats.shards
        ),
    ]
    for row in listed[:most_actors]:
        actors.add_row(*(Text(str(cell)) for cell in row))
    if most_actors is not None and len(listed) > most_actors:
        actors.add_row(f"{len(listed) - most_actors} more")
    return Group(Text(name, "bold"), summary, Text(), actors)


def watch(
    run: Run, as_json: bool, seconds: float | None, is_over: Callable[[], object] | None = None
) -> bool:
    """Shows the service until it ends or `seconds` have passed. Returns whether they have.

    A terminal gets a panel, and anything else a line or JSON. Beside a learner, which has the output,
    readings are rarer and go to standard error, and `is_over` says when it has ended.
    """
    live = Live(auto_refresh=False) if sys.stdout.isatty() and not (as_json or is_over) else None
    rates, due, deadline = Rates(), 0.0, Deadline(seconds, "")
    with live or contextlib.nullcontext():
        while True:
            if time.monotonic() >= due:
                due = time.monotonic() + (10 if is_over else 0.5 if live else 2)
                with contextlib.suppress(TimeoutError, ServiceStopped):  # An actor restarts, or all are gone.
                    rates.add(stats := run.stats(timeout=1))
                    text = json.dumps(as_data(run.name, stats, rates)) if as_json else line(stats, rates)
                    if live:
                        live.update(panel(run.name, stats, rates), refresh=True)
                    elif is_over:
                        say(text if as_json else f"[{run.name}] {text}")
                    else:
                        print(text, flush=True)
            if (is_over and is_over()) or deadline.left <= 0 or run.wait(timeout=0.1):
                return deadline.left <= 0


def _return(stats: Stats) -> str:
    if math.isnan(stats.mean_return):
        return "-"
    return f"{stats.mean_return:z.1f}{by_agent(stats.mean_agent_returns)}"


def _note(stats: Stats) -> str:
    """A note on the steps that count as both stored and lost, if there are any."""
    return f" ({stats.steps_stored_then_lost:,} after being stored)" if stats.steps_stored_then_lost else ""
