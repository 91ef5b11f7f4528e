"""What the supervisor, the coordinator, workers and learners say to each other. No steps pass here."""

from __future__ import annotations

from typing import Any, NamedTuple

from stepstream.control.plan import Node
from stepstream_workers.loop import Timing

JOB, SPEC, POLICY, ENV = "job", "spec", "policy", "env"
"""The channels: the packed Job, the Spec with the static fields, weights, and environment parameters."""
ASKS, TRIALS = "asks", "trials"
"""Channels whose versions count requests for a score: of the current weights, and of unpublished ones."""
STATS, CHECKPOINT, SCALE, FIX = "stats", "checkpoint", "scale", "fix"
"""What a learner can ask of the supervisor. FIX keeps the number of workers as it is, for rollouts."""


class Blob(NamedTuple):
    """One version of a channel's content."""

    version: int
    data: Any
    """Encoded bytes. Large ones are None in a SyncReply, and a reference when fetched."""
    token: str = ""
    """Names the call that published it, so that repeating the call publishes nothing."""


class Failure(NamedTuple):
    """An error in a worker, as one of this package's own: the user's classes may not load elsewhere."""

    error: Exception
    is_transient: bool = False
    """It may pass by itself, so even the same one again does not end the service at once."""


class WorkerReport(NamedTuple):
    """A worker's state, which it sends twice a second."""

    number: int
    life: str
    """Names its process."""
    serial: int
    pid: int
    node: Node
    timing: Timing
    device: str = ""
    is_ready: bool = False
    """It has been built and compiled, and knows where to carry on."""
    progress: int = 0
    """Rises whenever it has done something that its death would not undo."""
    policy_version: int = 0
    needs_version: int = 0
    """It cannot go on with older weights than these."""
    failure: Failure | None = None
    sink: Any = None
    """What its sink has to tell the process that started the service."""
    inbox: bytes | None = None
    """Where to post new weights, if it waits for each version."""
    first_nan: str | None = None
    """Says where it has met a NaN."""
    stack: str = ""
    """The innermost calls of its working thread, once that has spent long on one thing."""


class Ticket(NamedTuple):
    """A place in the coordinator's line of requests to the supervisor."""

    epoch: str
    kind: str
    number: int
    argument: int = 0


class Status(NamedTuple):
    """What the supervisor has the coordinator tell everyone."""

    serial: int
    first_coordinator: str | None
    """The epoch of the first that it heard from. Any other has restarted."""
    not_ready: tuple[int, ...]
    """Workers that have never been ready."""
    is_stopping: bool = False
    error: Exception | None = None
    """What the service has ended with."""
    orders: dict[str, Any] = {}  # noqa: RUF012 (a NamedTuple's default)
    """For workers' sinks, by life."""
    workers: int | None = None
    """How many have been started, with the evaluation workers. None is all."""


class PollReply(NamedTuple):
    """What has reached the coordinator for the supervisor, since it last asked."""

    epoch: str
    reports: list[WorkerReport]
    tickets: list[Ticket]
    """The newest of each kind that has no answer yet."""
    is_stop_asked: bool
    wanted: tuple[str, ...]
    """Channels on which the supervisor is ahead."""


class Broadcast(NamedTuple):
    """All that the coordinator has for workers. Each is told its own part, in a SyncReply."""

    blobs: dict[str, Blob]
    is_settled: bool
    error: Exception | None
    orders: dict[str, Any]


class SyncReply(NamedTuple):
    """The coordinator's answer to a worker or a learner."""

    blobs: dict[str, Blob]
    """Newer than the caller's."""
    wanted: tuple[str, ...]
    """Channels on which the caller is ahead, and should offer what it has."""
    is_settled: bool
    """False while a restarted coordinator may not yet have the latest of everything."""
    error: Exception | None
    order: Any = None
