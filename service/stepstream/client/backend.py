"""The Backend: all that a `Run` needs of a service, wherever that runs.

`runtime/ray/backend.py` reaches actors, and `runtime/inline/backend.py` holds the same plain objects in the
calling process. A backend is given arguments that `Run` has already checked.
"""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from stepstream.client.encoder import Encoder
from stepstream.config import Config
from stepstream.control.coordinator.requests import Request, StatsRequest
from stepstream.control.messages import Blob
from stepstream.control.plan import Plan
from stepstream.control.service_file import LearnerState
from stepstream.rpc.calls import Peer
from stepstream.stats import Stats
from stepstream.support.waiting import Deadline
from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.records import Evaluation, Rollout
from stepstream_proto.tree import Tree

if TYPE_CHECKING:
    from stepstream.client.batches import Batches

T = TypeVar("T")


class Queue(Protocol):
    """A learner's end of a queue. Asking for more acknowledges what was handed out last."""

    def next(
        self, build: Callable[[list[Chunk]], T], deadline: Deadline, *, workers: Sequence[int] | None = None
    ) -> T:
        """`build` gets a chunk of each of `workers`, or one of any. If it raises, none is lost."""

    def recall(self, deadline: Deadline) -> None:
        """Takes back what the call with that deadline handed out, since it never reached the learner."""


class Backend(abc.ABC):
    """A running service, as one learner sees it. `shards` has the connection to each."""

    def __init__(
        self, config: Config, plan: Plan, address: str, encoder: Encoder, shards: Sequence[Peer]
    ) -> None:
        self.config, self.plan, self.address, self.shards = config, plan, address, shards
        self.encoder, self.layout = encoder, Layout(encoder.spec)
        self.sampling: Batches | None = None
        """What `batches` has returned, until this is closed."""
        self._lock = threading.Lock()

    @abc.abstractmethod
    def check(self) -> None:
        """Raises the error that the service, or this learner's use of it, has ended with."""

    # Data

    def batches(self) -> Batches:
        """This learner's one sampler of a buffer."""
        with self._lock:
            self.check()
            self.sampling = self.sampling or self._open_batches()
            return self.sampling

    @abc.abstractmethod
    def _open_batches(self) -> Batches: ...

    @abc.abstractmethod
    def queue(self) -> Queue:
        """This learner's one reader of a queue."""

    @abc.abstractmethod
    def rollouts(
        self, workers: range, is_rank: bool, build: Callable[[Sequence[Chunk]], Rollout], nbytes: int
    ) -> tuple[Callable[[Deadline], Rollout], Callable[[], None]]:
        """A function that gives the next rollout of those workers, and one that ends any work ahead of need.

        Each has `nbytes`. `is_rank`: other learners take the other workers' chunks.
        """

    # Weights and environment parameters

    @abc.abstractmethod
    def publish(self, params: Tree, deadline: Deadline) -> int:
        """Publishes weights, and returns their version."""

    @abc.abstractmethod
    def send(self, channel: str, data: Array, after: int, deadline: Deadline) -> int:
        """Publishes what is encoded already, as `WeightStore.publish` does."""

    @abc.abstractmethod
    def fetch(self, channel: str, deadline: Deadline) -> Blob:
        """The newest version. Its bytes must not be changed."""

    # The service

    @abc.abstractmethod
    def ask(self, request: Request[T], deadline: Deadline) -> T:
        """The service's answer to a request."""

    @abc.abstractmethod
    def evaluations(self, deadline: Deadline) -> list[Evaluation]:
        """The scores since the last call."""

    def stats(self, deadline: Deadline) -> Stats:
        if (batches := self.sampling) is None:
            return self.ask(StatsRequest(), deadline)
        batches.report()
        return batches.with_own_counts(self.ask(StatsRequest(), deadline))

    @abc.abstractmethod
    def scale(self, workers: int, deadline: Deadline) -> None: ...

    @abc.abstractmethod
    def checkpoint(self, state: LearnerState | None, deadline: Deadline) -> str:
        """The new checkpoint's folder. With a learner's `state`, the chunks in hand count as used."""

    @abc.abstractmethod
    def wait(self, timeout: float | None) -> bool:
        """Whether the service ended within that time."""

    @property
    def is_stopping(self) -> bool:
        """Whether another process has asked for a stop, of a service that this one started."""
        return False

    @abc.abstractmethod
    def close(self, *, acknowledge: bool) -> None:
        """Ends the service if this process started it, and otherwise leaves it. It is called once."""

    def _close_batches(self) -> None:
        """Sends the last priorities, and lets go of the shards' memory."""
        batches, self.sampling = self.sampling, None
        if batches is not None:
            batches.close()
