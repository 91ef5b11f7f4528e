"""A shard as the supervisor sees it, with all that the shard's next process would need.

The supervisor keeps each shard's ledger. Users see only totals that it holds, so none can fall. A worker's
credit never passes the seqs reserved there, so none is used twice; reservations run seconds ahead, and so
hold nothing up.

A worker that is to be retired is first parked: the shard raises its incarnation, and gives the supervisor
what the worker would rejoin with. The supervisor then stands in for it at any restart of the shard. Should
the shard die before that answer arrives, or between a returning worker's `resume` and its answer, the two
count as having died together.
"""

from __future__ import annotations

import time

from stepstream.control.shard.shard_server import ShardClient, ShardReport
from stepstream.control.supervisor.watchdog import Watchdog
from stepstream.replay.delivery.ledger import Account
from stepstream.replay.delivery.messages import NOTHING_KEPT, Kept, Position, ShardRestarted
from stepstream.stats import ShardStats
from stepstream.support.waiting import SLICE_S, Deadline
from stepstream_proto.codec import Array


class WatchedShard:
    """One shard's ledger, the positions of its parked workers, and its contents while it moves.

    One thread polls it, and another parks and moves.
    """

    def __init__(self, client: ShardClient, watchdog: Watchdog) -> None:
        self.client, self.watchdog = client, watchdog
        self.report: ShardReport | None = None
        self.restarts = 0
        self.stored_at = time.monotonic()
        """When it was last seen to have taken a chunk, or else when the service started."""
        self._parked: dict[int, Position] = {}
        self._contents: Array | None = None
        self._handed_epoch: str | None = None

    @property
    def is_moving(self) -> bool:
        return self.report is not None and self.report.ledger.epoch == self._handed_epoch

    def poll(self, gone: tuple[int, ...], running: int) -> ShardReport:
        """The shard's next report, for `on_report`."""
        report, ledger = self.client.once().report, self.report and self.report.ledger
        try:
            return report(ledger, gone, SLICE_S, running, None if ledger else NOTHING_KEPT)
        except ShardRestarted:
            kept = Kept(dict(self._parked), self._contents if self.is_moving else None)
            return report(ledger, gone, SLICE_S, running, kept)

    def on_report(self, report: ShardReport) -> None:
        if self.watchdog.on_report(report.ledger.epoch):
            self.restarts, self._contents = self.restarts + 1, None
        if self.report is not None and _stored(report) > _stored(self.report):
            self.stored_at = time.monotonic()
        self.report = report

    def has_ledger(self, epoch: str, serial: int) -> bool:
        """Whether it has reported that ledger, or a later one of the same process."""
        return bool(self.report and self.report.ledger.epoch == epoch and self.report.ledger.serial >= serial)

    def stats(self, index: int, report: ShardReport) -> ShardStats:
        state = "silent" if self.watchdog.is_silent else "running"
        return ShardStats(index, report.pid, report.node.address, self.restarts, report.ledger.size, state)

    def needs_parking(self, worker: int) -> bool:
        """Whether the shard has anything of a worker with no process, which its death would take along."""
        account = self._account(worker)
        return bool(account.incarnation or account.head) and not self._has_position(worker)

    def park(self, worker: int) -> None:
        """Takes the worker's position. Its process may then be ended, and no later fault loses more."""
        self._parked[worker] = self.client.once(Deadline(2.0, "a shard")).park(worker)

    def forget_resumed(self) -> None:
        """Lets go of the positions of workers that have a process again."""
        self._parked = {worker: kept for worker, kept in self._parked.items() if self._has_position(worker)}

    def move(self) -> None:
        """Takes its contents, and has it restarted. Park the workers on its node first."""
        epoch, contents = self.client.once(Deadline(600.0, "a shard")).hand_over()
        self._contents, self._handed_epoch = contents, epoch
        self.watchdog.restart("is on a node that Ray is draining")

    def _account(self, worker: int) -> Account:
        return self.report.ledger.accounts[worker] if self.report else Account()

    def _has_position(self, worker: int) -> bool:
        kept = self._parked.get(worker)
        return kept is not None and kept.credit.account.incarnation >= self._account(worker).incarnation


def _stored(report: ShardReport) -> int:
    return report.ledger.steps_added + sum(account.stored for account in report.ledger.accounts.values())
