"""Sampling over all shards as if they were one. `prioritized.py` adds priorities and their weights.

Once there are added episodes, they count as one more shard.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from stepstream.client.fresh import Fresh
from stepstream.client.keys import ids_of, shards_of
from stepstream.client.remote_buffer import RemoteBuffer
from stepstream.client.shares import Share
from stepstream.config import Config
from stepstream.control.shard.buffer_server import AddedClient, BufferClient
from stepstream.control.supervisor.watchdog import SILENT_S
from stepstream.replay.delivery.added_steps import lane_layout
from stepstream.replay.sampling.blocks import Block, BlockType, GoalDraw
from stepstream.replay.sampling.draws import Drawn, Request
from stepstream.replay.sampling.reader import redrawn
from stepstream.replay.settings import ADDED_WORKER, RowKind, ShardSettings
from stepstream.replay.store.ring import Ring
from stepstream.rpc.calls import Unavailable
from stepstream.support.logs import log
from stepstream.support.waiting import ANSWER_S, RETRY_S, Deadline, holding
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.step_ids import MAX_STEPS, WORKER_SHIFT, worker_of

if TYPE_CHECKING:
    from stepstream.client.offline import OfflineShare

_ANY, _ANY_ADDED = -1, ADDED_WORKER << WORKER_SHIFT | MAX_STEPS - 1
"""In place of the id of a row's first step. The second is an added step's that is never stored."""


class Sampler:
    """One learner's uniform draws from a buffer. Threads may share it.

    A row is decided by two random numbers: the first picks its shard, and the second its window there.
    """

    def __init__(
        self,
        config: Config,
        layout: Layout,
        shards: Sequence[BufferClient],
        node: str,
        rings: Sequence[Ring] = (),
    ) -> None:
        self._replay, self._seed, self._clients = config.replay, config.seed, shards
        self._shards = self._fed = [
            RemoteBuffer(shard, ShardSettings.of(config, i), layout, node, rings[i] if rings else None)
            for i, shard in enumerate(shards)
        ]
        settings, added = self._fed[0].settings, config.replay.added
        self._added = RemoteBuffer(AddedClient(shards[0].peer), settings, lane_layout(layout.spec), node)
        self._added_share = Share(added.share) if added.share and config.workers.count else None
        self._is_limited = bool(config.replay.samples_per_insert and config.workers.count)
        self._fresh: Fresh | None = None
        self.block_types = {
            kind: BlockType(layout.spec, settings.length_of(kind)) for kind in settings.row_kinds
        }
        self._learner: tuple[int, int] | None = None
        self._turn = threading.RLock()
        """Held by the calls that must take turns."""
        self._silent: RemoteBuffer | None = None
        self.offline: OfflineShare | None = None
        if config.replay.offline.data is not None:
            from stepstream.client import offline  # loads PyArrow

            self.offline = offline.OfflineShare(config, layout.spec)

    @property
    def dropped_updates(self) -> int:
        return sum(shard.dropped_updates for shard in self._shards)

    @property
    def sent_share(self) -> float:
        """The largest `sent_share` of the shards whose rows are known to come by calls; or 0."""
        remote = (shard for shard in self._shards if any(shard.status.masses) and not shard.is_mapped)
        return max((shard.sent_share for shard in remote), default=0.0)

    def expect_added(self) -> None:
        """Has the next draw ask what added episodes there are."""
        self._shards = [*self._fed, self._added]
        self._added.heard_at = -math.inf

    def track_sequences(self) -> None:
        """Begins to note which sequences this learner has had."""
        self._fresh = self._fresh or Fresh(self._clients)

    def randoms(self, stream: int, first: int, n: int, deadline: Deadline) -> Array:
        """f64[n, 2], for a stream's rows from the `first` on. They do not depend on how it is cut up."""
        if self._learner is None:
            with holding(self._turn, deadline, ANSWER_S):
                self._learner = self._learner or self._clients[0].until(deadline).enrol()
        bits = np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=(*self._learner, stream)))
        return np.random.Generator(bits.advance(2 * first)).random((n, 2))

    def block(
        self,
        randoms: Array,
        kind: RowKind,
        deadline: Deadline,
        size: int = 1,
        goal_decay: float | None = None,
        fresh: Share | None = None,
    ) -> Block:
        """A row for each pair of `randoms`, in batches of `size`, and with `goal_decay` a goal for each.

        A `fresh` share needs `track_sequences`.
        """
        block = self.block_types[kind].block_for(len(randoms), GoalDraw.of(goal_decay, randoms[:, 1]))
        live, batches = np.arange(block.n), block.n // size
        if self.offline is not None:
            is_offline = self.offline.share.places(size, batches)
            self.offline.fill(block, live[is_offline], randoms[is_offline, 1], self._beta(), deadline)
            live, randoms = live[~is_offline], randoms[~is_offline]
        if not len(live):
            return block.finish()
        if self._is_limited or self._added_share or fresh:
            self._masses(kind, deadline, up_to_date=False)  # nothing is charged or chosen below min_size
        if self._is_limited:
            self._charge(len(live) * (block.kind.length or 1), deadline)
        wanted = np.full(block.n, _ANY) if self._added_share or fresh else None
        if wanted is not None and self._added_share and self._shards is not self._fed:
            wanted[live[self._added_share.places(size, batches, len(live))]] = _ANY_ADDED
        if wanted is None or fresh is None or self._fresh is None:
            return self._filled(block, kind, live, randoms, wanted, deadline)
        free = live[wanted[live] == _ANY]
        places = free[fresh.places(size, batches, len(free))]
        with self._fresh.newest(len(places), deadline) as ids:
            wanted[places[: len(ids)]] = ids
            needed = (
                [*self._fed, self._added] if worker_of(max(ids, default=0)) == ADDED_WORKER else self._fed
            )
            if ids and not all(shard.status.masses[kind] for shard in needed):
                self.refresh(deadline)  # so that the shards that hold them are known not to be empty
            return self._filled(block, kind, live, randoms, wanted, deadline)

    def _filled(
        self,
        block: Block,
        kind: RowKind,
        live: Array,
        randoms: Array,
        wanted: Array | None,
        deadline: Deadline,
    ) -> Block:
        """Fills the `live` rows. One that is overwritten before it is read is drawn afresh.

        `wanted` has an id for each of the block's rows.
        """
        places = live
        while len(unfilled := self._fill(block, kind, places, randoms, wanted, deadline)):
            if len(unfilled) == len(places):
                time.sleep(0.001)
            deadline.check(ANSWER_S)
            places, randoms = unfilled, redrawn(randoms, (len(unfilled), 2))
        self._weigh(block, live)
        if self._fresh and kind == RowKind.SEQUENCE:
            self._fresh.mark(ids := ids_of(block.record.key))
            if wanted is not None:
                block.weight[ids == wanted] = 1  # no chance chose them
        return block.finish()

    def update(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        raise ValueError("update_priorities needs replay.sampler=prioritized")

    def refresh(self, deadline: Deadline) -> None:
        """Reports what is pending to every shard that is there, and notices those that have restarted."""
        try:
            self._ask(dict.fromkeys(self._shards), deadline)
        finally:
            # Answers are awaited in order, so only the first shard that has given none is known to be silent.
            overdue = (s for s in self._shards if time.monotonic() - s.unanswered_since > SILENT_S)
            if (silent := next(overdue, None)) and silent is not self._silent:
                log.warning(
                    "shard %d does not answer, so what is sampled from it grows stale", silent.settings.index
                )
            self._silent = silent

    def _weigh(self, block: Block, places: Array) -> None:
        """Gives the live rows their importance weights. Uniform rows are read with a weight of 1."""

    def _beta(self) -> float:
        """The exponent of importance weights, as far as it has been annealed."""
        replay, sampled = self._replay, sum(shard.status.sampled + shard.unreported for shard in self._shards)
        done = min(1.0, sampled / replay.beta_steps) if replay.beta_steps else 0.0
        return replay.beta + done * (replay.beta_final - replay.beta)

    def _ask(
        self, requests: Mapping[RemoteBuffer, Request | None], deadline: Deadline
    ) -> dict[RemoteBuffer, Drawn]:
        answers = {shard: shard.ask(request, deadline) for shard, request in requests.items()}
        return {shard: answer() for shard, answer in answers.items()}

    def _fill(
        self,
        block: Block,
        kind: RowKind,
        places: Array,
        randoms: Array,
        wanted: Array | None,
        deadline: Deadline,
    ) -> Array:
        """Returns the places that it could not fill."""
        masses = self._masses(kind, deadline, up_to_date=len(self._shards) > 1)
        shares = {self._shards[0]: (places, randoms[:, 1].copy())}
        if len(masses) > 1:
            bounds = self._by_chance(masses).cumsum()
            owners = (bounds / bounds[-1]).searchsorted(randoms[:, 0], side="right")
            if wanted is not None:
                named = shards_of(wanted[places], len(self._fed), added=len(masses) - 1)
                owners = np.where((wanted[places] != _ANY) & (masses[named] > 0), named, owners)
            owned = ((shard, np.flatnonzero(owners == index)) for index, shard in enumerate(self._shards))
            shares = {shard: (places[own], randoms[own, 1]) for shard, own in owned if len(own)}
        requests, decay = {}, block.goals.gamma if block.goals else None
        for shard, (own, own_randoms) in shares.items():
            ids = (
                wanted[own]
                if wanted is not None and not np.isin(wanted[own], (_ANY, _ANY_ADDED)).all()
                else None
            )
            if ids is not None or not (shard.is_uniform and shard.is_mapped):
                requests[shard] = Request(own_randoms, kind, not shard.is_mapped, decay, ids)
        answers = self._ask(requests, deadline) if requests else {}
        return np.concatenate(
            [shard.read(block, kind, *own, answers.get(shard)) for shard, own in shares.items()]
        )

    def _by_chance(self, values: Array) -> Array:
        """The values of the shards that a row picks among. Added episodes with a share have only that."""
        return values[: len(self._fed)] if self._added_share else values

    def _charge(self, steps: int, deadline: Deadline) -> None:
        """Waits until each shard's limiter has counted its share."""
        unpaid = {shard: shard.share_of(steps) for shard in self._fed}
        while True:
            answers = {shard: shard.charge(due, deadline) for shard, due in unpaid.items()}
            if not (unpaid := {shard: due for shard, due in unpaid.items() if not answers[shard]()}):
                return
            deadline.check()
            if any(shard.is_away for shard in unpaid):
                time.sleep(RETRY_S)

    def _masses(self, kind: RowKind, deadline: Deadline, *, up_to_date: bool) -> Array:
        """Each shard's mass, once all are there with enough to sample. `up_to_date`: after every update."""
        must_ask = up_to_date and any(shard.is_out_of_date for shard in self._shards)
        while True:
            if must_ask:
                self.refresh(deadline)
            if self._shards is self._fed and self._fed[0].status.has_added:
                self.expect_added()
                self.refresh(deadline)
            shards = self._shards
            masses = np.array([shard.status.masses[kind] for shard in shards], np.float64)
            has_enough = sum(shard.status.size for shard in shards) >= self._replay.min_size
            if has_enough and self._by_chance(masses).any() and not any(shard.is_away for shard in shards):
                return masses
            if must_ask:
                deadline.check()
                try:
                    self._clients[0].once(deadline).next_insert(deadline.slice(0.05))
                except Unavailable:
                    time.sleep(RETRY_S)
            must_ask = True
