"""A sidecar: the file beside each part, with what it takes to read the part and to carry on from it."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from stepstream.datasets.format.manifest import Part
from stepstream.datasets.format.statistics import Moments, Sums
from stepstream.datasets.format.store import Store
from stepstream.errors import DatasetError
from stepstream_proto.chunk import ResumeState
from stepstream_proto.codec import Array
from stepstream_proto.files import EnvelopeFormat

_FILE = EnvelopeFormat("format_version", 1)
FRESH = "fresh"
"""What a worker's first part opens with, in place of a state's hash."""
NO_STATE = np.empty(0, np.uint8)
"""The resume state's bytes in a part that no worker will carry on from."""


class Sidecar(NamedTuple):
    """The content of a part's `.state` file."""

    part: Part
    opening: list[Array]
    """For each leaf of a frame, `[envs, depth, ...]`: the last is what the part's first action saw."""
    resume: ResumeState
    """The worker's state after the part's last step."""
    began: Array
    """`int64[envs]`: the step at which each lane's unfinished episode began."""
    sums: Sums | None = None
    """The sums of the worker's rows up to this part's last. None if the first release wrote any of them."""


def sidecar_name(part_name: str) -> str:
    return f"_{part_name.removesuffix('.parquet')}.state"


def state_hash(state: ResumeState) -> str:
    return hashlib.sha256(state.data.tobytes()).hexdigest()[:32]


def write_sidecar(store: Store, sidecar: Sidecar) -> None:
    content = sidecar._asdict() | {"part": sidecar.part.model_dump()}
    store.write(sidecar_name(sidecar.part.name), _FILE.encode(content), str(sidecar.part.worker))


def read_sidecar(store: Store, part_name: str) -> Sidecar:
    name = sidecar_name(part_name)
    try:
        body = _FILE.decode(np.frombuffer(store.read(name), np.uint8))
        sums = body.get("sums") and {column: Moments(*each) for column, each in body["sums"].items()}
        sidecar = Sidecar(
            Part.model_validate(body["part"]),
            body["opening"],
            ResumeState(*body["resume"]),
            body["began"],
            sums,
        )
        if sidecar.part.name != part_name:
            raise ValueError(f"it belongs to {sidecar.part.name}")
    except FileNotFoundError:
        raise DatasetError(f"{name}, which belongs beside {part_name}, is missing") from None
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise DatasetError(f"{name}, beside {part_name}, is damaged: {error}") from None
    return sidecar
