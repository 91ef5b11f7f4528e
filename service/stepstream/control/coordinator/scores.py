"""The evaluation workers' latest results."""

from __future__ import annotations

import collections
import copy
import secrets

from stepstream_proto.records import Evaluation


class Scores:
    """Each evaluation worker's latest result, and a bounded log of all recent ones."""

    def __init__(self) -> None:
        self._epoch, self._count = secrets.token_hex(6), 0
        self._recent: collections.deque[Evaluation] = collections.deque(maxlen=4096)
        self._latest: dict[int, tuple[tuple[int, int], Evaluation]] = {}
        """For each worker: the versions of the weights and the environment's parameters, and the result."""

    def add(self, worker: int, env_version: int, evaluation: Evaluation) -> None:
        """Logs a worker's result. One that is sent twice is kept once."""
        versions = evaluation.policy_version, env_version
        if worker not in self._latest or self._latest[worker][0] != versions:
            kept = copy.deepcopy(evaluation)  # since the caller's arrays may be in Ray's store
            self._latest[worker] = versions, kept
            self._recent.append(kept)
            self._count += 1

    def find(self, policy_version: int, env_version: int) -> Evaluation | None:
        """A result under those versions or later ones, if there is one."""
        fits = (
            e for (policy, env), e in self._latest.values() if policy >= policy_version and env >= env_version
        )
        return next(fits, None)

    def since(self, epoch: str, cursor: int) -> tuple[str, int, list[Evaluation]]:
        """The `epoch` and `cursor` to pass next time, and the evaluations made since the given ones."""
        new = self._count - (cursor if epoch == self._epoch else 0)
        return self._epoch, self._count, list(self._recent)[-new:] if new else []
