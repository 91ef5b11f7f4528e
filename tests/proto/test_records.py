"""Step, and the records as pytrees."""

import pickle
from typing import NamedTuple

import jax
import numpy as np
import pytest

import probe
from probe_chunks import Chunks
from stepstream.replay.sampling.blocks import BlockType
from stepstream_proto import codec, tree
from stepstream_proto.records import Episodes, Evaluation, Rollout, Step
from stepstream_proto.spaces import Box
from stepstream_proto.spec import ArraySpec, Spec
from stepstream_proto.stacks import step_batch


class Pair(NamedTuple):
    left: object
    right: object


def test_step_has_its_fields_in_order_and_new_takes_obs_first():
    step = Step.new([[1.0, 2.0]], [3], [0.5], [0], [0], {"lives": 2}, None)
    assert Step._fields == ("act", "obs", "reward", "is_terminated", "is_truncated", "info", "init_obs")
    assert (step.obs.tolist(), step.act.tolist(), step.reward.tolist()) == ([[1, 2]], [3], [0.5])
    assert (step.reward.dtype, step.is_terminated.dtype, step.is_truncated.dtype) == ("f4", "i1", "i1")
    assert (step.info, step.init_obs, step.any_done()) == ({"lives": 2}, None, False)
    assert not step.is_done()


def test_either_flag_ends_an_episode():
    step = Step.new(np.zeros(4), np.zeros(4), np.zeros(4), [0, 1, 0, 1], [False, False, True, True])
    assert step.is_done().tolist() == jax.jit(Step.is_done)(step).tolist() == [False, True, True, True]
    assert step.any_done() is True


def test_a_step_may_have_a_reward_for_each_agent_but_ends_as_a_whole():
    assert Step.new([0], [0], [[1, -1]], [0], [1]).reward.tolist() == [[1, -1]]
    with pytest.raises(ValueError, match=r"is_truncated=.* shape \(1,\)"):
        Step.new([0], [0], [[1, -1]], [0], [[0, 1]])


@pytest.mark.parametrize("flag", [[2], [0, 0], [0.5]])
def test_a_bad_flag_is_refused(flag):
    with pytest.raises(ValueError, match=r"is_truncated=.* 0 or 1 for each reward"):
        Step.new([0], [0], [0.0], [0], flag)


@pytest.mark.parametrize(
    "record",
    [
        Episodes(*np.ones((4, 2)), info={"won": np.array([1.0, 0.0])}),
        Evaluation(3, *np.ones((2, 2)), info={"won": np.array([1.0, 0.0])}),
    ],
)
def test_the_last_info_survives_tree_functions(record):
    for copy in (jax.device_get(record), jax.tree.map(np.asarray, record), tree.map_leaves(np.copy, record)):
        assert type(copy) is type(record)
        assert copy.info["won"].tolist() == [1, 0]


def test_records_trace_once_whether_or_not_an_episode_ended():
    chunks = Chunks(envs=1, unroll=2, n_frames=2, frames="tree", state_period=2)
    traces, ended = [], set()

    @jax.jit
    def learn(*records):
        traces.append(1)
        return records[1].key

    for seq in range(8):
        batch = step_batch(chunks.make(1, seq, seq), chunks.layout)
        spec = Spec.from_data(codec.unpack(codec.pack(chunks.spec.to_data())))
        sequence, transitions = BlockType(spec, 3).block(2).record, batch.transitions()
        key = learn(batch, transitions, sequence, Rollout(transitions, batch.first_state))
        assert (key == transitions.key).all()
        ended.add(batch.step.any_done())
    assert (len(traces), ended) == (1, {False, True})


@pytest.mark.parametrize("frames", probe.FRAMES)
@pytest.mark.parametrize(
    "stack",
    [
        {},
        {"n_frames": 1},
        {"n_frames": 3, "padding": "repeat"},
        {"n_frames": 6, "layout": "stacked"},
        {"n_frames": 4, "layout": "channels"},
    ],
)
def test_a_chunk_becomes_exact_steps_in_arrays_of_their_own(frames, stack):
    chunks = Chunks(unroll=4, frames=frames, state_period=4, **stack)
    for seq in range(3):
        chunk = chunks.make(1, seq, 5)
        batch = step_batch(chunk, chunks.layout)
        chunks.oracle.check(batch)
        chunks.oracle.check(batch.transitions())
        for leaf in tree.leaves((batch.step, batch.first_obs, batch.extras, batch.first_state)):
            assert leaf.flags.writeable and leaf.flags.c_contiguous
            assert not any(np.shares_memory(leaf, section) for section in chunk.sections.values())


def test_the_oracle_notices_one_wrong_number_in_any_leaf():
    oracle = probe.Oracle(n_frames=2, frames="masked")
    batch = oracle.step_batch(1, 2, 3)
    for record in (batch, batch.transitions()):
        oracle.check(record)
        for path, leaf in tree.items(record):
            if np.ndim(leaf) and path != ("weight",):
                wrong = leaf.copy()
                wrong.flat[0] = not wrong.flat[0] if leaf.dtype == bool else wrong.flat[0] + 1
                with pytest.raises(AssertionError):
                    oracle.check(tree.map_leaves(lambda x, a=leaf, b=wrong: b if x is a else x, record))


def test_trees_keep_jaxs_order_and_come_back_without_their_classes():
    value = {"b": Pair(1, [2, (3, None)]), "a": {7: 4, 1: 5}, "c": {}}
    leaves, structure = tree.flatten(value)
    assert leaves == jax.tree.leaves(value)
    back = tree.Structure.from_data(codec.unpack(codec.pack(structure))).unflatten(leaves)
    assert back == value == pickle.loads(pickle.dumps(back))
    assert back["b"].left == 1
    assert type(back["b"]) is type(structure.unflatten(leaves)["b"]) is not Pair


def test_a_spec_survives_the_wire_and_knows_its_stacks():
    pixels = ArraySpec((8, 6), np.dtype(np.uint8))
    frame = {"view": pixels, "action_mask": ArraySpec((3,), np.dtype(bool))}
    spec = Spec(frame, pixels, {}, Pair(pixels, None), None, Box(-np.inf, [1, 2]), 4, 8, n_frames=4)
    assert Spec.from_data(codec.unpack(codec.pack(spec.to_data()))) == spec
    assert spec.obs_shape == {"view": (192,), "action_mask": (3,)}
