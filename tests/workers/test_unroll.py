"""The compiled unroll against the oracle. Each Unroll costs a compile, so tests share a few."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import probe
from stepstream_proto import tree
from stepstream_proto.chunk import Chunk
from stepstream_proto.params import encode_params
from stepstream_proto.stacks import step_batch
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.loading.job import Job

BASE = Job(env=probe.ENV, policy=probe.POLICY, seed=5, workers=2)
CASES = {
    "plain": ({"envs": 70, "unroll": 8, "state_period": 8, "max_episode_steps": 5}, False),
    "deep stacks of a tree": (
        {"envs": 33, "unroll": 3, "n_frames": 5, "state_period": 2, "env_kwargs": {"frames": "masked"}},
        False,
    ),
    "as on a GPU": (
        {
            "envs": 3,
            "unroll": 6,
            "n_frames": 3,
            "padding": "repeat",
            "layout": "stacked",
            "reset": "all",
            "state_period": 10,
            "env_kwargs": {"frames": "tree", "agents": 3},
        },
        True,
    ),
    "large frames": (
        {"envs": 20, "unroll": 2, "n_frames": 4, "layout": "channels", "env_kwargs": {"frames": "large"}},
        False,
    ),
    "large frames, unstacked, as on a GPU": (
        {"envs": 7, "unroll": 5, "reset": "all", "env_kwargs": {"frames": "large"}},
        True,
    ),
    "every step ends": ({"envs": 5, "unroll": 1, "n_frames": 2, "env_kwargs": {"max_steps": 1}}, True),
    "a reward for each agent": ({"envs": 33, "unroll": 3, "n_frames": 2, "env_kwargs": {"agents": 2}}, False),
    "many lanes": ({"envs": 4200, "unroll": 4, "n_frames": 2, "env_kwargs": {"frames": "pixels"}}, False),
    "long episodes": (
        {"envs": 1, "unroll": 100, "n_frames": 4, "env_kwargs": {"max_steps": 300, "longest": 10**6}},
        False,
    ),
}
QUICK = list(CASES)[:4]
ALL = QUICK + [pytest.param(name, marks=pytest.mark.slow) for name in list(CASES)[4:]]


@functools.cache
def built(name):
    changes, packed = CASES[name]
    return Unroll(dataclasses.replace(BASE, **changes), worker=1, packed=packed)


def fresh(name, seq=0):
    unroll = built(name)
    unroll.set_weights(encode_params(probe.weights(0)), 0)
    unroll.start(seq)
    return unroll, probe.Oracle.of_job(unroll.job)


def next_chunk(unroll):
    return Chunk.decode(unroll.fetch(unroll.dispatch()).encode(), unroll.layout)


def next_batch(unroll):
    return step_batch(next_chunk(unroll), unroll.layout)


@pytest.mark.parametrize("name", ALL)
def test_steps_episodes_and_policy_states_are_exact(name):
    unroll, oracle = fresh(name)
    layout, n, period = unroll.layout, unroll.job.unroll, unroll.job.state_period
    for seq in range(10):
        chunk = next_chunk(unroll)
        assert (chunk.worker, chunk.seq) == (1, seq)
        oracle.check(step_batch(chunk, layout))
        ends = layout.ends.read(chunk.sections)
        found = ends.episode_return, ends.length, ends.lane + oracle.envs
        probe.assert_same(found, oracle.episodes(1, seq * n, (seq + 1) * n))
        for i, t in enumerate(t for t in range(seq * n, (seq + 1) * n) if period and t % period == 0):
            state = tree.map_leaves(lambda leaf, i=i: leaf[i], layout.starts.read(chunk.sections))
            probe.assert_same(state, oracle.state(1, np.arange(oracle.envs), t))


def test_an_end_keeps_its_last_frame_and_the_next_episodes_first():
    """Read off the frames themselves, (episode, episode, step + 1, noise), without the oracle."""
    step = next_batch(fresh("plain")[0]).step
    done, taken = step.is_done(), step.info["step"]
    assert (step.obs[..., 2] == taken + 1).all() and (step.init_obs[done][:, 2] == 1).all()
    assert (step.obs[1:, :, :2] == np.where(done[..., None], step.init_obs, step.obs)[:-1, :, :2]).all()
    assert (step.is_truncated == (taken == 5)).all() and set(taken[done]) == {1, 2, 3, 4, 5}
    flags = zip(step.is_terminated.flat, step.is_truncated.flat, strict=True)
    assert set(flags) == {(0, 0), (0, 1), (1, 0), (1, 1)}


def test_no_two_resets_give_the_same_state():
    unroll = fresh("plain")[0]
    steps = [next_batch(unroll).step for _ in range(60)]
    firsts = np.concatenate([step.init_obs[step.is_done()] for step in steps])
    assert len(np.unique(firsts, axis=0)) == len(firsts) > 100 * 70


@pytest.mark.parametrize("name", QUICK)
def test_a_chunk_in_hand_is_not_changed_by_those_dispatched_after_it(name):
    unroll, oracle = fresh(name)
    pending, held = unroll.dispatch(), []
    for _ in range(6):
        pending, ready = unroll.dispatch(), pending
        held.append(unroll.fetch(ready))
    unroll.fetch(pending)
    for chunk in held:
        oracle.check(step_batch(chunk, unroll.layout))


@pytest.mark.parametrize("name", QUICK)
def test_resuming_cuts_no_episode(name):
    unroll, oracle = fresh(name)
    states = [next_chunk(unroll).resume for _ in range(4)]
    for state in states[::-1]:
        unroll.start(99)
        unroll.resume(state)
        batch = next_batch(unroll)
        assert batch.seq == state.seq
        oracle.check(batch)
        oracle.check(next_batch(unroll))
    with pytest.raises(ValueError, match="resume with the code and settings that saved it"):
        unroll.resume(state._replace(data=state.data[1:]))


def test_two_buffers_take_turns_and_are_never_copied():
    unroll = fresh("large frames")[0]
    unroll._spare.clear()
    pending, addresses = unroll.dispatch(), []
    for _ in range(8):
        pending, ready = unroll.dispatch(), pending
        addresses.append(unroll.fetch(ready).sections["steps1"].ctypes.data)
    assert addresses == addresses[:2] * 4


def test_a_fresh_start_later_on_begins_new_episodes():
    unroll, oracle = fresh("deep stacks of a tree", seq=7)
    oracle.restart(1, 7)
    oracle.check(next_batch(unroll))
    oracle.check(next_batch(unroll))


def test_a_hundred_updates_act_as_stamped_and_compile_nothing(caplog):
    unroll, oracle = fresh("plain")
    pending = unroll.dispatch()
    with jax.log_compiles():
        for version in range(1, 101):
            unroll.set_weights(encode_params(probe.weights(version)), version)
            pending, ready = unroll.dispatch(), pending
            batch = step_batch(unroll.fetch(ready), unroll.layout)
            assert batch.policy_version == version - 1 and (batch.step.act == version - 1).all()
        assert not caplog.records
        jax.jit(lambda x: x)(1)
        assert caplog.records
    oracle.check(batch)
    assert [unroll.fetch(p).resume[1:3] for p in (pending, unroll.dispatch())] == [(100, 1), (100, 2)]


def test_weights_of_another_shape_are_refused_and_the_old_ones_kept():
    unroll, oracle = fresh("plain")
    with pytest.raises(ValueError, match=r"the weights differ at version: got int32\[2\]"):
        unroll.set_weights(encode_params({"version": np.ones(2, np.int32)}), 1)
    batch = next_batch(unroll)
    assert batch.policy_version == 0
    oracle.check(batch)


def test_both_ways_to_the_host_give_the_same_resume_state():
    packed = fresh("as on a GPU")[0]
    in_place = Unroll(packed.job, worker=1, packed=False)
    assert next_chunk(packed).resume.data.tobytes() == next_chunk(in_place).resume.data.tobytes()


def test_short_episodes_cost_a_second_copy_only_until_the_first_has_grown():
    unroll, oracle = fresh("as on a GPU")
    transfer = unroll.transfer
    transfer._recent_ends.extend([0] * 1000)  # as after a long time without an end
    before, pending, ends = transfer.second_copies, unroll.dispatch(), []
    for _ in range(40):
        pending, ready = unroll.dispatch(), pending
        chunk = unroll.fetch(ready)
        oracle.check(step_batch(chunk, unroll.layout))
        ends.append(chunk.n_ends)
    unroll.fetch(pending)
    assert np.median(ends) > unroll.spec.chunk_steps / 16
    assert 1 <= transfer.second_copies - before <= 4


def test_an_accelerators_chunk_is_a_view_of_one_pinned_buffer():
    unroll = fresh("as on a GPU")[0]
    unroll.transfer._recent_ends.clear()
    pending = unroll.dispatch()
    pending.wait()
    packed, chunk = pending.copy.buffer, unroll.fetch(pending)
    assert packed.sharding.memory_kind == "pinned_host"
    assert all(np.shares_memory(part, np.asarray(packed)) for part in chunk.sections.values() if part.size)


def test_measuring_leaves_the_worker_where_it_was():
    unroll, oracle = fresh("as on a GPU")
    next_batch(unroll)
    assert unroll.measure(0) > 0
    chunk = next_chunk(unroll)
    assert (chunk.seq, chunk.resume.chunks_under_version) == (1, 2)
    oracle.check(step_batch(chunk, unroll.layout))


@pytest.mark.slow
def test_choosing_the_reset_by_timing_leaves_the_data_exact():
    unroll = Unroll(dataclasses.replace(BASE, envs=40, unroll=4, n_frames=2), packed=True)
    unroll.compile()
    unroll.keep_faster_reset()
    for seq in range(3):
        batch = next_batch(unroll)
        assert batch.seq == seq
        probe.Oracle.of_job(unroll.job).check(batch)
