"""What `open_dataset` gives equals what the environment produced, for any stack and any buffer."""

import itertools
import json
import operator
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import PLAIN, RICH, joined, keys, make, oracle_of

from probe import assert_same
from stepstream import open_dataset
from stepstream.datasets.format import parts
from stepstream.datasets.read import mixture, transitions
from stepstream_proto import tree

STACKS = st.fixed_dictionaries(
    {
        "n_frames": st.sampled_from([1, 2, 3, 4, 9, 30]),
        "padding": st.sampled_from(["zero", "repeat"]),
        "layout": st.sampled_from(["flat", "stacked", "channels"]),
    }
)
BUFFERS = st.sampled_from([1, 20_000, 1 << 28])


def restacked(folder, source, stack):
    """The dataset, its oracle, and a function that gives a record the digest of the new stack."""
    oracle = oracle_of(source, frame_stack=stack)

    def redigest(extras, *at):
        # The policy's digest is of the stack that it saw, whatever the reader asks for.
        assert_same(extras["digest"], oracle_of(source).extras(*at)["digest"])
        extras["digest"] = oracle.extras(*at)["digest"]

    return open_dataset(folder, **stack), oracle, redigest


def test_steps_are_every_chunk_as_the_policy_saw_it(plain, rich):
    for folder, source, chunks in (plain, PLAIN, 8), (rich, RICH, 10):
        dataset, oracle = open_dataset(folder), oracle_of(source)
        batches = list(dataset.steps())
        assert [(b.worker, b.seq) for b in batches] == list(itertools.product(range(2), range(chunks)))
        assert len(dataset) == sum(batch.step.reward.size for batch in batches)
        for batch in batches:
            oracle.check(batch)
        oracle.check(batches[3].transitions())
        assert dataset.complete


@settings(max_examples=6)
@given(stack=STACKS, is_rich=st.booleans())
def test_steps_restack_to_any_depth(plain, rich, stack, is_rich):
    dataset, oracle, redigest = restacked(*((rich, RICH) if is_rich else (plain, PLAIN)), stack)
    for batch in itertools.islice(dataset.steps(), 1, None, 2):
        redigest(batch.extras, *oracle.locate(batch.transitions().key))
        oracle.check(batch)
    assert tree.leaves(dataset.spec.obs_shape) == tree.leaves(
        tree.map_leaves(lambda leaf: leaf.shape[1:], batch.first_obs)
    )


@settings(max_examples=12)
@given(stack=STACKS, is_rich=st.booleans(), n_step=st.sampled_from([1, 2, 5, 20]), buffer_bytes=BUFFERS)
def test_an_epoch_is_each_step_once_with_its_n_step_return(plain, rich, stack, is_rich, n_step, buffer_bytes):
    dataset, oracle, redigest = restacked(*((rich, RICH) if is_rich else (plain, PLAIN)), stack)
    batches = list(dataset.batches(50, n_step=n_step, gamma=0.9, buffer_bytes=buffer_bytes))
    assert [len(batch.reward) for batch in batches] == [50] * (len(dataset) // 50) + [len(dataset) % 50]
    every = joined(batches)
    assert len(set(keys(every))) == len(dataset)
    worker, lane, t = oracle.locate(every.key)
    redigest(every.extras, worker, lane, t)
    oracle.gamma = 0.9
    room = np.minimum(t.max() + 1 - t, n_step)
    for steps in np.unique(room).tolist():  # a lane's last windows have only the steps that are left
        oracle.check_transitions(tree.map_leaves(lambda leaf, rows=room == steps: leaf[rows], every), steps)


@settings(max_examples=8)
@given(stack=STACKS, length=st.sampled_from([1, 5, 13, 60]), period=st.sampled_from([4, 8, 20]), room=BUFFERS)
def test_sequences_start_every_period_with_the_policys_state(rich, stack, length, period, room):
    dataset, oracle, redigest = restacked(rich, RICH, stack)
    every = joined(dataset.sequences(7, length, period, buffer_bytes=room))
    redigest(every.transitions.extras, *oracle.locate(every.transitions.key))
    oracle.check(every)
    starts = sorted(zip(*(at.tolist() for at in oracle.locate(every.key)), strict=True))
    assert starts == list(itertools.product(range(2), range(3), range(0, 60 - length + 1, period)))


def test_sequences_default_to_the_config_and_have_no_state_where_none_was_kept(plain, rich):
    batch = next(open_dataset(rich).sequences(9))
    assert batch.is_first.shape == (9, 5)
    oracle_of(RICH).check(batch)
    assert next(open_dataset(rich).sequences(9, 5, 3)).first_state is None
    batch = next(open_dataset(plain).sequences(9, length=10))
    assert batch.first_state is None
    oracle_of(PLAIN).check_transitions(batch.transitions)


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 28])
def test_episodes_are_whole_and_each_comes_once(rich, buffer_bytes):
    stack = {"n_frames": 3, "padding": "repeat"}
    dataset, oracle = open_dataset(rich, **stack), oracle_of(RICH, frame_stack=stack)
    episodes = list(dataset.episodes(buffer_bytes=buffer_bytes))
    for episode in episodes:
        t = episode.t + np.arange(len(episode.reward))
        at = *divmod(episode.lane, 3), t
        want = joined([oracle.obs(*at), oracle.obs(*at[:2], t[-1:], after=1)])
        assert_same(episode.obs, want)
        assert_same((episode.is_terminated, episode.is_truncated), oracle.flags(*at))
        assert_same(episode.extras["count"], np.arange(len(t), dtype=np.int32))
        assert episode.id == episode.t * 6 + episode.lane
    want = [row for w in range(2) for row in zip(*oracle.episodes(w, 0, 60), strict=True)]
    assert sorted((e.reward.sum(), len(e.reward), e.lane) for e in episodes) == sorted(want)
    assert len({episode.id for episode in episodes}) == dataset.n_episodes == len(want)


def test_the_seed_decides_the_order_and_each_epoch_has_its_own(plain):
    dataset = open_dataset(plain)

    def order(**arguments):
        return keys(joined(dataset.batches(100, **arguments)))

    first = order(seed=1)
    assert first == order(seed=1) != order(seed=2)
    assert order(seed=None) != order(seed=None)
    assert abs(np.corrcoef(np.argsort(first), np.arange(512))[0, 1]) < 0.2
    three = order(seed=1, epochs=3)
    assert three[:512] == first != three[512:1024]
    assert sorted(three) == sorted(first * 3)
    assert keys(joined(itertools.islice(dataset.batches(100, seed=1, epochs=None), 15))) == three[:1500]
    assert order(seed=1, drop_last=True) == first[:500]
    assert [len(batch.reward) for batch in dataset.batches(1200, epochs=3)] == [1200, 336]


@settings(max_examples=6)
@given(count=st.sampled_from([2, 3, 7]), buffer_bytes=BUFFERS, seed=st.integers(0, 9))
def test_shards_divide_an_epoch_evenly(plain, count, buffer_bytes, seed):
    dataset, common = open_dataset(plain), {"seed": seed, "buffer_bytes": buffer_bytes}
    shards = [joined(dataset.batches(19, shard=(i, count), **common)) for i in range(count)]
    assert sorted(keys(joined(shards))) == sorted(keys(joined(dataset.batches(512))))
    assert {len(shard.reward) for shard in shards} <= {512 // count, 512 // count + 1}
    oracle_of(PLAIN).check(shards[1])
    even = {
        sum(1 for _ in dataset.batches(19, shard=(i, count), drop_last=True, **common)) for i in range(count)
    }
    assert even == {512 // count // 19}


def test_memory_follows_the_buffer_and_not_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "GROUP_ROWS", 512)
    monkeypatch.setattr(mixture, "_BLOCK_BYTES", 1)
    dataset = open_dataset(make(tmp_path, PLAIN, 200, overrides={"dataset.part_steps": 5000}))

    def peak(buffer_bytes):
        tracemalloc.start()
        try:
            assert (
                sum(len(batch.reward) for batch in dataset.batches(128, buffer_bytes=buffer_bytes)) == 12800
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1 << 28) > 2 * peak(200_000)


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 28])
def test_each_index_is_one_transition(rich, monkeypatch, buffer_bytes):
    monkeypatch.setattr(transitions, "_PIECE_BYTES", 20_000)
    data, indices = open_dataset(rich), np.random.default_rng(0).permutation(360)
    by_index = data.transitions(n_step=3, buffer_bytes=buffer_bytes)
    found = tree.map_leaves(lambda *leaves: np.stack(leaves), *by_index.__getitems__(indices))
    every = joined(data.batches(360, n_step=3))
    in_order = [tree.map_leaves(operator.itemgetter(np.argsort(keys(each))), each) for each in (found, every)]
    assert len(by_index._pieces) > 2 and len(by_index) == 360
    assert_same(*in_order)
    assert_same(pickle.loads(pickle.dumps(by_index))[indices[5] - 360], by_index[indices[5]])
    oracle_of(RICH).check(tree.map_leaves(lambda leaf: leaf[None], data[7]))
    assert_same(by_index[indices], found)
    assert_same(tree.map_leaves(lambda *leaves: np.stack(leaves), *(by_index[i] for i in indices)), found)
    for outside in 360, -361, [0, 360], np.uint64([2**63]):
        with pytest.raises(IndexError, match="360"):
            data[outside]
    for wrong in 1.0, [0.5], [True], slice(3), [[1]], "obs":
        with pytest.raises(TypeError, match="an integer, or a list of integers"):
            data[wrong]


def test_changing_a_row_changes_no_later_one(plain):
    data = open_dataset(plain)
    data[3].obs[...] = -1
    assert_same(data[3], data.__getitems__([3])[0])


def test_a_dataset_can_be_sent_to_a_loader_process(plain):
    dataset = open_dataset(plain, n_frames=2)
    assert_same(next(pickle.loads(pickle.dumps(dataset)).batches(9)), next(dataset.batches(9)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.batches(0), "batch_size=0"),
        (lambda d: d.batches(2.5), "batch_size=2.5"),
        (lambda d: d.batches(8, n_step=0), "n_step=0"),
        (lambda d: d.batches(8, gamma=float("nan")), "gamma=nan"),
        (lambda d: d.batches(8, epochs=0), "epochs=0"),
        (lambda d: d.batches(8, seed=-1), "seed=-1"),
        (lambda d: d.batches(8, shard=(2, 2)), "index=2 .* from 0 to 1"),
        (lambda d: d.batches(8, shard=1), r"\(index, count\)"),
        (lambda d: d.batches(8, shard=(0, 2), seed=None), "needs a seed"),
        (lambda d: d.batches(8, shard=(0, 999), epochs=None), "nothing for shard"),
        (lambda d: d.sequences(8), "give length"),
        (lambda d: d.sequences(8, 65), "more than the 64 steps"),
        (lambda d: open_dataset(d.path, n_frames=0), "n_frames=0"),
        (lambda d: open_dataset(d.path, padding="edge"), "padding='edge'"),
        (lambda d: open_dataset(d.path + "/nowhere"), "nowhere is not a dataset"),
        (lambda d: open_dataset(d.path + "/_manifest.json"), "is not a dataset"),
        (lambda d: open_dataset("nosuch://key:secret@host/x"), r"^cannot use nosuch://host/x (?!.*secret)"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(plain, call, message):
    with pytest.raises(ValueError, match=message):
        call(open_dataset(plain))


def test_reading_loads_neither_ray_nor_jax_nor_what_the_dataset_names(plain, spare, tmp_path):
    (tmp_path / "named.py").write_text("raise SystemExit('imported')")
    manifest = json.loads((spare / "_manifest.json").read_text())
    manifest["config"]["env"]["id"] = manifest["settings"]["env.id"] = "named:make"
    (spare / "_manifest.json").write_text(json.dumps(manifest))
    program = """
import sys
import stepstream
from stepstream.datasets.read.prefill import prefill_chunks
next(stepstream.open_dataset(sys.argv[1]).sequences(8, 4))  # Numba unpickles its own cache of the kernels
sys.addaudithook(lambda event, _: sys.exit("unpickled") if event == "pickle.find_class" else None)
data = stepstream.open_dataset("spare", n_frames=5)
data.verify()
for reader in data.steps(), data.episodes(), data.batches(8), data.sequences(8, 4):
    list(reader)
list(prefill_chunks("spare", data.spec, [2], 0))
print(len(data), sorted({"ray", "jax", "named"} & set(sys.modules)))
"""
    command = [sys.executable, "-c", program, plain]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "512 []\n", done.stderr
