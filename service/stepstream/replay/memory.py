"""A ring's memory, which workers and learners on the shard's node can map as well.

It is a Linux memfd, opened by others through /proc. Unlike a file in /dev/shm it has no size limit in a
container, and cannot be left behind: it is freed when the last process that maps it ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import platform
import secrets
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepstream_proto.codec import Array

# Readers take no lock: they rely on stores becoming visible in the order made, which x86 promises.
CAN_SHARE = sys.platform == "linux" and platform.machine() == "x86_64"
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class Handle(NamedTuple):
    node: str
    pid: int
    fd: int
    label: str


class Memory:
    """Zeroed bytes. A page costs nothing until it is written."""

    def __init__(self, mapping: mmap.mmap, fd: int | None, handle: Handle | None) -> None:
        self.bytes: Array = np.frombuffer(mapping, np.uint8)
        self.handle = handle
        self._fd = fd
        if fd is not None:
            weakref.finalize(self, os.close, fd)

    @staticmethod
    def create(size: int, node: str | None) -> Memory:
        """Shared with `node`'s processes where that is possible; private if `node` is None."""
        if node is None or not CAN_SHARE or not hasattr(os, "memfd_create"):
            return Memory(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE), None, None)
        label = f"stepstream-{secrets.token_hex(8)}"
        fd = os.memfd_create(label)
        os.ftruncate(fd, size)
        return Memory(mmap.mmap(fd, size), fd, Handle(node, os.getpid(), fd, label))

    @staticmethod
    def attach(handle: Handle | None, node: str, *, writable: bool) -> Memory | None:
        """None where the memory is out of reach: on another node, in another container, or gone."""
        if handle is None or handle.node != node:
            return None
        path = f"/proc/{handle.pid}/fd/{handle.fd}"
        try:
            if handle.label not in os.readlink(path):
                return None
            fd = os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | os.O_CLOEXEC)
        except OSError:
            return None
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return Memory(mmap.mmap(fd, 0, access=access), fd, handle)

    @contextlib.contextmanager
    def locked(self, *, exclusive: bool) -> Iterator[None]:
        """Workers share the lock while they write; a checkpoint takes it alone. Death releases it."""
        if self._fd is None:
            yield
            return
        fcntl.flock(self._fd, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)


def memory_limit() -> int:
    """The bytes that this machine, or the container that this process is in, has."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = min(limit, int(Path(path).read_text()))
    return limit
