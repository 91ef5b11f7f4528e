"""Says why data is not coming: in the log while a learner waits, and in the error when it gives up."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from stepstream.config import Config
from stepstream.stats import DISK, Stats
from stepstream.support.logs import log
from stepstream.support.waiting import LONG_S, Deadline, Expired, progress

_WARN_S = 15.0


class _ExplainedDeadline(Deadline):
    """A deadline that logs the `reason` once its wait is long, and again each time that the wait has doubled.

    A wait that will not end by itself gets one warning.
    """

    def __init__(self, timeout: float | None, what: str, reason: Callable[[], tuple[str, bool]]) -> None:
        super().__init__(timeout, what)
        self._reason, self._due_s = reason, LONG_S

    def check(self, grace_s: float = 0) -> None:
        super().check(grace_s)
        # With a grace, a call is in flight, and its caller may hold a lock that asking would need.
        if not grace_s and self.waited > self._due_s:
            self._due_s = 2 * self.waited
            reason, passes = self._reason()
            if passes:
                progress.info("waiting for %s: %s", self.what, reason)
            elif self.waited > _WARN_S:
                self._due_s = math.inf
                log.warning("still waiting for %s after %.0f s: %s", self.what, self.waited, reason)


class TimeoutExplainer:
    """A maker of deadlines whose errors say why. `check` raises if the service has ended."""

    def __init__(self, config: Config, check: Callable[[], None], stats: Callable[[Deadline], Stats]) -> None:
        self._config, self.check, self._stats = config, check, stats

    @contextlib.contextmanager
    def waiting(self, timeout: float | None, what: str) -> Iterator[Deadline]:
        self.check()
        try:
            yield _ExplainedDeadline(timeout, what, self._reason)
        except Expired as error:
            raise TimeoutError(f"{error}: {self._reason()[0]}") from None

    def _reason(self) -> tuple[str, bool]:
        """Why data is not coming, and whether that passes by itself."""
        try:
            stats = self._stats(Deadline(3, ""))
        except TimeoutError:
            return (
                "the service is slow to say why: it is busy, as while it compiles, or is restarting an actor",
                True,
            )
        is_at_work = _is_filling(self._config, stats) or any(
            each.state == "running" for each in stats.workers
        )
        return explain(self._config, stats), is_at_work and not absences(stats)


def _is_filling(config: Config, stats: Stats) -> bool:
    return config.replay.mode == "buffer" and stats.size < config.replay.min_size


def absences(stats: Stats) -> str | None:
    """Which shards or workers are not at work, and why."""
    if silent := [shard.index for shard in stats.shards if shard.state == "silent"]:
        return f"shards {silent[:8]} do not answer; they are frozen or restarting, or their node is lost"
    for state, why in (
        ("waiting", "are waiting for a node with room, such as a free GPU (see `ray status`)"),
        ("silent", "are restarting or silent"),
        ("starting", "are starting"),
    ):
        if away := [worker.index for worker in stats.workers if worker.state == state]:
            return f"workers {away[:8]} {why}"
    return None


def explain(config: Config, stats: Stats) -> str:
    replay, lag = config.replay, config.workers.max_policy_lag
    if away := absences(stats):
        return away
    if not config.workers.count:
        return (
            f"with workers.count=0, steps come only from add_episodes; replay holds {stats.size:_}, and "
            f"replay.min_size={replay.min_size:_}"
        )
    if stats.bottleneck == DISK:
        return f"workers wait for their steps to be written to record.dir={config.record.dir}"
    if _is_filling(config, stats):
        return f"filling: replay holds {stats.size:_} steps, and replay.min_size={replay.min_size:_}"
    if replay.mode == "queue" and stats.size:
        return "the queued chunks are held by another learner, or are not from every worker"
    if lag is not None:
        return (
            f"with workers.max_policy_lag={lag}, workers make {lag + 1} chunk(s) for each version "
            f"and then wait; publish version {stats.policy_version + 1}"
        )
    if replay.samples_per_insert:
        return (
            f"replay.samples_per_insert={replay.samples_per_insert:g} ties workers and sampling "
            "to each other, and steps() does not count as sampling"
        )
    return f"workers have stored {stats.steps_stored:_} steps so far"
