"""A buffer shard: it keeps the newest chunks and added episodes, and learners sample rows from them."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Mapping

import numpy as np

from stepstream.replay.delivery.added_lane import AddedLane
from stepstream.replay.delivery.added_steps import Addition
from stepstream.replay.delivery.ledger import Ledger
from stepstream.replay.delivery.limiter import Limiter
from stepstream.replay.delivery.messages import Position
from stepstream.replay.delivery.shard import Shard
from stepstream.replay.delivery.table import Table, planned_bytes
from stepstream.replay.sampling.by_id import newest_sequences
from stepstream.replay.sampling.draws import Drawn, Feedback, Request, ShardStatus
from stepstream.replay.settings import ADDED_WORKER, ShardSettings
from stepstream.support.logs import log
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.spec import Spec
from stepstream_proto.step_ids import first_prefill_seq
from stepstream_proto.tree import Tree

_KEPT_TOKENS = 1 << 16
"""A caller repeats a call within seconds, long before so many others have been stored."""
_UNRECORDED_STEPS = 1 << 32
"""More than a shard can be given between two ledgers."""


class BufferShard(Shard):
    """A shard that learners sample from. When it dies, all that it took since its last checkpoint is lost.

    Only shard 0 is given added episodes. They are in its checkpoints, with the tokens of their calls, so a
    call that is repeated after the shard's death is stored again only if it died too. A new process gives
    the episodes that it restores ids beyond any that the last can have used.
    """

    def __init__(self, settings: ShardSettings, node: str | None = "", sharing: int = 1) -> None:
        super().__init__(settings, node, sharing)
        ratio = settings.samples_per_insert
        self.limiter = Limiter(ratio, settings.chunk_steps) if ratio else None
        self.sampled = self._sampled_before = self._stale_states = 0
        self._stale_priorities = 0
        """Those that no selector of this process has counted."""
        self._learners = itertools.count()
        self.added: AddedLane | None = None
        self._lane_node = (node or "") if settings.shared_memory else None  # inline, this process maps it
        self._tokens: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._steps_added = self._added_lost = self._least_step = 0
        self._restored = dict.fromkeys(self.accounts, 0)
        """How many of each worker's chunks the checkpoint had, and had not counted as lost."""

    def recover(self, ledger: Ledger) -> None:
        self._restored = {worker: account.head - account.lost for worker, account in self.accounts.items()}
        super().recover(ledger)
        self.sampled = self._sampled_before = max(self.sampled, ledger.sampled)
        self._stale_priorities = max(self._stale_priorities, ledger.stale_priority_updates)
        self._stale_states = max(self._stale_states, ledger.stale_state_updates)
        for worker in self.absent:
            account = self.accounts[worker]
            account.granted = account.reserved  # it may have been granted more since that ledger
            self._skip(worker, account.head)
            self._count_loss(worker, "the shard died with them")
        kept = self._steps_added - self._added_lost
        self._steps_added = max(self._steps_added, ledger.steps_added)
        self._added_lost = max(ledger.added_lost, self._steps_added - kept)
        if lost := self._added_lost - ledger.added_lost:
            log.warning("lost %d added steps: the shard died with them", lost)
        self._least_step = ledger.next_added_step + _UNRECORDED_STEPS
        if self.added is not None:
            self.added.renumber(self._least_step)
        self.ask_for_record(needed=True)

    def ledger(self) -> Ledger:
        ledger = super().ledger()
        return ledger._replace(
            nbytes=sum(store.nbytes for store in self.stores),
            sampled=self.sampled,
            stale_priority_updates=self._stale_priority_updates(),
            steps_added=self._steps_added,
            added_lost=self._added_lost,
            next_added_step=self.added.steps.stop if self.added else self._least_step,
            stale_state_updates=self._stale_states,
        )

    @property
    def stores(self) -> list[Table | AddedLane]:
        return [store for store in (self.table, self.added) if store]

    def prefill(self, chunks: Iterable[Chunk]) -> None:
        """Stores a dataset's chunks, under seqs that live ones never reach. They count in no total."""
        first = first_prefill_seq(self.settings.chunk_steps, self._table.spec.state_period)
        for chunk in chunks:
            self._table.insert(dataclasses.replace(chunk, seq=first + chunk.seq))

    def sampling_state(self) -> dict[str, Tree]:
        return {
            "priorities": self.table and (self.table.selector.default, self._stale_priority_updates()),
            "sampled": self.sampled,
            "limiter": self.limiter and (self.limiter.inserted, self.limiter.sampled),
            "samples_per_insert": self.settings.samples_per_insert,
            "added": {
                "lane": self.added and self.added.save(),
                "tokens": np.fromiter(self._tokens, np.int64),
                "counts": (self._steps_added, self._added_lost, self._stale_states),
            },
        }

    def restore_sampling_state(self, data: Mapping[str, Tree]) -> None:
        self.sampled = self._sampled_before = int(data["sampled"])
        if self.limiter is not None and data["limiter"]:
            inserted, sampled = map(int, data["limiter"])
            self.limiter.restore(inserted, sampled, float(data["samples_per_insert"]))
        if self.table is not None and (saved := data["priorities"]):
            self.table.selector.default, self._stale_priorities = float(saved[0]), int(saved[1])
        if added := data.get("added"):
            self._tokens = collections.OrderedDict.fromkeys(added["tokens"].tolist())
            self._steps_added, self._added_lost, self._stale_states = map(int, added["counts"])
            if added["lane"]:
                self.added = AddedLane.restored(
                    self.settings, added["lane"], self._lane_node, self._planned()
                )

    # Learners

    def enrol(self) -> tuple[int, int]:
        """Numbers to seed one learner's draws with. They differ between learners, and after a resume."""
        return self._sampled_before, next(self._learners)

    def on_feedback(self, feedback: Feedback) -> None:
        self.sampled += feedback.sampled
        self.absorb_all()
        if self.table is not None:
            self.table.on_feedback(feedback)

    def status(self) -> ShardStatus:
        status = self.table.status() if self.table else ShardStatus(0)
        return status._replace(
            sampled=self.sampled, size=self.size, running=self.running, has_added=self.added is not None
        )

    def charge(self, steps: int) -> bool:
        """Counts steps that a learner is about to sample, if the limiter allows them."""
        self.absorb_all()
        return self.limiter is None or self.limiter.take(steps)

    def draw(self, request: Request | None) -> Drawn:
        status = self.status()
        # With several shards, the learner holds their sum against min_size.
        too_small = self.settings.shards == 1 and status.size < self.settings.min_size
        return Drawn(status) if self.table is None or too_small else self.table.draw(status, request)

    def draw_added(self, request: Request | None, feedback: Feedback) -> Drawn:
        """`on_feedback` and `draw`, for the added episodes. Their steps count in the shard's own status."""
        self.sampled += feedback.sampled
        if (lane := self.added) is None:
            self._stale_priorities += 0 if feedback.ids is None else len(feedback.ids)
            return Drawn(ShardStatus(0))
        lane.on_feedback(feedback)
        return lane.draw(lane.status(), request)

    def add(self, addition: Addition) -> None:
        """Stores a call's episodes, unless it has them already."""
        if addition.token in self._tokens:
            return
        if self.added is None:
            spec = Spec.from_data(addition.spec)
            self.added = AddedLane(self.settings, spec, self._lane_node, self._planned(), self._least_step)
        if self.table is not None:
            selector = self.added.selector
            selector.highest_elsewhere = max(selector.highest_elsewhere, self.table.selector.extremes[1])
        for records in addition.records:
            self.added.append(records)
            self._steps_added += int(records.lengths.sum())
        self._tokens[addition.token] = None
        if len(self._tokens) > _KEPT_TOKENS:
            self._tokens.popitem(last=False)

    def update_states(self, ids: Array, states: Mapping[str, Array]) -> None:
        """Replaces the policy's state where a sequence starts at one of `ids`. No worker may be writing."""
        self._stale_states += len(ids) - sum(store.replace_states(ids, states) for store in self.stores)

    def newest(self, since: Mapping[int, int], most: int) -> tuple[dict[int, int], Array]:
        """The sequences that are newer than at an earlier call: the next `since`, and `newest_sequences`."""
        self.absorb_all()
        lanes, length = [], self.settings.sequence_length or 1
        if table := self.table:
            lanes = [(table.spec, w, table.last_run(w, stop)) for w, stop in self.next_seqs.items()]
        if self.added and not (self.settings.added_share and self.running):
            lanes.append((self.added.ring.layout.spec, ADDED_WORKER, self.added.steps))
        found, reached = [np.empty((0, 2), np.int64)], dict(since)
        for spec, worker, steps in lanes:
            unseen = range(max(steps.start, since.get(worker, 0)), steps.stop)
            found.append(newest_sequences(spec, worker, unseen, length, most))
            reached[worker] = max(unseen.start, steps.stop - length + 1)
        return reached, np.concatenate(found)

    def follow(self, cursors: Mapping[int, int]) -> Array | None:
        """The next chunk of the first worker in `cursors` that has one; its newest if that one is gone."""
        self.absorb_all()
        for worker, seq in cursors.items():
            if self.table is not None and seq < (head := self.next_seqs[worker]):
                for wanted in (seq, head - 1):
                    if (encoded := self.table.ring.encoded(worker, wanted)) is not None:
                        return encoded
        return None

    # Delivery

    @property
    def size(self) -> int:
        live = self.table.held * self.settings.chunk_steps if self.table else 0
        return live + (len(self.added.held) if self.added else 0)

    def limit(self, worker: int) -> int:
        if self.limiter is None:
            return sys.maxsize
        allowed = self.limiter.chunks_allowed(len(self.settings.running_slots(self.running)))
        return self.next_seqs[worker] + max(allowed, self._is_filling())

    def _take_back(self, worker: int, position: Position) -> None:
        self._skip(worker, max(self.accounts[worker].head, position.first_seq))

    def _leave_gap(self, worker: int) -> None:
        account = self.accounts[worker]
        self._restored[worker] = account.head - account.lost  # this process has lost nothing of its own
        super()._leave_gap(worker)

    def _missing(self, worker: int) -> int:
        account = self.accounts[worker]
        return max(0, account.head - self._restored[worker] - account.lost)

    def _absorb(self, worker: int) -> list[Chunk]:
        chunks = super()._absorb(worker)
        if self.limiter is not None:
            self.limiter.inserted += len(chunks) * self.settings.chunk_steps
        if self.parked:
            for _ in chunks:
                self._age_out()
        return chunks

    def _age_out(self) -> None:
        """Drops a retired worker's oldest chunk, while the shard holds more than the others' rings can."""
        if self._table.held > sum(self.settings.running_slots(self.running)):
            rings = [self._table.slots_in_order(worker) for worker in self.parked if worker >= self.running]
            if len(fullest := max(rings, key=len, default=np.empty(0))):
                self._table.drop(int(fullest[0]))

    def _is_filling(self) -> bool:
        """Whether sampling cannot begin yet, so that the limiter must not hold inserts back."""
        sampleable = all(selector.mass for selector in self._table.selectors.values())
        return self.size < self.settings.min_size_share(self.running) or not sampleable

    def _stale_priority_updates(self) -> int:
        return self._stale_priorities + sum(store.selector.stale_updates for store in self.stores)

    def _planned(self) -> int:
        """The memory that the workers' steps may come to take on this node."""
        table = self.table
        return (
            self._sharing * planned_bytes(self.settings, table.layout, table.shape.state_bytes)
            if table
            else 0
        )
