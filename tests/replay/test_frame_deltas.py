"""Rows packed for another node, against the same rows read straight from the ring."""

import dataclasses
import pickle

import numpy as np
import pytest

import probe
from probe_chunks import STATE_BYTES, Chunks
from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.delivery.table import Table
from stepstream.replay.sampling import frame_deltas
from stepstream.replay.sampling.selectors import reader_of
from stepstream.replay.settings import RowKind, ShardSettings
from stepstream_proto import tree
from stepstream_proto.layout import Layout
from stepstream_proto.spec import ArraySpec

FRAME = {
    "action_mask": ArraySpec((256,), np.dtype(np.uint8)),
    "pixels": ArraySpec((50, 61), np.dtype(np.uint8)),
    "small": ArraySpec((3,), np.dtype(np.int16)),
    "vector": ArraySpec((70,), np.dtype(np.int32)),
}


class Store:
    """A ring of the probe's episodes, whose frames are FRAME: zeros, but for `density` of their values."""

    def __init__(self, density, length=None, alpha=None, **options):
        self.chunks = Chunks(state_period=length and 2, **options)
        spec, self.density = dataclasses.replace(self.chunks.spec, frame=FRAME), density
        n_step, self.layout, self.rng = self.chunks.oracle.n_step, Layout(spec), np.random.default_rng(0)
        settings = ShardSettings(
            0, (3,), spec.chunk_steps, alpha=alpha, n_step=n_step, sequence_length=length
        )
        self.table = Table(settings, Shape(spec.to_data(), STATE_BYTES), None)
        self.reader = reader_of(self.table.ring, settings, RowKind(bool(length)))
        for seq in range(4):
            self.insert(seq)

    def insert(self, seq):
        chunk, layout = self.chunks.make(0, seq), self.layout
        shapes = layout.fixed | layout.ends.shaped(chunk.n_ends)
        sections = {
            name: (self.rng.integers(1, 256, s.shape) * (self.rng.random(s.shape) < self.density)).astype(
                s.dtype
            )
            for name, s in shapes.items()
        }
        sections["ends_before"] = chunk.sections["ends_before"]
        for kind, name in (("steps", "marks"), ("ends", "lane")):
            ours, probes = (
                getattr(getattr(each, kind).columns, name) for each in (layout, self.chunks.layout)
            )
            ours.read(sections)[...] = probes.read(chunk.sections)
        self.table.insert(dataclasses.replace(chunk, sections=sections))

    def sent(self, randoms, places):
        """The rows as a learner gets them, at `places` of a larger block, and the bytes that travelled."""
        packed, missing = self.table.selector.gather(randoms)
        assert not len(missing)
        block, data = self.reader.kind.block(2 * len(places)), pickle.dumps(packed)
        block.buffer[:] = 0xA5
        for part in pickle.loads(data):
            frame_deltas.unpack(part, block, places)
        assert all((np.delete(leaf, places, 0).view(np.uint8) == 0xA5).all() for leaf in block.leaves)
        return tree.map_leaves(lambda leaf: leaf[places], block.record), len(data)

    def read(self, selection):
        block = self.reader.kind.block(len(selection.rows))
        assert not len(self.reader.read(block, np.arange(block.n), *selection))
        return block.record


@pytest.mark.parametrize("density", [0.002, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_frames": 4, "layout": "stacked", "alpha": 0.5},
        {"n_frames": 3, "n_step": 5, "padding": "repeat"},
        {"n_frames": 4, "length": 11},
    ],
)
def test_packed_rows_are_the_rings(density, options):
    store = Store(density, **options)
    randoms, places = store.rng.random(40), store.rng.permutation(80)[:40]
    probe.assert_same(store.sent(randoms, places)[0], store.read(store.table.selector.select(randoms)))


def test_each_frame_is_sent_once_and_only_where_it_differs():
    stores = [Store(density, n_frames=4, max_steps=99, longest=99, envs=64) for density in (1, 0.001)]
    noise, sparse = (store.sent(store.rng.random(16), np.arange(16))[1] / 16 for store in stores)
    frame_bytes = sum(leaf.nbytes for leaf in FRAME.values())
    assert 4 * frame_bytes < noise < 5.6 * frame_bytes  # two stacks are eight frames
    assert sparse < frame_bytes


def test_rows_whose_frames_are_overwritten_while_they_are_packed_are_drawn_again(monkeypatch):
    store, overwrites, pack_frames = Store(0.5, n_frames=4), [4], frame_deltas._pack_frames

    def overwrite_first(*arguments):
        while overwrites:
            store.insert(overwrites.pop())
        return pack_frames(*arguments)

    monkeypatch.setattr(frame_deltas, "_pack_frames", overwrite_first)
    randoms = store.rng.random(60)
    assert (store.table.selector.select(randoms).rows[:, 3] == 1).any()
    sent = store.sent(randoms, np.arange(60))[0]
    _, lane, step = store.chunks.oracle.locate(sent.key)
    seq, t = np.divmod(step, store.layout.spec.unroll)
    rows = np.stack([seq % 3, lane, t, seq], axis=1).astype(np.int64)
    probe.assert_same(sent, store.read(frame_deltas.Selection(rows)))
