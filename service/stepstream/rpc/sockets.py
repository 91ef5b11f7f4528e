"""Calls between processes on one node, over a Unix socket: a tenth of the cost of a call through Ray.

They are the same calls to the same server, so no guarantee depends on the transport. The socket has an
abstract name, which leaves no file behind. Each end refuses a process of another user, since the messages
are pickles. A connection carries one call at a time, so the calling thread itself is woken by the answer.

Sockets, rather than words in shared memory, carry these small messages because one protocol then serves both
transports, and the kernel does the waking.
"""

from __future__ import annotations

import asyncio
import functools
import os
import pickle
import secrets
import socket
import struct
import traceback
from collections.abc import Awaitable, Callable
from typing import cast

from stepstream.errors import ServiceError
from stepstream.rpc.calls import ANSWERS, Args, Kwargs, Unavailable

_LENGTH = struct.Struct("<Q")
CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_CHECK_S = 0.1
_FIRST_READ = 1 << 16
_SEND_BUFFER = 4 << 20

Handler = Callable[[str, Args, Kwargs], Awaitable[object]]
"""Runs a method, given its name, args and kwargs."""


def bind(kind: int = socket.SOCK_STREAM) -> socket.socket:
    """A socket with a new name, which `getsockname()` gives. It never blocks."""
    bound = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    bound.bind(f"\0stepstream-{secrets.token_hex(12)}")
    return bound


def is_same_user(credentials: bytes) -> bool:
    return bool(CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def listen() -> socket.socket:
    """A socket to `serve` on."""
    listener = bind()
    listener.listen(socket.SOMAXCONN)
    return listener


async def serve(listener: socket.socket, handle: Handler) -> None:
    """Answers calls for ever."""
    loop = asyncio.get_running_loop()
    server = await loop.create_unix_server(lambda: _Answerer(handle), sock=listener, backlog=socket.SOMAXCONN)
    await server.serve_forever()


class Caller:
    """The connections of one process to one server. Any thread may call."""

    def __init__(self, address: bytes) -> None:
        self.address = address
        self.is_broken = False
        """The server has died, or is in another container."""
        self._idle: list[socket.socket] = []

    def send(self, call: tuple[str, Args, Kwargs], check: Callable[[], None]) -> Callable[[], object] | None:
        """Starts a call and returns a function that waits for it, or None if the server cannot be reached.

        `check` runs while waiting, and raises to give up.
        """
        if (connection := self._connection()) is None:
            return None
        unsent = memoryview(_frame(call))
        try:
            while unsent:
                unsent = unsent[_transfer_or_check(connection.send, unsent, check) :]
        except BaseException as error:
            connection.close()
            if not isinstance(error, ConnectionError):
                raise
            self.is_broken = True
            return None
        return functools.partial(self._receive, connection, check)

    def _receive(self, connection: socket.socket, check: Callable[[], None]) -> object:
        data, filled = memoryview(bytearray(_FIRST_READ)), 0
        try:
            while filled < _LENGTH.size or filled < (size := _LENGTH.size + _LENGTH.unpack_from(data)[0]):
                if filled == len(data):
                    data = memoryview(bytearray(data) + bytes(size - filled))
                if not (count := _transfer_or_check(connection.recv_into, data[filled:], check)):
                    raise ConnectionResetError
                filled += count
        except BaseException as error:
            connection.close()  # so that a late answer meets no other call
            if not isinstance(error, ConnectionError):
                raise
            self.is_broken = True
            raise Unavailable("the actor has died") from None
        self._idle.append(connection)
        error_raised, result = pickle.loads(data[_LENGTH.size : filled])
        if error_raised is not None:
            raise error_raised
        return result

    def _connection(self) -> socket.socket | None:
        try:
            return self._idle.pop()
        except IndexError:
            connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_CHECK_S)
        if connection.connect_ex(self.address) == 0 and _is_trusted(connection):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            return connection
        connection.close()
        self.is_broken = True
        return None

    def __del__(self) -> None:
        for connection in self._idle:
            connection.close()


class _Answerer(asyncio.Protocol):
    """The server's end of one connection."""

    def __init__(self, handle: Handler) -> None:
        self._handle, self._received = handle, bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, connection = cast(asyncio.Transport, transport), transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        if not _is_trusted(connection):
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._received += data
        received = self._received
        if len(received) >= _LENGTH.size and len(received) == _LENGTH.size + _LENGTH.unpack_from(received)[0]:
            self._received = bytearray()
            self._task = asyncio.ensure_future(self._answer(memoryview(received)[_LENGTH.size :]))

    async def _answer(self, message: memoryview) -> None:
        try:
            answer = _frame((None, await self._handle(*pickle.loads(message))))
        except ANSWERS as error:
            answer = _frame((error, None))
        except Exception:
            answer = _frame((ServiceError(f"an actor failed:\n{traceback.format_exc()}"), None))
        if not self._transport.is_closing():
            self._transport.write(answer)


def _frame(value: object) -> bytes:
    body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def _transfer_or_check(
    transfer: Callable[[memoryview], int], data: memoryview, check: Callable[[], None]
) -> int:
    while True:
        try:
            return transfer(data)
        except TimeoutError:
            pass
        check()


def _is_trusted(connection: socket.socket) -> bool:
    return is_same_user(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
