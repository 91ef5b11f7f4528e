"""A service's statistics, from its shards' ledgers."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Iterable, Mapping, Sequence

from stepstream.config import Config
from stepstream.control.plan import Plan
from stepstream.control.service_file import CheckpointWriter
from stepstream.replay.delivery.ledger import Ledger
from stepstream.stats import CAUSES, DISK, ShardStats, Stats, WorkerStats
from stepstream_workers.loop import Phase

Readings = collections.deque[tuple[float, Mapping[Phase, float]]]
"""The times at which a worker's clock was read, each with its totals."""
_WINDOW_S = 5.0


def stats_of(
    config: Config,
    plan: Plan,
    ledgers: Sequence[Ledger],
    *,
    shards: Sequence[ShardStats],
    workers: Sequence[WorkerStats],
    wanted: int,
    shares: dict[str, float],
    stored_at: float,
    checkpoints: CheckpointWriter,
) -> Stats:
    """The totals, for `wanted` workers, but for `policy_version`, `coordinator_pid` and `worker_restarts`.

    `workers` has the evaluation workers too, and `stored_at` is when the newest step was stored.
    """
    size = sum(ledger.size for ledger in ledgers)
    accounts = [account for ledger in ledgers for account in ledger.accounts.values()]
    head, produced, stored, lost = (
        config.chunk_steps * sum(getattr(account, name) for account in accounts)
        for name in ("head", "produced", "stored", "lost")
    )
    added = sum(ledger.steps_added for ledger in ledgers)
    added_room = config.replay.added.capacity if added or not config.workers.count else 0
    lanes = sum(ledger.lanes_finished for ledger in ledgers)
    agent_sums = zip(*filter(None, (ledger.agent_return_sums for ledger in ledgers)), strict=True)
    return Stats(
        steps_produced=stored + (produced - head) + lost,
        steps_stored=stored,
        steps_in_flight=produced - head,
        steps_lost=lost,
        steps_stored_then_lost=stored + lost - head,
        steps_sampled=sum(ledger.sampled for ledger in ledgers),
        size=size,
        capacity=max(size, sum(plan.slots[:wanted]) * config.chunk_steps + added_room),
        replay_bytes=sum(ledger.nbytes for ledger in ledgers),
        episodes=sum(account.episodes for account in accounts),
        mean_return=sum(ledger.return_sum for ledger in ledgers) / lanes if lanes else math.nan,
        mean_agent_returns=tuple(sum(each) / lanes if lanes else math.nan for each in agent_sums),
        mean_info=_mean_info(ledgers),
        policy_version=0,
        stale_priority_updates=sum(ledger.stale_priority_updates for ledger in ledgers),
        chunks_redelivered=sum(ledger.redelivered for ledger in ledgers),
        checkpoints=checkpoints.newest,
        checkpoint_age_s=time.monotonic() - checkpoints.saved_at if plan.checkpoint_dir else math.nan,
        newest_step_age_s=time.monotonic() - stored_at,
        time_shares=shares,
        workers=tuple(worker for worker in workers if worker.index < plan.workers),
        shards=tuple(shards),
        eval_workers=tuple(worker for worker in workers if worker.index >= plan.workers)[
            : config.eval.workers
        ],
        coordinator_pid=0,
        workers_wanted=wanted,
        steps_added=added,
        added_steps_lost=sum(ledger.added_lost for ledger in ledgers),
        stale_state_updates=sum(ledger.stale_state_updates for ledger in ledgers),
    )


def add_reading(readings: Readings, now: float, seconds: Mapping[Phase, float]) -> None:
    """Drops those that are not needed to span the last few seconds."""
    readings.append((now, seconds))
    while len(readings) > 2 and readings[1][0] < now - _WINDOW_S:
        readings.popleft()


def time_shares(config: Config, workers: Iterable[Readings]) -> dict[str, float]:
    """What the workers' time went on, by cause, from the first to the last reading of each one's clock."""
    holder = "limiter" if config.replay.samples_per_insert else "learner"
    causes: dict[Phase, str] = {"compute": "workers", "send": "transport", "held": holder}
    causes |= {"record": DISK} if config.record.dir else {}
    seconds = dict.fromkeys((*CAUSES, *causes.values()), 0.0)
    for readings in filter(None, workers):
        for phase, cause in causes.items():
            seconds[cause] += readings[-1][1][phase] - readings[0][1][phase]
    total = sum(seconds.values()) or 1.0
    return {cause: spent / total for cause, spent in seconds.items()}


def _mean_info(ledgers: Sequence[Ledger]) -> dict[str, float]:
    means = {}
    for name in {name: None for ledger in ledgers for name in ledger.info_totals}:
        total, lanes = map(sum, zip(*(each.info_totals.get(name, (0, 0)) for each in ledgers), strict=True))
        means[name] = total / lanes if lanes else math.nan
    return means
