"""One-way messages between processes on one node, which wake the very thread that acts on them.

A server posts to a worker's inbox what it would otherwise give in answer to the worker's waiting call. That
saves the call, and two hand-offs between threads. A message that was posted stays in the inbox even if its
sender dies. One that cannot be posted is sent as an answer after all, so nothing depends on an inbox.

With them, a round of training on one node waits on no timer, and makes no Ray call unless the weights are
over 2 MB. They are worth a second mechanism: with answers alone, a small lock-step round takes 30 switches
between threads in place of 12, and nearly twice the CPU time.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import selectors
import socket
import threading
from collections.abc import Callable

from stepstream.rpc.sockets import CREDENTIALS, bind, is_same_user

_LARGEST = 1 << 20
"""In bytes. The kernel may allow less."""


class Inbox:
    """A wake-up event for one waiting thread, which also receives messages from other processes.

    `clear` passes each message to its class's entry in `handlers`. Unless `is_open`, it has no address.
    """

    def __init__(self, *, is_open: bool) -> None:
        self.handlers: dict[type, Callable[..., None]] = {}
        self._socket = bind(socket.SOCK_DGRAM) if is_open else None
        self.address: bytes | None = self._socket.getsockname() if self._socket else None
        self._lock, self._reading, self._data = threading.Lock(), threading.Lock(), bytearray(_LARGEST)
        self._is_set = self._is_waiting = False
        self._bell, self._ringer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        if self._socket is not None:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._selector.register(self._socket, selectors.EVENT_READ)

    def set(self) -> None:
        with self._lock:
            if self._is_waiting and not self._is_set:
                self._ringer.send(b"!")
            self._is_set = True

    def clear(self) -> None:
        self.read()
        self._is_set = False

    def wait(self, timeout: float | None = None) -> None:
        with self._lock:
            if self._is_set:
                return
            self._is_waiting = True
        self._selector.select(timeout)
        with self._lock:
            self._is_waiting = False
            if self._is_set:
                self._bell.recv(1)

    def read(self) -> None:
        """Returns once every message posted so far has been handled. Any thread may call it."""
        with self._reading, contextlib.suppress(BlockingIOError):
            while self._socket is not None:
                size, notes, *_ = self._socket.recvmsg_into([self._data], socket.CMSG_SPACE(CREDENTIALS.size))
                if notes and is_same_user(notes[0][2]):
                    message = pickle.loads(memoryview(self._data)[:size])
                    self.handlers[type(message)](message)


class Outbox(contextlib.AbstractContextManager["Outbox"]):
    """The sending end of an Inbox, or of a `Doorbell`. It never waits."""

    def __init__(self, address: bytes | None) -> None:
        self._socket: socket.socket | None = None
        if address is not None:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LARGEST)
            if self._socket.connect_ex(address):
                self.close()

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def post(self, message: object = None) -> bool:
        """False if the inbox is full or out of reach, or the message is too large."""
        if self._socket is not None and len(data := pickle.dumps(message, 5)) <= _LARGEST:
            with contextlib.suppress(OSError):
                return bool(self._socket.send(data))
        return False

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = None

    def __exit__(self, *_: object) -> None:
        self.close()


class Doorbell:
    """A server's inbox, for messages that only say that there is something new in shared memory."""

    address: bytes | None = None

    async def answer(self, look: Callable[[], None]) -> None:
        """Calls `look` after each message, for ever."""
        with bind(socket.SOCK_DGRAM) as bell:

            def on_ring() -> None:
                bell.recv(1)
                look()

            self.address = bell.getsockname()
            asyncio.get_running_loop().add_reader(bell, on_ring)
            await asyncio.Future()
