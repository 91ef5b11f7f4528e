"""A dataset's chunks, as StepBatches."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from stepstream.datasets.read.groups import RowGroupReader
from stepstream.datasets.read.members import Member
from stepstream.datasets.read.step_buffer import Extent, StepBuffer, place_bytes, stateless
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.layout import Layout
from stepstream_proto.records import StepBatch
from stepstream_proto.spec import Spec
from stepstream_proto.stacks import step_batch

_WRITTEN_STEPS, _WRITTEN_BYTES = 4096, 4 << 20


def written_unroll(spec: Spec) -> int:
    """The steps in a batch from a written dataset."""
    step_bytes = place_bytes(spec) + sum(leaf.nbytes for leaf in tree.leaves(spec.obs))
    return max(1, min(_WRITTEN_STEPS, _WRITTEN_BYTES // step_bytes))


def step_pieces(member: Member, spec: Spec, gamma: float) -> Iterator[Iterator[StepBatch]]:
    """Readers that give each chunk in turn, with the member's own lanes and, unless it is written, unroll."""
    groups, source = RowGroupReader(member.catalog), member.catalog.spec
    has_states = source.state_period == source.unroll and member.has_states(spec, source.unroll)
    unroll = written_unroll(spec) if member.is_written else source.unroll
    spec = dataclasses.replace(spec, envs=source.envs, unroll=unroll, state_period=unroll)
    layout, lanes = Layout(spec if has_states else stateless(spec)), np.arange(spec.envs)
    stride = max(1, groups.span // unroll) * unroll
    for stretch in member.catalog.stretches:
        first = stretch.first_stacked(source.depth, spec.depth)
        for start in range(first + -first % source.unroll, stretch.stop, stride):
            extent = Extent(stretch, lanes, start, min(start + stride, stretch.stop))
            yield _chunks(member, groups, layout, extent, gamma)


def _chunks(
    member: Member, groups: RowGroupReader, layout: Layout, extent: Extent, gamma: float
) -> Iterator[StepBatch]:
    spec, worker = layout.spec, member.first_worker + extent.stretch.worker
    buffer = StepBuffer(groups, spec, [extent])
    for start in range(extent.start, extent.stop, spec.unroll):
        places, seq = buffer.firsts[0] + start - extent.start, start // spec.unroll
        if (steps := min(spec.unroll, extent.stop - start)) < spec.unroll:
            layout = Layout(dataclasses.replace(spec, unroll=steps))
        versions = buffer.version[places + np.arange(steps)[:, None] if member.is_written else places]
        chunk = Chunk(worker, seq, int(versions.flat[0]), buffer.chunk_sections(layout, places, seq))
        yield step_batch(chunk, layout, gamma)._replace(
            policy_version=chunk.policy_version if (versions == chunk.policy_version).all() else versions,
            first_t=start if member.is_written else None,
        )
