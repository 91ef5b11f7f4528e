"""What workers, shards and learners say to the coordinator, and what it answers."""

from __future__ import annotations

from typing import Any, NamedTuple

from stepstream.errors import ConfigError, ServiceError
from stepstream.replay.messages import Reached

JOB, SPEC, POLICY, ENV, ASKS = "job", "spec", "policy", "env", "asks"
"""The channels: the pickled Job, the Spec, weights, environment parameters, and requests for a score."""
SEPARATOR = "\x1f"
"""Between a service's name, which has no control character, and the rest of an actor's."""


class Plan(NamedTuple):
    """What never changes while a service runs."""

    name: str
    run_id: str
    config: dict[str, Any]
    slots: tuple[int, ...]

    def shard_name(self, index: int) -> str:
        return f"{self.name}{SEPARATOR} {self.run_id} shard {index}"

    @property
    def workers(self) -> int:
        return len(self.slots)

    @property
    def all_workers(self) -> int:
        """Evaluation workers are numbered after the others."""
        return self.workers + int(self.config["eval"]["workers"])

    @property
    def shards(self) -> int:
        return int(self.config["replay"]["shards"])


class Blob(NamedTuple):
    """One version of a channel's content."""

    version: int
    data: Any
    """Encoded bytes, or in an answer a reference to them."""
    token: str = ""
    """Names the call that published it, so that repeating the call publishes nothing."""


class Failure(NamedTuple):
    message: str
    is_config: bool = False

    def error(self) -> Exception:
        return (ConfigError if self.is_config else ServiceError)(self.message)


class WorkerReport(NamedTuple):
    number: int
    pid: int
    node: str
    incarnation: int = 0
    device: str = ""
    state: str = "starting"
    policy_version: int = 0
    needs_version: int = 0
    """It cannot go on with older weights than these."""
    progress: Reached = Reached()
    seconds: dict[str, float] | None = None


class ShardReport(NamedTuple):
    number: int
    pid: int
    node: str
    epoch: str
    restarts: int | None
    """None until the coordinator has told it."""
    counts: dict[str, Any]


class News(NamedTuple):
    blobs: dict[str, Blob]
    """Newer than the caller's."""
    wanted: tuple[str, ...]
    """Channels on which the caller is ahead, and should offer what it has."""
    settled: bool
    """False while a restarted coordinator may not yet have the latest of everything."""
    failure: Failure | None
    stopping: bool
    stalled: tuple[tuple[int, int], ...] = ()
    """Each (worker, incarnation) that the process which started the service should kill."""
