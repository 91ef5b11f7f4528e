"""Saving a running service: each shard writes its own file, and then the supervisor adds the weights."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from stepstream.checkpoints.folder import Checkpoints
from stepstream.control.coordinator.coordinator import CoordinatorClient
from stepstream.control.coordinator.requests import CheckpointRequest
from stepstream.control.coordinator.weights import Channels
from stepstream.control.plan import Plan
from stepstream.control.service_file import finish_checkpoint, resumed_channels
from stepstream.control.shard.shard_server import ShardClient
from stepstream.errors import ServiceError
from stepstream.rpc.calls import Unavailable
from stepstream.support.waiting import Deadline, Expired, holding, retry

_RECOVERY_S = 20.0
"""How long a checkpoint waits for an actor that is restarting."""


class _WhileAnswering(Deadline):
    """A deadline that also passes once an actor that the checkpoint needs has fallen silent."""

    def __init__(self, timeout: float, silent: Callable[[], str | None]) -> None:
        super().__init__(timeout, "the shards to write their files")
        self._silent = silent

    def check(self, grace_s: float = 0) -> None:
        super().check(grace_s)
        if name := self._silent():
            raise Unavailable(f"{name} does not answer")


class Checkpointer:
    """The supervisor's means of saving checkpoints, one at a time.

    `channels` gets the weights of the newest checkpoint. `silent` names an actor that does not answer.
    """

    def __init__(
        self,
        plan: Plan,
        keep: int,
        coordinator: CoordinatorClient,
        shards: Sequence[ShardClient],
        channels: Channels,
        silent: Callable[[], str | None],
    ) -> None:
        self._plan, self._coordinator, self._shards = plan, coordinator, shards
        self._keep, self._channels, self._silent = keep, channels, silent
        self._store, self._saving = Checkpoints(plan.checkpoint_dir or ""), threading.RLock()
        self.newest = self._last_tried = plan.resumed.number
        self.saved_at = time.monotonic()
        """When the newest was saved, or else when the service started."""
        channels.keep(resumed_channels(plan))

    def save(
        self, timeout: float, request: CheckpointRequest | None = None, *, is_last: bool = False
    ) -> Path:
        """Saves a checkpoint, and returns its folder. Raises only ServiceError.

        It has the learner's state from `request`, if that is still waiting when the shards are saved. After
        the last one begins, nothing more is acknowledged.
        """
        deadline = _WhileAnswering(timeout, self._silent)
        try:
            with holding(self._saving, Deadline(timeout, "the checkpoint before")):
                recovery = Deadline(_RECOVERY_S, "the service to recover")
                return retry(
                    lambda: self._attempt(deadline, request, is_last),
                    Unavailable,
                    recovery,
                    longest_pause_s=1,
                )
        except Exception as error:
            why = error.__context__ if isinstance(error, Expired) and error.__context__ else error
            raise ServiceError(f"cannot save a checkpoint in {self._store.folder}: {why}") from None

    def _attempt(self, deadline: Deadline, request: CheckpointRequest | None, is_last: bool) -> Path:
        deadline.check()
        store = self._store
        # Never that of an attempt that was given up, which a shard may still be writing.
        number = self._last_tried = max([self._last_tried, *store.numbers()]) + 1
        try:
            with contextlib.ExitStack() as answers:  # each is awaited, even once another has failed
                for shard in self._shards:
                    answers.callback(shard.once(deadline).save.send(number, is_last))
            if not all(store.shard_file(number, index).exists() for index in range(len(self._shards))):
                raise OSError("the shards' files are not visible here; use a folder that all nodes share")
            # Taken last, the weights are at least as new as any that a saved step used.
            blobs = self._coordinator.until(deadline).weights()
            is_waiting = request and self._coordinator.until(deadline).is_taken(request.token)
            finish_checkpoint(self._plan, number, blobs, request.state if request and is_waiting else None)
            self.newest, self.saved_at = number, time.monotonic()
            self._channels.keep({name: blob._replace(data=blob.data.copy()) for name, blob in blobs.items()})
        finally:
            store.prune(self._keep, self._plan.resumed.passed_over)
        return store.path(number)
