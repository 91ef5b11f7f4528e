"""The latest version on each channel: weights, environment parameters, and the job itself.

Workers, learners and the supervisor each keep copies, and put them back if the coordinator restarts.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping

import numpy as np

from stepstream.control.messages import ENV, Blob
from stepstream.rpc.calls import Refused
from stepstream_proto.codec import Array

_TOKENS_KEPT = 1024


class Outdated(Refused):
    """Another learner has published environment parameters since this one read them."""


class Channels:
    """The newest Blob that one process has of each channel."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.blobs: dict[str, Blob] = {}
        """Replaced whole, so a reader sees weights together with the environment parameters of their time."""

    def version(self, channel: str) -> int:
        return self.blobs[channel].version if channel in self.blobs else -1

    def versions(self) -> dict[str, int]:
        return {channel: blob.version for channel, blob in self.blobs.items()}

    def keep(self, blobs: Mapping[str, Blob]) -> None:
        """Stores each of the blobs that is newer than this process's copy."""
        with self._lock:
            self.blobs = self.blobs | {c: blob for c, blob in blobs.items() if blob.version > self.version(c)}


class WeightStore(Channels):
    """The coordinator's copies. It alone gives out new version numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._reported: dict[str, int] = {}
        self._tokens: dict[str, int] = {}

    def wanted(self, have: Mapping[str, int]) -> tuple[str, ...]:
        """The channels on which that holder is ahead."""
        for channel, version in have.items():
            self._reported[channel] = max(version, self._reported.get(channel, -1))
        return tuple(channel for channel, version in have.items() if version > self.version(channel))

    @property
    def caught_up(self) -> bool:
        """Whether it has all that anyone has reported having."""
        return all(self.version(channel) >= version for channel, version in self._reported.items())

    def offer(self, channel: str, blob: Blob) -> None:
        if blob.version > self.version(channel):
            # Bytes in Ray's store, which are read-only, are copied out of it.
            self.keep({channel: blob._replace(data=np.require(blob.data, requirements="W"))})
            self._tokens[blob.token] = blob.version
            if len(self._tokens) > _TOKENS_KEPT:
                del self._tokens[next(iter(self._tokens))]

    def publish(self, channel: str, data: Array, token: str, after: int) -> int:
        """Returns the new version, which is above `after`.

        Environment parameters carry on the count of resets of version `after`, so that must be the newest.
        """
        if token not in self._tokens:
            if channel == ENV and self.version(ENV) > after:
                raise Outdated
            self.offer(channel, Blob(max(after, self.version(channel)) + 1, data, token))
        return self._tokens[token]
