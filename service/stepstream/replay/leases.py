"""Queue mode's account of who holds which chunk, and which are done with."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stepstream.replay.messages import Claim, Name


@dataclass
class _Learner:
    since: int
    heard: int | None
    """None: a worker says that it was there before the shard restarted."""
    silent_s: float = 0.0
    serial: int = 0
    """Of its latest complete claim."""


class Leases:
    """A chunk goes to one learner, and again only if that learner leaves or falls silent without an ack."""

    def __init__(self, workers: Iterable[int], lease_s: float) -> None:
        self.floors = dict.fromkeys(workers, 0)
        self.acked: dict[int, set[int]] = {worker: set() for worker in self.floors}
        self.seen = dict.fromkeys(self.floors, -1)
        self.min_version = 0
        self.redelivered = 0
        self._lease_s = lease_s
        self._holders: dict[Name, str] = {}
        self._learners: dict[str, _Learner] = {}
        self._events = itertools.count()
        self._turns = list(self.floors)

    @property
    def learners(self) -> tuple[str, ...]:
        return tuple(sorted(self._learners))

    def restore(
        self, worker: int, floor: int, acked: Iterable[int] = (), learners: Iterable[str] = ()
    ) -> None:
        """Takes a worker's word for what happened before a restart."""
        self.floors[worker] = floor = max(floor, self.floors[worker])  # a learner may have spoken first
        self.acked[worker] = {seq for seq in (*self.acked[worker], *acked) if seq >= floor}
        self._holders = {
            (w, seq): who for (w, seq), who in self._holders.items() if w != worker or seq >= floor
        }
        self._raise_floor(worker)
        for learner in learners:
            self._learners.setdefault(learner, _Learner(next(self._events), None))

    def state(self) -> tuple[object, ...]:
        """What workers are told."""
        return (
            tuple(self.floors.values()),
            sum(map(len, self.acked.values())),
            self.learners,
            self.min_version,
        )

    def hear(self, claim: Claim) -> None:
        now = next(self._events)
        learner = self._learners.setdefault(claim.learner, _Learner(now, now))
        learner.heard, learner.silent_s = now, 0.0
        self.min_version = max(self.min_version, claim.version)
        for worker, seq in claim.seen.items():
            self.seen[worker] = max(self.seen[worker], seq)
        for worker, seq in claim.acks:
            self._holders.pop((worker, seq), None)
            if seq >= self.floors[worker]:
                self.acked[worker].add(seq)
                self._raise_floor(worker)
        if claim.serial < learner.serial:
            return
        if claim.complete:
            learner.serial = claim.serial
            self._release(claim.learner)
        for name in claim.holding:
            if not self._is_acked(name):
                self._holders.setdefault(name, claim.learner)

    def take(self, claim: Claim, heads: Mapping[int, int], *, from_each: bool) -> list[Name]:
        """The oldest free chunk of the worker whose turn it is, or of every worker; else nothing."""
        learner = claim.learner
        if not self._may_take(learner) or claim.serial < self._learners[learner].serial:
            return []
        names = []
        for worker in list(self.floors) if from_each else self._turns:
            free = ((worker, seq) for seq in range(self.floors[worker], heads.get(worker, 0)))
            name = next((n for n in free if n not in self._holders and not self._is_acked(n)), None)
            if name is None and from_each:
                return []
            if name is not None:
                names.append(name)
                if not from_each:
                    self._turns.remove(worker)
                    self._turns.append(worker)
                    break
        self._holders.update(dict.fromkeys(names, learner))
        return names

    def leave(self, learner: str) -> None:
        self._release(learner)
        self._learners.pop(learner, None)

    def tick(self, seconds: float) -> bool:
        """Returns whether a learner expired."""
        before = len(self._learners)
        for name, learner in list(self._learners.items()):
            learner.silent_s += seconds
            if learner.silent_s > self._lease_s:
                self.redelivered += sum(who == name for who in self._holders.values())
                self.leave(name)
        return len(self._learners) < before

    def _may_take(self, name: str) -> bool:
        """A newcomer waits until those who may hold older chunks have spoken, or expired, to keep order."""
        if name not in self._learners:
            return False
        since, holders = self._learners[name].since, set(self._holders.values())
        return not any(
            other.heard is None or (other.heard < since and who in holders)
            for who, other in self._learners.items()
        )

    def _is_acked(self, name: Name) -> bool:
        return name[1] < self.floors[name[0]] or name[1] in self.acked[name[0]]

    def _release(self, learner: str) -> None:
        self._holders = {name: who for name, who in self._holders.items() if who != learner}

    def _raise_floor(self, worker: int) -> None:
        while self.floors[worker] in self.acked[worker]:
            self.acked[worker].remove(self.floors[worker])
            self.floors[worker] += 1
