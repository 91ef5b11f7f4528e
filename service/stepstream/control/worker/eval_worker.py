"""The worker that evaluates weights, and stores nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from stepstream.control.messages import ASKS, ENV, TRIALS, WorkerReport
from stepstream.control.plan import Node
from stepstream.control.producer import EvalSettings, Producer
from stepstream.control.worker.worker import Worker, WorkerSetup
from stepstream.rpc.calls import Peer
from stepstream_proto.codec import Array

if TYPE_CHECKING:
    pass


class EvalWorker(Worker):
    """Scores each version that is due or asked for."""

    def __init__(
        self, setup: WorkerSetup, node: Node, peer: Callable[[str], Peer], settings: EvalSettings
    ) -> None:
        super().__init__(setup, node, peer)
        self._settings, self._scores = settings, 0

    def _work(self) -> None:
        producer = self._build(self._settings.job)
        source = producer.source
        source.compile()
        self._ready()
        done, answered, tried = -1, -1, -1
        scored: dict[str, int] = {}
        while True:
            self._wake.clear()
            # Before the weights, which are then at least as new.
            asked, trials = self._channels.version(ASKS), self._channels.version(TRIALS)
            self._refresh()
            if trials > tried:
                if trial := self._coordinator.next_trial():
                    self._try(producer, *trial)
                    self._refresh()
                    self._wake.set()
                else:
                    tried = trials
            if self._settings.is_due(source.policy_version, done) or asked > answered:
                self._clock.enter("compute")
                if scored != producer.applied:
                    scored, evaluation = producer.applied, producer.score(self._settings.max_steps)
                self._clock.enter("send")
                self._coordinator.evaluated(self._setup.number, producer.applied[ENV], evaluation)
                done, answered, self._scores = evaluation.policy_version, asked, self._scores + 1
            else:
                self._clock.enter("held")
                self._wake.wait()

    def _try(self, producer: Producer, token: str, weights: Array) -> None:
        self._clock.enter("compute")
        evaluation = producer.score(self._settings.max_steps, weights)
        self._clock.enter("send")
        self._coordinator.trial_scored(token, evaluation)
        self._scores += 1

    def _report(self) -> WorkerReport:
        return super()._report()._replace(progress=self._scores, first_nan=None)
