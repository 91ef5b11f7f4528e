"""The scores of published weights."""

from __future__ import annotations

import collections
import copy
import secrets

from stepstream_proto.records import Evaluation


class Scores:
    """A bounded log of the versions that have been scored, in the order in which their scores came."""

    def __init__(self) -> None:
        self._epoch, self._count = secrets.token_hex(6), 0
        self._recent: collections.deque[Evaluation] = collections.deque(maxlen=4096)

    def add(self, evaluation: Evaluation) -> None:
        """Logs a score, unless its version has one: all evaluators give the same."""
        if self.find(evaluation.policy_version) is None:
            self._recent.append(copy.deepcopy(evaluation))  # since the caller's arrays may be in Ray's store
            self._count += 1

    def find(self, version: int) -> Evaluation | None:
        return next((score for score in reversed(self._recent) if score.policy_version == version), None)

    def since(self, seen: tuple[str, int]) -> tuple[tuple[str, int], list[Evaluation]]:
        """What to pass as `seen` next time, and the scores since the call that gave this one."""
        new = self._count - (seen[1] if seen[0] == self._epoch else 0)
        return (self._epoch, self._count), list(self._recent)[-new:] if new else []
