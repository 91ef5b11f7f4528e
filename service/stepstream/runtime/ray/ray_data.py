"""A dataset's transitions as a Ray Dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ray.data

from stepstream.datasets.read.transitions import Transitions
from stepstream_proto.codec import Array


def ray_dataset(transitions: Transitions) -> Any:
    """Each piece is read by a task of its own, so each node must be able to read the files."""

    def read(batch: Any) -> Iterator[dict[str, Array]]:
        for piece in batch["id"].tolist():
            yield from transitions.columns(piece)

    pieces = ray.data.range(transitions.n_pieces, override_num_blocks=max(1, transitions.n_pieces))
    return pieces.map_batches(read, batch_size=None)
