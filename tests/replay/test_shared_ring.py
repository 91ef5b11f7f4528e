"""A ring in shared memory: readers against a writer in another process, and writers that die."""

import dataclasses
import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import weakref

import numpy as np
import psutil
import pytest
from replay_rig import Rig

from probe_chunks import STATE_BYTES, Chunks
from stepstream.errors import ConfigError
from stepstream.replay.delivery.table import Table, planned_bytes
from stepstream.replay.sampling.selectors import reader_of
from stepstream.replay.settings import RowKind
from stepstream.replay.store.memory import CAN_SHARE, HUGE_PAGE, Memory
from stepstream.replay.store.ring import Ring
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.stacks import step_batch

shared = pytest.mark.skipif(not CAN_SHARE, reason="rings are shared on x86 Linux only")
SETUP = {"envs": 64, "unroll": 8, "n_frames": 3, "n_step": 3, "frames": "tree"}
SLOTS, CYCLE = 3, 7


def relabelled(chunks, seq):
    """Chunks cost more to make than to write, so a few are written again and again under new names."""
    chunk = chunks[seq % len(chunks)]
    state = chunk.resume._replace(seq=seq + 1, data=np.array([seq + 1]).view(np.uint8))
    return dataclasses.replace(chunk, seq=seq, resume=state)


def write_for_ever(handle, period):
    source = Chunks(state_period=period, **SETUP)
    chunks = [source.make(0, seq, seq) for seq in range(CYCLE)]
    ring = Ring(
        source.layout, STATE_BYTES, {0: SLOTS}, lambda _: Memory.attach(handle, "here", writable=True)
    )
    for seq in itertools.count():
        ring.write(relabelled(chunks, seq))
        if seq % 1024 == 0 and not multiprocessing.parent_process().is_alive():
            return


@shared
@pytest.mark.parametrize("sequence", [None, pytest.param((10, 4), marks=pytest.mark.slow)])
def test_rows_read_during_writes_are_exact_or_reported(sequence):
    rig = Rig((SLOTS,), sequence=sequence, node="here", **SETUP)
    oracle, own = rig.oracle, rig.table.ring
    handle = own.memory.handle
    ring = Ring(own.layout, STATE_BYTES, own.slots, lambda _: Memory.attach(handle, "here", writable=False))
    reader = reader_of(ring, rig.settings, RowKind(bool(sequence)))
    block = reader.kind.block(64)
    arguments = handle, sequence and sequence[1]
    writer = multiprocessing.get_context("spawn").Process(target=write_for_ever, args=arguments, daemon=True)
    writer.start()
    try:
        torn_blocks = checked = 0
        while torn_blocks < 20 or checked < 5000:
            assert writer.is_alive()
            rows = reader.select_uniformly(rig.rng.random(block.n)).rows
            sound = np.ones(block.n, bool)
            sound[reader.read(block, np.arange(block.n), rows, None)] = False
            torn_blocks += not sound[: len(rows)].all()
            t = oracle.locate(block.record.key)[2] % (CYCLE * oracle.unroll)
            sound &= t + (rig.length or oracle.n_step) <= CYCLE * oracle.unroll
            if sound.any():
                batch = tree.map_leaves(lambda leaf, sound=sound: leaf[sound], block.record)
                for key in (batch.key, batch.transitions.key) if sequence else (batch.key,):
                    key.view(np.int64)[...] %= CYCLE * own.layout.spec.chunk_steps
                oracle.check(batch)
                checked += sound.sum()
    finally:
        writer.kill()
        writer.join()
    own.repair(0)
    state = own.state(0)
    assert state.data.view(np.int64)[0] == state.seq == own.writes(0)
    newest = own.view(own.slot(0, state.seq - 1))
    assert newest.seq == state.seq - 1
    oracle.check(step_batch(dataclasses.replace(newest, seq=newest.seq % CYCLE), own.layout))


def test_rows_overwritten_between_the_draw_and_the_read_are_drawn_again():
    rig = Rig((2,), n_step=2).insert(n=2)
    draws = [rig.draw(50)]
    rig.insert()
    block = rig.reader.kind.block(50)
    stale = np.flatnonzero(draws[0][0][:, 3] == 0)
    assert rig.reader.read(block, np.arange(50), *draws[0]).tolist() == stale.tolist() != []
    block = rig.block(50, lambda randoms: draws.pop() if draws else rig.selector.select(randoms))
    rig.oracle.check(block.record)
    assert block.record.policy_version.min() == 1


def test_a_write_cut_short_leaves_the_last_state_and_is_not_sampled():
    class Died(Exception):
        pass

    class Dying(dict):
        def items(self):
            yield next(iter(super().items()))
            raise Died

    rig = Rig((2,)).insert(n=2)
    ring, chunk = rig.table.ring, rig.chunks.make(0, 2, 2)
    with pytest.raises(Died):
        ring.write(Chunk(0, 2, 2, Dying(chunk.sections), chunk.resume))
    ring.repair(0)
    assert (ring.state(0).seq, rig.table.index(0)) == (2, [])
    assert set(rig.sample(200).policy_version) == {1}
    rig.oracle.check(rig.insert().sample(200))
    assert ring.state(0).seq == 3


@shared
def test_memory_out_of_reach_is_not_attached():
    memory = Memory.create(4096, "here")
    memory.bytes[7] = 9
    handle = memory.handle
    mapped = Memory.attach(handle, "here", writable=False)
    assert (mapped.bytes[7], mapped.bytes.flags.writeable) == (9, False)
    assert Memory.attach(handle, "elsewhere", writable=False) is None
    assert Memory.attach(handle._replace(label="another"), "here", writable=False) is None
    del memory
    assert Memory.attach(handle, "here", writable=False) is None
    assert mapped.bytes[7] == 9


def test_memory_is_flat_over_twenty_wraps_and_as_planned():
    rig = Rig((8,), alpha=0.6, envs=256, unroll=32, n_frames=4, n_step=3, max_steps=99, longest=99)
    chunks, table, sizes = [rig.chunks.make(0, 0)], rig.table, []
    for seq in range(8 * 22):
        table.episodes.add(*table.insert(relabelled(chunks, seq)))
        rig.sample(256)
        if seq % 8 == 7:
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[1] < table.nbytes / 2
    assert table.nbytes == pytest.approx(planned_bytes(rig.settings, table.layout, STATE_BYTES), rel=0.02)


def test_a_capacity_beyond_memory_is_refused():
    rig = Rig()
    with pytest.raises(ConfigError, match=r"replay.capacity=32_000_000_000_000 needs .* GiB"):
        Table(dataclasses.replace(rig.settings, all_slots=(10**12,)), rig.shape, None)


@pytest.mark.parametrize("node", [None, "here"])
def test_asking_for_huge_pages_changes_no_byte(node):
    memory = Memory.create(2 * HUGE_PAGE + 5, node)
    assert memory.bytes.ctypes.data % HUGE_PAGE == 0
    memory.bytes[[0, HUGE_PAGE - 1]] = 7
    for number in (0, 1, 0):
        memory.use_huge_page(number)
    assert np.flatnonzero(memory.bytes).tolist() == [0, HUGE_PAGE - 1]


@shared
def test_a_dropped_ring_leaves_no_mapping_and_no_descriptor():
    process, memory = psutil.Process(), Memory.create(HUGE_PAGE, "here")
    handle, view = memory.handle, memory.bytes[3:]
    del memory
    assert not os.path.exists(f"/proc/self/fd/{handle.fd}")
    assert any(handle.label in region.path for region in process.memory_maps())
    del view
    assert not any(handle.label in region.path for region in process.memory_maps())


def test_rings_chunks_and_batches_are_freed_without_a_garbage_collection():
    Rig(alpha=0.6, sequence=(2, 2)).insert().sample(4)  # compiling leaves cycles of its own
    gc.disable()
    try:
        rig = Rig(alpha=0.6, sequence=(2, 2), frames="tree", node="here").insert()
        encoded, batch = rig.table.ring.encoded(0, 0), rig.sample(4)
        steps = step_batch(Chunk.decode(encoded, rig.table.layout), rig.table.layout)
        tree.map_leaves(np.sum, (batch, steps.transitions()))
        held = rig.table.ring.memory.bytes.base, encoded.base, batch.key, steps.step.reward
        references = list(map(weakref.ref, held))
        del rig, encoded, batch, steps, held
        assert [reference() is None for reference in references] == [True] * 4
    finally:
        gc.enable()


def test_a_second_process_loads_the_kernels_from_the_cache():
    code = """
import sys
from replay_rig import Rig
for rig in Rig(alpha=0.6, sequence=(2, 2)).insert(), Rig(n_step=2).insert():
    rig.oracle.check(rig.sample(8))
    if rig.settings.alpha is not None:
        rig.update(rig.complete(), 2)
"""
    exec(code, {})  # fills the cache
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    code += "from stepstream.replay.sampling.kernels import gather; print(*map(len, gather.stats[1:]))"
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == ["1", "0"]
