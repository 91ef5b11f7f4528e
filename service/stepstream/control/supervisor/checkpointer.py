"""Saving a running service: each shard writes its own file, and then the supervisor adds the weights."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence

from stepstream.control.coordinator.coordinator import CoordinatorClient
from stepstream.control.coordinator.requests import CheckpointRequest
from stepstream.control.coordinator.weights import Channels
from stepstream.control.messages import ENV, POLICY, Blob
from stepstream.control.plan import Plan
from stepstream.control.service_file import CheckpointWriter, LearnerState, resumed_channels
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


class Checkpointer(CheckpointWriter):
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
        super().__init__(plan, keep)
        self._coordinator, self._shards, self._channels = coordinator, shards, channels
        self._silent, self._saving = silent, threading.RLock()
        channels.keep(resumed_channels(plan))

    def save(self, timeout: float, request: CheckpointRequest | None = None, *, is_last: bool = False) -> str:
        """Saves a checkpoint, and returns its folder. Raises only ServiceError.

        It has the learner's state from `request`, if that is still waiting when the shards are saved. After
        the last one begins, nothing more is acknowledged.
        """
        deadline = _WhileAnswering(timeout, self._silent)

        def write_shards(number: int) -> tuple[dict[str, Blob], LearnerState | None]:
            with contextlib.ExitStack() as answers:  # each is awaited, even once another has failed
                for shard in self._shards:
                    answers.callback(shard.once(deadline).save.send(number, is_last))
            if not all(self.store.shard_file(number, index).exists() for index in range(len(self._shards))):
                raise OSError("the shards' files are not visible here; use a folder that all nodes share")
            coordinator = self._coordinator.until(deadline)
            blobs = coordinator.download(POLICY, ENV)  # last, so that no saved step used newer ones
            self._channels.keep({name: blob._replace(data=blob.data.copy()) for name, blob in blobs.items()})
            return blobs, request.state if request and coordinator.is_taken(request.token) else None

        def attempt() -> str:
            deadline.check()  # first, so that waiting for a silent actor takes no numbers
            return self.write(write_shards)

        try:
            with holding(self._saving, Deadline(timeout, "the checkpoint before")):
                recovery = Deadline(_RECOVERY_S, "the service to recover")
                return retry(attempt, Unavailable, recovery, longest_pause_s=1)
        except Exception as error:
            why = error.__context__ if isinstance(error, Expired) and error.__context__ else error
            raise ServiceError(f"cannot save a checkpoint in {self.store.folder}: {why}") from None
