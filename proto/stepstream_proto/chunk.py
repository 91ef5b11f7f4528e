"""A chunk: one unroll of one worker, as it travels and as it is stored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stepstream_proto import codec
from stepstream_proto.codec import Array, Buffer, DecodeError
from stepstream_proto.layout import ENDED, RANK_SHIFT, Layout
from stepstream_proto.spec import ArraySpec
from stepstream_proto.step_ids import MAX_STEPS, MAX_WORKERS

MAX_VERSION = 2**31
"""Policy versions are below this, since a row holds one as an int32."""
PARAMS_ROOM = 64 << 20
"""The most bytes that published environment params add to a resume state."""
_MAX_COUNTER = 2**63


class ResumeState(NamedTuple):
    """All that a worker needs to carry on with chunk `seq`."""

    seq: int
    policy_version: int
    """The version that made the chunk before `seq`."""
    chunks_under_version: int
    """How many chunks in a row had that version."""
    data: Array
    """Opaque bytes: each lane's environment state, parameters, policy state and stack."""


@dataclass(frozen=True)
class Chunk:
    """`unroll` steps of each of a worker's lanes. `seq` counts the worker's chunks from 0."""

    worker: int
    seq: int
    policy_version: int
    sections: dict[str, Array]
    """See `stepstream_proto.layout`."""
    resume: ResumeState | None = None
    """The state after the chunk's last step. Learners get chunks without it."""

    @property
    def n_ends(self) -> int:
        """How many episodes ended in it."""
        return int(self.sections["ends_before"][-1])

    def encode(self) -> Array:
        """A flat copy, which shares no memory with the chunk."""
        return codec.pack(vars(self))

    @staticmethod
    def decode(buffer: Buffer, layout: Layout) -> Chunk:
        """Views of `buffer`, with the sections that `layout` demands. Raises only DecodeError."""
        return Chunk.from_fields(codec.unpack(buffer), layout)

    @staticmethod
    def from_fields(fields: Any, layout: Layout) -> Chunk:
        """The chunk whose `vars` were unpacked as `fields`. Raises only DecodeError."""
        try:
            resume = fields["resume"] and ResumeState(*fields["resume"])
            chunk = Chunk(**fields | {"resume": resume})
            chunk._check_shapes(layout)
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise DecodeError(f"not a chunk of this service: {error}") from error
        return chunk

    def end_places(self, layout: Layout) -> tuple[Array, Array]:
        """The step and the lane of each record in the ends, checked against the steps' marks."""
        before, spec = self.sections["ends_before"], layout.spec
        t = np.repeat(np.arange(spec.unroll), np.diff(before))
        lane = layout.ends.columns.lane.read(self.sections)
        if lane.size:
            marks = layout.steps.columns.marks.read(self.sections)[lane % spec.envs, t + spec.depth - 1]
            in_order = before[t] + (marks >> RANK_SHIFT) == np.arange(lane.size)
            if not np.all(in_order & (marks & ENDED != 0) & (lane % spec.envs == lane)):
                raise DecodeError(f"chunk {self.seq} of worker {self.worker}: its ends contradict its steps")
        return t, lane

    def _check_shapes(self, layout: Layout) -> None:
        numbers: list[object] = [self.worker, self.seq, self.policy_version]
        if self.resume is not None:
            numbers += self.resume[:3]
            if self.resume.data.dtype != np.uint8 or self.resume.data.ndim != 1:
                raise ValueError("its resume state is not bytes")
        limits = MAX_WORKERS, MAX_STEPS // layout.spec.chunk_steps, MAX_VERSION, *[_MAX_COUNTER] * 3
        if not all(type(n) is int and 0 <= n < limit for n, limit in zip(numbers, limits, strict=False)):
            raise ValueError(f"its counters are {numbers}")
        found = {name: ArraySpec.of(section) for name, section in self.sections.items()}
        expected = layout.fixed | layout.ends.shaped(self.n_ends)
        if found != expected:
            raise ValueError(f"it has sections {found}, not {expected}")
        before = self.sections["ends_before"]
        counts = np.diff(before.astype(np.int64))
        if before[0] != 0 or counts.min() < 0 or counts.max() > layout.spec.envs:
            raise ValueError("its counts of ended episodes are impossible")
