"""A dataset's chunks, as StepBatches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from stepstream.datasets.read.groups import RowGroupReader
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.shuffle import stateless
from stepstream.datasets.read.step_buffer import Extent, StepBuffer
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout
from stepstream_proto.records import StepBatch
from stepstream_proto.spec import Spec
from stepstream_proto.stacks import step_batch


def step_pieces(member: Member, spec: Spec, gamma: float) -> Iterator[Callable[[], Iterator[StepBatch]]]:
    """Readers that give each chunk in turn, with the member's own lanes and unroll."""
    groups, source = RowGroupReader(member.catalog), member.catalog.spec
    has_states = source.state_period == source.unroll and member.has_states(spec, source.unroll)
    spec = dataclasses.replace(spec, envs=source.envs, unroll=source.unroll, state_period=source.unroll)
    layout, lanes = Layout(spec if has_states else stateless(spec)), np.arange(spec.envs)
    stride = max(1, groups.span // spec.unroll) * spec.unroll
    for stretch in member.catalog.stretches:
        first = stretch.first_stacked(source.depth, spec.depth)
        for start in range(first + -first % spec.unroll, stretch.stop, stride):
            extent = Extent(stretch, lanes, start, min(start + stride, stretch.stop))
            yield functools.partial(_chunks, member, groups, layout, extent, gamma)


def _chunks(
    member: Member, groups: RowGroupReader, layout: Layout, extent: Extent, gamma: float
) -> Iterator[StepBatch]:
    spec, worker = layout.spec, member.first_worker + extent.stretch.worker
    buffer = StepBuffer(groups.spec, spec, extent.places(spec.depth))
    first = buffer.add(groups, extent)
    for seq in range(extent.start // spec.unroll, extent.stop // spec.unroll):
        places = first + seq * spec.unroll - extent.start
        versions = buffer.version[places]
        batch = step_batch(
            Chunk(worker, seq, int(versions[0]), buffer.chunk_sections(layout, places, seq)), layout, gamma
        )
        yield batch if (versions == versions[0]).all() else batch._replace(policy_version=versions)
