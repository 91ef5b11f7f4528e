"""Tables of the probe's episodes, with large frames in place of the probe's own."""

import dataclasses
import pickle

import numpy as np

from probe_chunks import STATE_BYTES, Chunks
from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.delivery.table import Table
from stepstream.replay.sampling import packed_rows
from stepstream.replay.sampling.blocks import GoalDraw
from stepstream.replay.sampling.selectors import reader_of
from stepstream.replay.settings import RowKind, ShardSettings
from stepstream_proto import tree
from stepstream_proto.layout import Layout
from stepstream_proto.spec import ArraySpec

FRAME = {
    "action_mask": ArraySpec((256,), np.dtype(np.uint8)),
    "depth": ArraySpec((33, 32), np.dtype(np.int32)),
    "pixels": ArraySpec((70, 61), np.dtype(np.uint8)),
    "small": ArraySpec((3,), np.dtype(np.int16)),
    "vector": ArraySpec((70,), np.dtype(np.int32)),
}
SPARSE, NOISE, MIXED = (0.002,), (1,), (0, 0.002, 0.4, 1)
"""Densities. Each record has one of them: the share of its values that are not zero."""


class Store:
    """A ring of 3 chunks of FRAME. Other keywords are the Oracle's."""

    def __init__(self, compress, *, length=None, alpha=None, stack_keys=None, node=None, **options):
        self.chunks = Chunks(state_period=length and 2, **options)
        spec = dataclasses.replace(self.chunks.spec, frame=FRAME, stack_keys=stack_keys)
        self.layout, self.shape = Layout(spec), Shape(spec.to_data(), STATE_BYTES)
        rows = {"alpha": alpha, "n_step": self.chunks.oracle.n_step, "sequence_length": length}
        self.settings = ShardSettings(0, (3,), spec.chunk_steps, compress=compress, **rows)
        self.table = Table(self.settings, self.shape, node)
        self.reader = reader_of(self.table.ring, self.settings, RowKind(bool(length)))

    def make(self, seq, densities):
        """The same arguments give the same chunk."""
        chunk, layout, rng = self.chunks.make(0, seq), self.layout, np.random.default_rng(seq)
        sections = {}
        for name, s in (layout.fixed | layout.ends.shaped(chunk.n_ends)).items():
            most = min(np.iinfo(s.dtype).max, 2**30)  # as a float, no NaN
            is_set = rng.random(s.shape, np.float32) < rng.choice(densities, (*s.shape[:-1], 1))
            sections[name] = rng.integers(1, most, s.shape, s.dtype) * is_set
        sections["ends_before"] = chunk.sections["ends_before"]
        for kind, names in (("steps", ("marks", "reward")), ("ends", ("lane", "episode_return"))):
            ours, probes = (getattr(each, kind).columns for each in (layout, self.chunks.layout))
            for name in names:
                getattr(ours, name).read(sections)[...] = getattr(probes, name).read(chunk.sections)
        return dataclasses.replace(chunk, sections=sections)

    def insert(self, seqs, densities):
        for seq in seqs:
            self.table.insert(self.make(seq, densities))
        return self

    def sent(self, randoms, places, gamma=None):
        """The rows as a learner gets them, at `places` of a larger block, and the bytes that travelled."""
        selector = self.table.selector
        packed, missing = packed_rows.gather(selector.reader, selector.select, randoms, gamma)
        assert not len(missing)
        kind = self.reader.kind if gamma is None else self.reader.kind.with_goals
        block, data = kind.block(2 * len(places)), pickle.dumps(packed)
        block.buffer[:] = 0xA5
        for part in pickle.loads(data):
            packed_rows.unpack(part, block, places)
        assert all((np.delete(leaf, places, 0).view(np.uint8) == 0xA5).all() for leaf in block.leaves)
        return tree.map_leaves(lambda leaf: leaf[places], block.finish().record), len(data)

    def read(self, selection, goals=None):
        block = self.reader.kind.block_for(len(selection.rows), goals)
        block.buffer[:] = 0xA5
        assert not len(self.reader.read(block, np.arange(block.n), *selection))
        return block.finish().record

    def sample(self, randoms, gamma=None):
        return self.read(self.table.selector.select(randoms), GoalDraw.of(gamma, randoms))
