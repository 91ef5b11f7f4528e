"""A worker's or learner's copies of the channels, kept in step with the coordinator's."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from stepstream.control.messages import Blob, News, WorkerReport
from stepstream.waiting import Deadline

if TYPE_CHECKING:
    from stepstream.actors.peer import Peer


class Holder:
    def __init__(self, coordinator: Peer) -> None:
        self._coordinator = coordinator
        self._lock = threading.Lock()
        self.blobs: dict[str, Blob] = {}

    def version(self, channel: str) -> int:
        return self.blobs[channel].version if channel in self.blobs else -1

    def versions(self) -> dict[str, int]:
        return {channel: blob.version for channel, blob in self.blobs.items()}

    def keep(self, channel: str, blob: Blob) -> None:
        with self._lock:
            if blob.version > self.version(channel):
                self.blobs = self.blobs | {channel: blob}

    def sync(
        self, wait_s: float, report: WorkerReport | None = None, deadline: Deadline | None = None
    ) -> News:
        """Gives the coordinator what it lacks. A worker, which passes its report, also takes what is new.

        Raises Unavailable while the coordinator is away.
        """
        peer = self._coordinator
        news: News = peer.attempt("sync", self.versions(), report, wait_s, deadline=deadline)
        for channel in news.wanted:
            peer.attempt("offer", channel, self.blobs[channel], deadline=deadline)
        fetched = {
            channel: blob._replace(data=peer.resolve(blob.data)) for channel, blob in news.blobs.items()
        }
        with self._lock:
            self.blobs = self.blobs | fetched  # all at once: weights may rely on new environment parameters
        return news
