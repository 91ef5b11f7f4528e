"""Added episodes as a caller sends them, and the layout of the one lane in which they lie end to end."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from stepstream_proto.chunk import Chunk
from stepstream_proto.codec import Array
from stepstream_proto.layout import Layout
from stepstream_proto.spec import Spec
from stepstream_proto.tree import Tree

ADDED_VERSION = -1
_CHUNK_BYTES, _FEWEST_STEPS, _MOST_STEPS = 8 << 20, 64, 2048


class EpisodeRecords(NamedTuple):
    """Whole episodes, end to end, as rows of the sections that `lane_layout` gives.

    A lane of its own has no use for the rank in a step's marks, so that counts the episode's later steps.
    """

    rows: Chunk
    """Only steps and ends, with no axis of lanes. The caller packs them, so the shard has only to copy."""
    lengths: Array


class Addition(NamedTuple):
    """One call of `add_episodes`. A shard stores it in one go, and ignores a repeat of its `token`."""

    token: int
    spec: dict[str, Tree]
    """The lane's, as plain data."""
    records: Sequence[EpisodeRecords]


def lane_layout(spec: Spec) -> Layout:
    """How a service of that Spec stores added episodes. A chunk begins where a sequence does."""
    steps = min(max(_CHUNK_BYTES // Layout(spec).steps.nbytes, _FEWEST_STEPS), _MOST_STEPS)
    unroll = steps + -steps % (spec.state_period or 1)
    return Layout(dataclasses.replace(spec, envs=1, unroll=unroll, end_info=None))


def lane_slots(capacity: int, lane: Spec) -> int:
    """The chunks that hold the newest `capacity` steps, while the last of them is being filled."""
    return -(-capacity // lane.unroll) + 1
