"""What the simulation has in place of asyncio, clocks, shared memory, sockets and the disk."""

import contextlib
import logging
import types
from unittest import mock

import numpy as np

from protocol_rig import LAYOUT
from stepstream.replay.store.ring import Ring
from stepstream.support.waiting import SLICE_S, Expired
from stepstream_proto import codec

current = types.SimpleNamespace(schedule=None, shard=None)
"""The schedule that is running, and the shard process whose code is."""


@types.coroutine
def _pause():
    yield


class _Changes:
    """A wait ends after a random number of turns."""

    def notify(self):
        pass

    async def until(self, attempt, wait_s, done=bool):
        is_patient = wait_s > SLICE_S  # these wait for the supervisor, and start over if it is late
        turns = current.schedule.patience(4) + 3 * is_patient if wait_s else 0
        while not done(result := attempt()) and turns:
            turns -= 1
            await _pause()
        return result


class _Lock:
    is_held = False

    async def __aenter__(self):
        while self.is_held:
            await _pause()
        self.is_held = True

    async def __aexit__(self, *_):
        self.is_held = False


async def _to_thread(function, *arguments):
    for _ in range(current.schedule.rng.randrange(1, 4)):
        await _pause()
    return function(*arguments)


class Tries:
    """A Deadline that passes once it has been checked a few times."""

    def __init__(self, *_):
        self._left = current.schedule.patience(3)

    def slice(self, longest=SLICE_S):
        return longest

    def check(self, grace_s=0):
        self._left -= 1
        if self._left < 0:
            raise Expired


class _Memory:
    """It is its own handle. As with `flock`, its lock belongs to the process, and does not nest."""

    def __init__(self, size, node):
        self.bytes, self.owner, self.is_locked = np.zeros(size, np.uint8), current.shard, False
        self.handle, self._node = node and self, node

    @staticmethod
    def create(size, node):
        return _Memory(size, node)

    @staticmethod
    def attach(handle, node, *, writable):
        return handle if handle and handle._node == node and handle.owner.is_alive else None

    def use_huge_page(self, number):
        pass

    @contextlib.contextmanager
    def locked(self, *, exclusive):
        self.is_locked = exclusive
        try:
            yield
        finally:
            self.is_locked = False


class Inbox:
    """It is its own address, and has room for two messages."""

    def __init__(self, is_open):
        self.handlers, self.messages, self.address = {}, [], self if is_open else None

    def set(self):
        pass

    def read(self):
        while self.messages:
            message = self.messages.pop(0)
            self.handlers[type(message)](message)


class _Outbox(contextlib.AbstractContextManager):
    def __init__(self, inbox):
        self._inbox = inbox

    def post(self, message):
        if has_room := self._inbox is not None and len(self._inbox.messages) < 2:
            self._inbox.messages.append(message)
        return has_room

    def __exit__(self, *_):
        pass


class _AtOnce:
    """A TaskThread whose tasks are done as soon as they are given."""

    def __init__(self, name):
        self.pool = types.SimpleNamespace(shutdown=lambda: None)

    def run(self, task):
        task()

    def wait(self):
        pass

    check = wait


class _Checkpoints:
    def __init__(self, folder):
        pass

    def has_learner(self, number):
        return False

    def finished(self, passed_over=()):
        return current.schedule.checkpoints[::-1]

    def shard_file(self, number, index):
        return number, index


def _write_file(path, content):
    assert current.shard.server.shard.table.ring.memory.is_locked, "workers may write while it is saved"
    current.schedule.files[path] = codec.pack(content), set(current.shard.intact)


def _read_file(path):
    data, intact = current.schedule.files[path]
    current.shard.intact = set(intact)
    return codec.unpack(data)


@contextlib.contextmanager
def simulated():
    write = Ring.write

    def witnessed_write(ring, chunk, *rest):
        current.schedule.history.store(chunk)
        ring.memory.owner.intact.add((chunk.worker, chunk.seq))
        write(ring, chunk, *rest)

    clock = types.SimpleNamespace(monotonic=lambda: current.schedule.now, sleep=lambda _: None)
    stand_ins = {
        "control.shard.shard_server": {
            "asyncio": types.SimpleNamespace(Lock=_Lock, to_thread=_to_thread),
            "Changes": _Changes,
            "Outbox": _Outbox,
            "Checkpoints": _Checkpoints,
            "write_file": _write_file,
        },
        "control.shard.opening": {"Checkpoints": _Checkpoints, "read_file": _read_file},
        "datasets.write.recording_sink": {"TaskThread": _AtOnce},
        "client.chunks": {"Deadline": Tries, "time": clock},
        "support.waiting": {"time": clock},
        "replay.delivery.shard": {"time": clock},
        "replay.store.ring": {"Memory": _Memory},
        "replay.delivery.table": {
            "check_replay_fits": lambda *_: None,
            "Layout": lambda _: LAYOUT,
        },
        "replay.delivery.ledger": {"LEAST_RESERVED": 16},  # each schedule sets its own
    }
    with contextlib.ExitStack() as patches:

        def patch(target, value):
            patches.enter_context(mock.patch(target, value))

        for module, names in stand_ins.items():
            for name, value in names.items():
                patch(f"stepstream.{module}.{name}", value)
        patches.enter_context(mock.patch.object(logging.getLogger("stepstream"), "disabled", True))
        patch("stepstream.replay.store.ring.Ring.write", witnessed_write)
        patch("os.fsync", lambda _: None)  # a recording's files are real, but no machine goes down
        patch("stepstream_proto.spec.Spec.from_data", lambda _: LAYOUT.spec)
        yield
