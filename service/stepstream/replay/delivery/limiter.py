"""Holds sampled steps at `ratio` times inserted steps."""

from __future__ import annotations


class Limiter:
    """Sampling never gets ahead of the ratio; inserts get ahead of it by a bounded slack.

    With chunks of n steps, requests of up to k steps and ratio r, the slack is r·n + k. So whenever a request
    has to wait, a chunk is allowed, and the two never wait for each other. Each further worker adds a chunk
    to the slack. Each shard has its own, which counts its workers' share of every request. It holds no insert
    back until `min_size` is reached and a window is complete.
    """

    def __init__(self, ratio: float, chunk_steps: int) -> None:
        self._ratio, self._chunk_steps = ratio, chunk_steps
        self.inserted = 0
        self.sampled = 0
        self._largest_request = 0

    def restore(self, inserted: int, sampled: int, ratio: float) -> None:
        """Counts that were made under `ratio`. What could be sampled then can be now, and no more."""
        self.inserted, self.sampled = inserted, sampled + round((self._ratio - ratio) * inserted)

    def take(self, steps: int) -> bool:
        """Counts the request, if it may go ahead."""
        self._largest_request = max(self._largest_request, steps)
        if self.sampled + steps > self._ratio * self.inserted:
            return False
        self.sampled += steps
        return True

    def chunks_allowed(self, workers: int = 1) -> int:
        """How many more chunks each of that many workers may start."""
        # The same arithmetic as in `take`, so that no rounding can make both sides wait.
        owed = self.sampled + self._largest_request - self._ratio * self.inserted
        if owed < 0:
            return 0
        return max(1, int((1 + owed / (self._ratio * self._chunk_steps)) / workers))
