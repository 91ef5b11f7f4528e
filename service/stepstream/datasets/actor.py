"""The Ray actor around a Collector. Importing it starts no JAX backend."""

from __future__ import annotations

import os
import pickle
import socket
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from stepstream.datasets.collector import Built, Collector, Report
from stepstream.datasets.store import Store
from stepstream.datasets.writer import Stretch
from stepstream.errors import ConfigError, DatasetError
from stepstream.worker_errors import for_the_user
from stepstream_workers import device

T = TypeVar("T")

_APPEAR_S = 2.0
"""How long a network file system may take to show a new file."""


class Place(NamedTuple):
    node: str
    pid: int


class Raised(NamedTuple):
    """One of this package's errors, or an OSError: the user's own classes may not load in the driver."""

    error: Exception


class CollectWorker:
    """Each method returns its error as a Raised, so that whatever Ray raises means that the process died."""

    def look(self, worker: int, location: str, marker: str) -> Place | Raised:
        """Checks that this node has the same folder as the driver, who put `marker` in it."""
        self._worker = worker

        def look() -> Place:
            import ray

            self._store = store = Store(location)
            deadline = time.monotonic() + _APPEAR_S
            while not store.has(marker):
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"{store.label} is not shared: worker {worker}, on {socket.gethostname()}, does not "
                        "see what was written there. Give a folder that every node mounts, or a URL such as "
                        "s3://bucket/name"
                    )
                time.sleep(0.1)
            return Place(ray.get_runtime_context().get_node_id(), os.getpid())

        return self._guard(look)

    def build(self, job: bytes, part_steps: int | None, gpus: float, neighbours: int) -> Built | Raised:
        """`job` is pickled apart, because an array in it would start JAX before the device is chosen."""

        def build() -> Built:
            name = device.prepare(gpus, device.cpu_threads(neighbours))
            kind = name.partition("(")[2].rstrip(")") or name
            from stepstream_workers.unroll import Unroll

            unroll = Unroll(pickle.loads(job), self._worker)
            self._collector = Collector(unroll, self._store, part_steps, kind)
            return self._collector.built()

        return self._guard(build)

    def begin(self, stretches: list[Stretch]) -> Raised | None:
        return self._guard(lambda: self._collector.begin(stretches))

    def advance(self, seconds: float) -> Report | Raised:
        try:
            return self._collector.advance(seconds)
        except OSError as error:
            return Raised(self._store.write_error(error))
        except Exception as error:
            return self._failure(error)

    def _guard(self, action: Callable[[], T]) -> T | Raised:
        try:
            return action()
        except (Exception, SystemExit) as error:
            return self._failure(error)

    def _failure(self, error: BaseException) -> Raised:
        return Raised(error if type(error) is DatasetError else for_the_user(error, self._worker))
