"""The worker actor. It takes no calls: its threads make them, to its shard and to the coordinator."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import ray

from stepstream.actors.peer import RETRY_S, Peer, node_address, was_restarted
from stepstream.control.holder import Holder
from stepstream.control.messages import ASKS, ENV, JOB, POLICY, SPEC, Blob, Failure, Plan, WorkerReport
from stepstream.errors import ConfigError, ServiceStopped
from stepstream.replay.link import Link
from stepstream.replay.messages import Superseded, Unavailable
from stepstream.replay.settings import ShardSettings
from stepstream.waiting import SLICE_S
from stepstream.worker_errors import for_the_user
from stepstream_proto import codec
from stepstream_proto.params import encode_params
from stepstream_workers import device
from stepstream_workers.evaluation import evaluate
from stepstream_workers.loop import Clock, Loop

if TYPE_CHECKING:
    from stepstream_workers.unroll import Unroll

_FETCH_EVERY_S = 0.05
"""While the last weights are still unused, newer ones are fetched no more often than this."""

log = logging.getLogger("stepstream")


class WorkerActor:
    """Without `settings` it evaluates. `neighbours` is how many workers were placed on its node."""

    def __init__(
        self, plan: Plan, index: int, settings: ShardSettings | None, gpus: float, neighbours: int
    ) -> None:
        context = ray.get_runtime_context()
        self._plan, self._index, self._settings, self._node = plan, index, settings, context.get_node_id()
        self._me = WorkerReport(index, os.getpid(), node_address())
        self._coordinator = Peer(plan.name)
        self._holder, self._clock = Holder(self._coordinator), Clock()
        self._wake, self._used, self._synced = threading.Event(), threading.Event(), threading.Event()
        self._applied = {POLICY: -1, ENV: -1}
        self._link: Link | None = None
        self._running = self._failed = False
        restarted = was_restarted()
        self._spawn(lambda: self._work(gpus, neighbours, restarted))

    def _work(self, gpus: float, neighbours: int, restarted: bool) -> None:
        self._me = self._coordinator.call("greet", self._me, restarted)
        self._repeat(self._sync)
        name = device.prepare(gpus, device.cpu_threads(neighbours + 1))  # one share is left for the learner
        self._me = self._me._replace(device=name)
        unroll = self._build()
        is_edited = self._applied[ENV] < 0 and self._holder.blobs[ENV].version == 0
        if is_edited and self._index == 0 and self._settings is not None and not restarted:
            log.warning(
                "the checkpoint's environment params win over the code's; publish_env_params changes them"
            )
        if self._settings is None:
            unroll.compile()
            self._evaluate(unroll)
        shard = Peer(self._plan.shard_name(self._settings.index))
        link = Link(
            self._index, self._settings, unroll.layout, unroll.state_bytes, self._node, shard.call, self._wake
        )
        seq, state = link.resume(self._me.incarnation, self._me.progress)  # first, as it may refuse the plan
        self._link = link
        self._repeat(link.deliver)
        self._repeat(link.watch)
        self._refresh(unroll)
        if state is None:
            unroll.start(seq)
        elif self._settings.queue and not restarted:
            unroll.resume(state._replace(streak=0))  # from a checkpoint: its learner may owe a publish
        else:
            unroll.resume(state)
        self._begin()
        lag = self._settings.max_policy_lag
        loop = Loop(unroll, link, lambda: self._refresh(unroll), self._wake, self._clock, lag)
        while not self._failed:
            loop.turn()

    def _build(self) -> Unroll:
        from stepstream_workers.unroll import Unroll

        self._synced.wait()
        job, eval_job = pickle.loads(self._holder.blobs[JOB].data)
        unroll = Unroll(eval_job if self._settings is None else job, self._index)
        for channel, params in ((POLICY, unroll.rules.weights), (ENV, unroll.rules.env_params)):
            self._holder.keep(channel, Blob(0, own := encode_params(params)))
            # A checkpoint's version 0 wins over what the code makes today.
            self._applied[channel] = 0 if np.array_equal(self._holder.blobs[channel].data, own) else -1
        if self._settings is not None:
            self._holder.keep(SPEC, Blob(0, codec.pack(unroll.spec.to_data())))
        return unroll

    def _evaluate(self, unroll: Unroll) -> NoReturn:
        self._begin()
        every, done, answered = self._plan.config["eval"]["every"], -1, -1
        scored: dict[str, int] = {}
        while True:
            self._wake.clear()
            asked = self._holder.version(ASKS)  # before the weights, which are then at least as new
            self._refresh(unroll)
            is_due = every and unroll.policy_version // every > done // every
            if self._failed or not (is_due or asked > answered):
                self._clock.enter("held")
                self._wake.wait()
                continue
            self._clock.enter("compute")
            if scored != self._applied:
                scored, evaluation = self._applied, evaluate(unroll, self._plan.config["eval"]["max_steps"])
            self._coordinator.call("evaluated", self._index, self._applied[ENV], evaluation)
            done, answered = evaluation.policy_version, asked
            self._me = self._me._replace(progress=self._me.progress._replace(produced=done + 1))

    def _begin(self) -> None:
        self._clock, self._running = Clock(), True
        try:
            self._holder.sync(0, self._report())  # says so at once, rather than with the next report
        except Unavailable:
            return

    def _refresh(self, unroll: Unroll) -> None:
        blobs = self._holder.blobs
        if blobs[ENV].version > self._applied[ENV]:
            unroll.set_env_params(blobs[ENV].data)
        if blobs[POLICY].version > self._applied[POLICY]:
            unroll.set_weights(blobs[POLICY].data, blobs[POLICY].version)
        self._applied = {channel: blobs[channel].version for channel in self._applied}
        self._used.set()

    def _sync(self) -> None:
        try:
            news = self._holder.sync(SLICE_S, self._report())
        except Unavailable:
            time.sleep(RETRY_S)
            return
        if news.failure:
            self._failed = True
            raise ServiceStopped
        if news.settled and JOB in self._holder.blobs:
            self._synced.set()
        if news.blobs:
            self._used.clear()
            self._wake.set()
            self._used.wait(_FETCH_EVERY_S)
            if self._clock.phase == "held" and self._plan.config["replay"]["samples_per_insert"]:
                time.sleep(_FETCH_EVERY_S)

    def _report(self) -> WorkerReport:
        report = self._me._replace(policy_version=max(0, self._applied[POLICY]))
        if (link := self._link) is not None:
            incarnation = max(report.incarnation, link.incarnation)
            report = report._replace(
                incarnation=incarnation, progress=link.progress, needs_version=link.credit.min_version
            )
        if not self._running:
            return report
        return report._replace(
            state="held" if self._clock.phase == "held" else "running", seconds=self._clock.seconds()
        )

    def _repeat(self, step: Callable[[], None]) -> None:
        def for_ever() -> None:
            while True:
                step()

        self._spawn(for_ever)

    def _spawn(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except ServiceStopped:
                return
            except Superseded:
                os._exit(1)
            except BaseException as error:
                self._give_up(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _give_up(self, error: BaseException) -> None:
        """Unless the service ends with the error, the process does, and Ray starts another."""
        told = for_the_user(error, self._index)
        failure = Failure(str(told), is_config=isinstance(told, ConfigError))
        try:
            if self._coordinator.call("raised", self._index, failure, not self._running):
                return
        except ServiceStopped:
            return
        print(f"{failure.message}\nRestarting it.", file=sys.stderr, flush=True)
        os._exit(1)
