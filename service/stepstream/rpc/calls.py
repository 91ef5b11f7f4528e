"""Typed calls to an actor, whatever carries them.

A client class lists a server's async methods, and so has their signatures:

    class QueueClient(Client):
        lease = Remote(QueueServer.lease)

    queue.lease(claim, ...)                    tries until the actor answers
    queue.until(deadline).lease(claim, ...)    the same, but not past the deadline
    queue.once(deadline).lease(claim, ...)     raises Unavailable if the actor is away

Actors only wrap plain objects, which are tested without Ray. Calls have two transports: Ray between nodes
(`runtime/ray/peer.py`), at about a millisecond each, and a Unix socket on one node (`sockets.py`).

Nothing relies on Ray's retries, which run calls twice and out of order. A call that is tried again here may
also run twice, so each method is safe to repeat or is only ever sent once. Only a checkpoint holds a call
open for more than a few seconds, since Ray cannot cancel one whose caller has died.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, cast

from stepstream.errors import ServiceError
from stepstream.support.waiting import Deadline, Expired, retry

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
Args = tuple[object, ...]
Kwargs = Mapping[str, object]


class Unavailable(Exception):
    """The actor is restarting, or out of reach. The call may or may not have run."""


class Refused(Exception):
    """The base of the errors by which a server tells its caller to do something else first."""


NO_ANSWER = Unavailable, Expired
"""What a call raises if its actor is away or frozen."""
ANSWERS = Refused, Unavailable, ValueError, OSError, ServiceError
"""The errors of a server that reach its caller as they are. Any other is a fault, and keeps its traceback."""


class Peer(Protocol):
    """The connection to one actor."""

    def send(
        self, method: str, args: Args, kwargs: Kwargs, deadline: Deadline | None
    ) -> Callable[[], object]:
        """Starts a call, and returns a function that waits for its result. Only that raises Unavailable."""

    def resolve(self, data: object, deadline: Deadline | None = None) -> object:
        """The bytes that an answer held only a reference to."""


class Client:
    """The base of the typed clients."""

    def __init__(self, peer: Peer, deadline: Deadline | None = None, *, retries: bool = True) -> None:
        self.peer, self.deadline, self.retries = peer, deadline, retries

    def until(self, deadline: Deadline) -> Self:
        return type(self)(self.peer, deadline)

    def once(self, deadline: Deadline | None = None) -> Self:
        return type(self)(self.peer, deadline, retries=False)


class Call(Generic[P, R]):
    """One method of one actor."""

    def __init__(self, client: Client, method: str) -> None:
        self._client, self._method = client, method

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.send(*args, **kwargs)()

    def send(self, *args: P.args, **kwargs: P.kwargs) -> Callable[[], R]:
        """Starts the call, and returns a function that waits for it: for asking several actors at once."""
        client = self._client
        start = functools.partial(client.peer.send, self._method, args, kwargs, client.deadline)
        started = [start()]

        def attempt() -> R:
            return cast(R, (started.pop() if started else start())())

        return functools.partial(retry, attempt, Unavailable, client.deadline) if client.retries else attempt


class Remote(Generic[P, R]):
    """A client's attribute that stands for a server's method."""

    def __init__(self, method: Callable[Concatenate[S, P], Awaitable[R]]) -> None:
        self._method = method.__name__

    def __get__(self, client: Client, owner: type | None = None) -> Call[P, R]:
        return Call(client, self._method)
