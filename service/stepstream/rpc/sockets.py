"""Calls between processes on one node, over a Unix socket: a tenth of the cost of a call through Ray.

They are the same calls to the same server, so no guarantee depends on the transport. The socket has an
abstract name, which leaves no file behind. Each end refuses a process of another user, since the messages
are pickles. A connection carries one call at a time, so the calling thread itself is woken by the answer.

Sockets, rather than words in shared memory, carry these small messages because one protocol then serves both
transports, and the kernel does the waking.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import pickle
import secrets
import socket
import struct
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, cast

import numpy as np

from stepstream.errors import ServiceError
from stepstream.rpc.calls import ANSWERS, Args, Kwargs, Unavailable
from stepstream_proto import codec

_HEADER = struct.Struct("<Q?55x")
"""A message's bytes in all, and whether it has arrays apart from its pickle. It keeps those aligned."""
CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_CHECK_S = 0.1
_FIRST_READ = 1 << 16
_SEND_BUFFER = 4 << 20
_LARGE_BYTES = 1 << 18
"""An array of this size stays out of the pickle, which would copy it twice at each end."""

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


class _Connection(socket.socket):
    """A caller's socket. One whose call is given up is dropped, so that a late answer meets no other call."""

    def __del__(self) -> None:
        self.close()


class Caller:
    """The connections of one process to one server. Any thread may call."""

    def __init__(self, address: bytes) -> None:
        self.address = address
        self.is_broken = False
        """The server has died, or is in another container."""
        self._idle: list[_Connection] = []

    def send(self, call: tuple[str, Args, Kwargs], check: Callable[[], None]) -> Callable[[], object] | None:
        """Starts a call and returns a function that waits for it, or None if the server cannot be reached.

        `check` runs while waiting, and raises to give up.
        """
        try:
            connection = self._connection()
            for unsent in _frame(call):
                while unsent:
                    unsent = unsent[self._transfer(connection.send, unsent, check) :]
        except Unavailable:
            return None
        return functools.partial(self._receive, connection, check)

    def _receive(self, connection: _Connection, check: Callable[[], None]) -> object:
        answer = _Incoming()
        while not answer.is_whole:
            answer.add(self._transfer(connection.recv_into, answer.room(), check))
        self._idle.append(connection)
        error, result = answer.value()
        if error is not None:
            raise error
        return result

    def _connection(self) -> _Connection:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        connection = _Connection(socket.AF_UNIX)
        connection.settimeout(_CHECK_S)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        if connection.connect_ex(self.address) or not _is_trusted(connection):
            self._break()
        return connection

    def _transfer(
        self, move: Callable[[memoryview], int], data: memoryview, check: Callable[[], None]
    ) -> int:
        """Sends or receives some of `data`, and returns how many bytes."""
        while True:
            try:
                return move(data) or self._break()
            except ConnectionError:
                self._break()
            except TimeoutError:
                pass
            check()

    def _break(self) -> NoReturn:
        self.is_broken = True
        raise Unavailable("the actor has died") from None


class _Answerer(asyncio.BufferedProtocol):
    """The server's end of one connection."""

    def __init__(self, handle: Handler) -> None:
        self._handle, self._call = handle, _Incoming()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, connection = cast(asyncio.Transport, transport), transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        if not _is_trusted(connection):
            self._transport.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._call.room()

    def buffer_updated(self, nbytes: int) -> None:
        self._call.add(nbytes)
        if self._call.is_whole:
            self._task = asyncio.ensure_future(self._answer(self._call))
            self._call = _Incoming()

    async def _answer(self, call: _Incoming) -> None:
        try:
            answer = _frame((None, await self._handle(*call.value())))
        except ANSWERS as error:
            answer = _frame((error, None))
        except Exception:
            answer = _frame((ServiceError(f"an actor failed:\n{traceback.format_exc()}"), None))
        if not self._transport.is_closing():
            self._transport.writelines(answer)


class _Incoming:
    """One message, as it arrives."""

    def __init__(self) -> None:
        self._data, self._filled, self.is_whole = memoryview(bytearray(_FIRST_READ)), 0, False

    def room(self) -> memoryview:
        """Where its next bytes go."""
        return self._data[self._filled :]

    def add(self, count: int) -> None:
        """Counts that many bytes of `room` as received."""
        self._filled += count
        if self._filled >= _HEADER.size:
            size = _HEADER.unpack_from(self._data)[0]
            if size > len(self._data):
                first, self._data = self._data, codec.empty_bytes(size).data
                self._data[: len(first)] = first
            self.is_whole = self._filled == size

    def value(self) -> Any:
        body = self._data[_HEADER.size : self._filled]
        body, *arrays = codec.unpack(body) if _HEADER.unpack_from(self._data)[1] else [body]
        return pickle.loads(body, buffers=arrays)


def _frame(value: object) -> list[memoryview]:
    """A message's bytes, in pieces."""
    large: list[memoryview] = []

    def is_pickled(array: pickle.PickleBuffer) -> bool:
        if array.raw().nbytes < _LARGE_BYTES:
            return True
        large.append(array.raw())
        return False

    body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=is_pickled)
    if not large:
        return [memoryview(_HEADER.pack(_HEADER.size + len(body), False) + body)]
    pieces = list(codec.pieces([np.frombuffer(part, np.uint8) for part in (memoryview(body), *large)]))
    return [memoryview(_HEADER.pack(_HEADER.size + sum(map(len, pieces)), True)), *filter(None, pieces)]


def _is_trusted(connection: socket.socket) -> bool:
    return is_same_user(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
