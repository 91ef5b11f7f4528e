"""A copy of a job's state within one process, such as a worker on Ray gets by being sent the job."""

from __future__ import annotations

import io
import pickle
from typing import TypeVar

import cloudpickle

from stepstream_workers.loading.job import JobError

T = TypeVar("T")


def own_copy(value: T, what: str) -> T:
    """A deep copy, with the closures and globals of a script's functions. Classes stay the same objects."""
    classes: dict[int, type] = {}

    def class_id(value: object) -> int | None:
        return id(classes.setdefault(id(value), value)) if isinstance(value, type) else None

    # cloudpickle would send a script's classes by value, and replace their methods as they arrive.
    sender = type("Sender", (cloudpickle.Pickler,), {"persistent_id": staticmethod(class_id)})
    receiver = type("Receiver", (pickle.Unpickler,), {"persistent_load": classes.__getitem__})
    try:
        sender(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise JobError(f"{what} cannot be copied, and each worker needs its own: {error}") from error
    copied: T = receiver(io.BytesIO(file.getvalue())).load()
    return copied
