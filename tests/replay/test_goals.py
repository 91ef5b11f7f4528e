"""Goals from a ring: in the row's own episode, among stored steps, and with the promised offsets."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replay_rig import Rig

from goals import check_goals, offsets_z
from stepstream.replay.sampling.blocks import GoalDraw
from stepstream.replay.sampling.packed_rows import gather, unpack
from stepstream.replay.sampling.reader import fill


def goals_of(rig, n, gamma):
    block = rig.reader.kind.block_for(n, GoalDraw.of(gamma, randoms := rig.rng.random(n)))
    block.buffer[:] = 0xA5
    assert not len(
        fill(np.arange(n), randoms, rig.selector.select, lambda at, rows: rig.reader.read(block, at, *rows))
    )
    return block.finish().record


def checked(rig, batch):
    """A row's lane stops at the first chunk after it that the ring does not hold."""
    worker, _, t = rig.oracle.locate(batch.transitions.key)
    stops = []
    for own, seq in zip(worker.tolist(), (t // rig.oracle.unroll).tolist(), strict=True):
        while seq in rig.held[own]:
            seq += 1
        stops.append(seq * rig.oracle.unroll)
    rig.oracle.check(batch.transitions)
    return check_goals(rig.oracle, batch, np.array(stops))


@settings(max_examples=25)
@given(
    unroll=st.sampled_from([1, 5, 64, 70]),
    longest=st.sampled_from([3, 40, 900]),
    n_frames=st.sampled_from([None, 3]),
    layout=st.sampled_from(["flat", "channels"]),
    alpha=st.sampled_from([None, 0.5]),
    moves=st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 1), st.integers(1, 7)), min_size=1, max_size=4
    ),
)
def test_a_goal_is_a_stored_step_of_its_episode_through_overwrites_and_gaps(
    unroll, longest, n_frames, layout, alpha, moves
):
    shape = {
        "unroll": unroll,
        "longest": longest,
        "max_steps": longest,
        "n_frames": n_frames,
        "layout": layout,
    }
    rig = Rig((5, 1), alpha=alpha, envs=3, **shape)
    for worker, lost, inserted in moves:
        if lost:
            rig.lose(worker, lost)
        checked(rig, goals_of(rig.insert(worker, inserted), 150, 1.0))


@pytest.mark.parametrize("gamma", [0.5, 0.99, 1.0])
def test_offsets_are_geometric_cut_at_the_end_or_the_newest_step(gamma):
    rig = Rig((12,), envs=4, unroll=64, longest=700, max_steps=700, n_step=3).insert(0, 15)
    batch = goals_of(rig, 8000, gamma)
    left = checked(rig, batch)
    assert left.max() > 300 and offsets_z(batch.offset, left, gamma) < 3.5
    assert offsets_z(batch.offset, left, gamma * 0.9) > 3.5
    assert offsets_z(np.minimum(np.random.default_rng(0).geometric(0.01, 8000) - 1, left), left, 0.99) > 3.5


def test_a_gamma_of_0_gives_the_next_observation():
    batch = goals_of(Rig().insert(0, 3), 100, 0.0)
    assert not batch.offset.any() and (batch.goal_obs == batch.transitions.next_obs).all()


@pytest.mark.parametrize("frames", ["vector", "pixels"])
def test_goals_travel_to_another_node(frames):
    rig = Rig((4,), frames=frames, n_frames=2, longest=20, max_steps=20).insert(0, 6)
    packed, missing = gather(rig.selector.reader, rig.selector.select, rig.rng.random(200), 0.9)
    block = rig.reader.kind.with_goals.block(200)
    for rows in packed:
        unpack(rows, block, np.arange(200))
    assert not len(missing) and checked(rig, block.finish().record).any() and block.record.offset.any()


def test_no_goal_is_torn_while_the_ring_is_overwritten():
    rig = Rig((3,), envs=16, unroll=16, longest=60, max_steps=60, n_frames=2)
    chunks, stopped = [rig.chunks.make(0, seq, seq) for seq in range(400)], threading.Event()
    rig.table.insert(chunks[0])

    def write():
        for chunk in chunks[1:]:
            rig.table.ring.write(chunk)
            stopped.wait(0.0005)
        stopped.set()

    goals_of(rig, 1, 1.0)
    threading.Thread(target=write).start()
    blocks = []
    while not stopped.is_set():
        block = rig.reader.kind.block_for(2000, GoalDraw.of(1.0, randoms := rig.rng.random(2000)))
        unfilled = rig.reader.read(block, np.arange(2000), *rig.reader.select_uniformly(randoms))
        blocks.append((block, np.setdiff1d(np.arange(2000), unfilled)))
    for block, sound in blocks[:: 1 + len(blocks) // 30]:
        check_goals(rig.oracle, block.kind.record(leaf[sound] for leaf in block.leaves), 400 * 16)
    assert sum(len(sound) for _, sound in blocks) > 2000
