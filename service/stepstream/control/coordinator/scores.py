"""The evaluation workers' latest results, and the weights that wait for one."""

from __future__ import annotations

import collections
import copy
import secrets
from typing import NamedTuple

from stepstream.rpc.calls import Unavailable
from stepstream_proto.codec import Array
from stepstream_proto.records import Evaluation

_KEPT = 4096
_MOST_WAITING = 8


class Versions(NamedTuple):
    """The versions of the weights and of the environment's parameters."""

    policy: int
    env: int


class Scores:
    """Each evaluation worker's latest result, and a bounded log of all recent ones."""

    def __init__(self) -> None:
        self._epoch, self._count = secrets.token_hex(6), 0
        self._recent: collections.deque[Evaluation] = collections.deque(maxlen=_KEPT)
        self._latest: dict[int, tuple[Versions, Evaluation]] = {}

    def add(self, worker: int, env_version: int, evaluation: Evaluation) -> None:
        """A result sent twice is kept once."""
        versions = Versions(evaluation.policy_version, env_version)
        if worker not in self._latest or self._latest[worker][0] != versions:
            kept = copy.deepcopy(evaluation)  # since the caller's arrays may be in Ray's store
            self._latest[worker] = versions, kept
            self._recent.append(kept)
            self._count += 1

    def find(self, wanted: Versions) -> Evaluation | None:
        """One of those versions, or of later ones."""
        fits = (e for v, e in self._latest.values() if v.policy >= wanted.policy and v.env >= wanted.env)
        return next(fits, None)

    def since(self, epoch: str, cursor: int) -> tuple[str, int, list[Evaluation]]:
        """The `epoch` and `cursor` to pass next time, and the evaluations made since the given ones."""
        new = self._count - (cursor if epoch == self._epoch else 0)
        return self._epoch, self._count, list(self._recent)[-new:] if new else []


class Trials:
    """Weights that learners want scored without publishing them, by the token of each call."""

    def __init__(self) -> None:
        self._waiting: dict[str, Array] = {}
        self._scores: dict[str, Evaluation] = {}

    def __contains__(self, token: str) -> bool:
        return token in self._waiting or token in self._scores

    def add(self, token: str, data: Array) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            raise Unavailable(f"{_MOST_WAITING} sets of weights are waiting for a score")
        self._waiting[token] = data

    def next(self) -> tuple[str, Array] | None:
        """The one that was given out longest ago. It waits on until it is scored, as a worker may die."""
        for token in self._waiting:
            self._waiting[token] = self._waiting.pop(token)
            return token, self._waiting[token]
        return None

    def finish(self, token: str, evaluation: Evaluation) -> None:
        if self._waiting.pop(token, None) is not None:
            self._scores[token] = copy.deepcopy(evaluation)
            if len(self._scores) > 8 * _MOST_WAITING:
                del self._scores[next(iter(self._scores))]

    def score(self, token: str) -> Evaluation | None:
        return self._scores.get(token)
