"""Calls to a named Ray actor that may be restarting, or gone for good."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, cast

from stepstream.control.coordinator.weight_server import WeightServer
from stepstream.control.plan import SEPARATOR
from stepstream.errors import RuntimeEnvError, ServiceError, ServiceStopped
from stepstream.rpc.calls import ANSWERS, Args, Kwargs, Unavailable
from stepstream.rpc.sockets import Caller
from stepstream.runtime.ray.driver import NAMESPACE, in_background, load
from stepstream.runtime.ray.installation import require_stepstream
from stepstream.support.waiting import ANSWER_S, Deadline, Expired

_CHECK_S, _UNWATCHED_S = 0.1, 5.0
_ONLY_THROUGH_RAY = (WeightServer.fetch.__name__,)
"""Methods whose answers hold references into Ray's store."""


def find_actor(name: str, check: Callable[[], None] = lambda: None) -> Any:
    """The actor's handle, or None. `check` raises to give up: Ray waits for ever on a head that has gone."""
    lookup = in_background(lambda: load().get_actor(name, namespace=NAMESPACE))
    deadline = Deadline(120, "Ray's head to answer")
    while not wait([lookup], _CHECK_S).done:
        check()
        deadline.check()
    try:
        return lookup.result()
    except ValueError:
        return None
    except Exception as error:
        raise Expired(f"Ray's head did not answer: {error}") from None


def running_services() -> list[str]:
    """The names of the services on the connected cluster."""
    actors = load("ray.util").list_named_actors(all_namespaces=True)
    return sorted(a["name"] for a in actors if a["namespace"] == NAMESPACE and SEPARATOR not in a["name"])


def this_node_id() -> str:
    return str(load().get_runtime_context().get_node_id())


def refuse_failed_start(error: Exception, name: str) -> None:
    """Raises if Ray's error means that the actor can never start."""
    errors = load("ray.exceptions")
    if isinstance(error, errors.RuntimeEnvSetupError):
        raise RuntimeEnvError(f"runtime_env cannot be set up: {error}") from None
    is_broken = isinstance(error, errors.ActorDiedError) and error.actor_init_failed
    if is_broken and "No module named 'stepstream" in str(error):  # Ray keeps only the cause's text.
        require_stepstream()
    if is_broken or isinstance(error, errors.ActorUnschedulableError):
        raise ServiceError(f"Ray could not start {name}: {error}") from None


class RayPeer:
    """The Peer of a named actor. `guard` runs before each call and while waiting, and raises to give up.

    Each answer through Ray names the actor's socket. While that can be reached, calls go there instead.
    """

    def __init__(self, name: str, guard: Callable[[], None] | None = None, handle: Any = None) -> None:
        self._name, self._guard, self._handle = name, guard, handle
        self._ray, self._errors = load(), load("ray.exceptions")
        self._caller: Caller | None = None

    def send(
        self, method: str, args: Args, kwargs: Kwargs, deadline: Deadline | None
    ) -> Callable[[], object]:
        self._check()
        check = functools.partial(self._check, deadline)
        caller = None if method in _ONLY_THROUGH_RAY else self._caller
        if caller and not caller.is_broken and (result := caller.send((method, args, kwargs), check)):
            return result
        self._handle = self._handle or find_actor(self._name, check)
        if self._handle is None:
            raise self._stopped()
        return functools.partial(self._answer, self._handle.call.remote(method, args, kwargs), deadline)

    def _answer(self, reference: object, deadline: Deadline | None) -> object:
        address, result = cast(tuple[bytes | None, object], self.resolve(reference, deadline))
        if address is not None and (self._caller is None or self._caller.address != address):
            self._caller = Caller(address)
        return result

    def resolve(self, data: object, deadline: Deadline | None = None) -> object:
        errors = self._errors
        check_s = _CHECK_S if self._guard or deadline else _UNWATCHED_S
        while True:
            self._check()
            try:
                return self._ray.get(data, timeout=check_s)
            except errors.RayTaskError as error:
                if isinstance(error.cause, ANSWERS):
                    raise error.cause from None
                raise ServiceError(f"{self._name} failed:\n{error}") from None
            except errors.GetTimeoutError:
                pass
            except errors.RayError as error:
                self._check()
                refuse_failed_start(error, self._name)
                if (
                    isinstance(error, errors.ActorDiedError)
                    and find_actor(self._name, functools.partial(self._check, deadline)) != self._handle
                ):
                    raise self._stopped() from None
                raise Unavailable(f"{self._name.rpartition(SEPARATOR)[2]} is restarting") from None
            if deadline is not None:
                deadline.check(ANSWER_S)

    def _check(self, deadline: Deadline | None = None) -> None:
        if self._guard is not None:
            self._guard()
        if not self._ray.is_initialized():  # or Ray would start a cluster of its own
            raise ServiceStopped("this process has left Ray (ray.shutdown was called)")
        if deadline is not None:
            deadline.check(ANSWER_S)

    def _stopped(self) -> ServiceStopped:
        return ServiceStopped(f"the service {self._name.partition(SEPARATOR)[0]!r} has stopped")
