"""A queue's record of which learner holds which chunk, and which chunks are done with."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stepstream.replay.delivery.messages import ChunkId, Claim


@dataclass
class _Learner:
    """When a learner was heard, on a clock that ticks with each claim that the shard gets."""

    first_heard: int
    last_heard: int | None
    """None: the ledger says that it was there before the shard restarted."""
    silent_s: float = 0.0
    serial: int = 0
    """Of its latest complete claim."""


class Leases:
    """A chunk goes to one learner, and again only if that learner leaves or falls silent without an ack."""

    def __init__(self, workers: Iterable[int], lease_s: float) -> None:
        self.floors = dict.fromkeys(workers, 0)
        """Every seq below a worker's floor is done with."""
        self.acked: dict[int, set[int]] = {worker: set() for worker in self.floors}
        """Those above the floor that are."""
        self.min_version = self.redelivered = 0
        self._lease_s = lease_s
        self._holders: dict[ChunkId, str] = {}
        self._learners: dict[str, _Learner] = {}
        self._events = itertools.count()
        self._turns = list(self.floors)

    @property
    def learners(self) -> tuple[str, ...]:
        return tuple(sorted(self._learners))

    @property
    def all_heard(self) -> bool:
        """Whether every learner from before a restart has said what it holds, or has expired."""
        return all(learner.last_heard is not None for learner in self._learners.values())

    def summary(self) -> tuple[int, ...]:
        """Changes whenever a chunk is acknowledged, or a learner comes, goes or publishes."""
        done = sum(self.floors.values()) + sum(map(len, self.acked.values()))
        return done, len(self._learners), self.min_version

    def recover(self, learners: Iterable[str], min_version: int, redelivered: int) -> None:
        self._learners = {name: _Learner(next(self._events), None) for name in learners}
        self.min_version, self.redelivered = min_version, redelivered

    def restore(self, worker: int, floor: int, acked: Iterable[int] = ()) -> None:
        """Adds what a checkpoint, a ledger, a learner or the worker knows to be done with."""
        self.floors[worker] = floor = max(floor, self.floors[worker])
        self.acked[worker] = {seq for seq in (*self.acked[worker], *acked) if seq >= floor}
        self._raise_floor(worker)
        self._holders = {chunk: who for chunk, who in self._holders.items() if not self.is_acked(chunk)}

    def on_claim(self, claim: Claim) -> None:
        now = next(self._events)
        learner = self._learners.setdefault(claim.learner, _Learner(now, now))
        learner.silent_s = 0.0
        # After a restart only a complete claim will do: the last process's answer may still bring it a chunk.
        if claim.complete or learner.last_heard is not None:
            learner.last_heard = now
        self.min_version = max(self.min_version, claim.version)
        for worker, floor in claim.floors:
            if floor > self.floors[worker]:
                self.restore(worker, floor)
        for chunk in claim.acks:
            self._acknowledge(chunk)
        if claim.serial < learner.serial:
            return
        if claim.complete:
            learner.serial = claim.serial
            self._release(claim.learner)
        for chunk in claim.holding:
            if not self.is_acked(chunk):
                self._holders.setdefault(chunk, claim.learner)

    def next_free(self, stored: Mapping[int, range], workers: Sequence[int] | None) -> list[ChunkId]:
        """The oldest free chunk of each of `workers`, or of the worker whose turn it is; else nothing."""
        found = []
        for worker in self._turns if workers is None else workers:
            seq = next((seq for seq in stored[worker] if not self.was_given((worker, seq))), None)
            if seq is not None:
                found.append((worker, seq))
            if (seq is None) != (workers is None):
                break
        return found if workers is None or len(found) == len(workers) else []

    def take(self, claim: Claim, chunks: Sequence[ChunkId]) -> bool:
        """Leases free chunks to the claim's learner, if it may have any now."""
        if not self._may_take(claim.learner) or claim.serial < self._learners[claim.learner].serial:
            return False
        for chunk in chunks:
            self._holders[chunk] = claim.learner
            self._turns.remove(chunk[0])
            self._turns.append(chunk[0])
        return True

    def write_off(self, worker: int, stop: int) -> int:
        """Counts as done the chunks below `stop` that no learner has, and returns how many they were."""
        chunks = [(worker, seq) for seq in range(self.floors[worker], stop)] if self.all_heard else []
        missing = [chunk for chunk in chunks if not self.was_given(chunk)]
        for chunk in missing:
            self._acknowledge(chunk)
        return len(missing)

    def leave(self, learner: str) -> None:
        self._release(learner)
        self._learners.pop(learner, None)

    def tick(self, seconds: float) -> bool:
        """Expires the learners that are silent. Returns whether one had not spoken since a restart."""
        was_unheard = False
        for name, learner in list(self._learners.items()):
            learner.silent_s += seconds
            if learner.silent_s > self._lease_s:
                self.redelivered += sum(who == name for who in self._holders.values())
                was_unheard |= learner.last_heard is None
                self.leave(name)
        return was_unheard

    def is_acked(self, chunk: ChunkId) -> bool:
        return chunk[1] < self.floors[chunk[0]] or chunk[1] in self.acked[chunk[0]]

    def was_given(self, chunk: ChunkId) -> bool:
        return chunk in self._holders or self.is_acked(chunk)

    def _may_take(self, name: str) -> bool:
        """A newcomer waits until those who may hold older chunks have spoken, or expired, to keep order."""
        if name not in self._learners:
            return False
        since, holders = self._learners[name].first_heard, set(self._holders.values())
        return not any(
            other.last_heard is None or (other.last_heard < since and who in holders)
            for who, other in self._learners.items()
        )

    def _acknowledge(self, chunk: ChunkId) -> None:
        self._holders.pop(chunk, None)
        if not self.is_acked(chunk):
            self.acked[chunk[0]].add(chunk[1])
            self._raise_floor(chunk[0])

    def _release(self, learner: str) -> None:
        self._holders = {chunk: who for chunk, who in self._holders.items() if who != learner}

    def _raise_floor(self, worker: int) -> None:
        while self.floors[worker] in self.acked[worker]:
            self.acked[worker].remove(self.floors[worker])
            self.floors[worker] += 1
