"""Several datasets as one, and iterators that carry on from their state."""

import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import counting_episodes, joined, keys

from probe import assert_same
from stepstream import open_dataset, write_dataset
from stepstream.datasets.format import parts
from stepstream.datasets.read import groups
from stepstream_proto.spaces import Discrete


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Episodes 0-9, 100-103 and 200-229, of 300, 100 and 120 steps. The second has an `info`, in float64."""
    folder = tmp_path_factory.mktemp("three")
    second = [
        each | {"obs": each["obs"].astype(float), "info": {"x": np.full(25, 7)}}
        for each in counting_episodes([25] * 4, 100)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "GROUP_ROWS", 16)
        for name, episodes in zip(
            "abc", (counting_episodes([30] * 10), second, counting_episodes([4] * 30, 200)), strict=True
        ):
            write_dataset(folder / name, episodes, part_steps=70)
    return [folder / name for name in "abc"]


def sources(batch):
    return np.bincount(batch.obs[:, 0].astype(int) // 100, minlength=3).tolist()


def test_without_weights_an_epoch_has_each_step_once_under_its_own_key(three):
    data = open_dataset(three)
    every = joined(data.batches(64, n_step=2))
    assert len(data) == len(set(keys(every))) == len(np.unique(every.obs, axis=0)) == 520
    assert every.obs.dtype == np.float32 and (every.info["x"] == 7 * (every.obs[:, 0] // 100 == 1)).all()
    assert (every.next_obs[:, 0] == every.obs[:, 0]).all()
    assert {key for batch in data.steps() for key in keys(batch.transitions())} == set(keys(every))
    assert set(keys(joined(open_dataset(three[0]).batches(64)))) < set(keys(every))
    episodes = list(data.episodes())
    assert len({episode.id for episode in episodes}) == data.n_episodes == 44
    assert {episode.lane for episode in episodes} == {0, 1, 2}
    assert data.statistics["reward"].mean == 1 and "info.x" not in data.statistics
    np.testing.assert_allclose(data.statistics["obs"].std, every.obs.std(axis=0), rtol=0.01)


def test_one_dataset_twice_has_twice_the_keys(plain):
    assert len(set(keys(joined(open_dataset([plain, plain]).sequences(8, 4))))) == 2 * 128


def test_weights_are_each_batchs_shares_and_no_step_repeats_before_its_dataset_is_through(three):
    batches = list(open_dataset(three, weights=[1, 2.5, 0.5]).batches(40, epochs=2))
    assert [sources(batch) for batch in batches] == [[10, 25, 5]] * 26
    every = joined(batches)
    second = every.obs[every.obs[:, 0] // 100 == 1]
    assert len(np.unique(second[:100], axis=0)) == len(np.unique(second[100:200], axis=0)) == 100
    assert sources(next(open_dataset(three, weights=[0, 0, 3]).goal_batches(9)).transitions) == [0, 0, 9]


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [0, 0, 0], [1, float("nan"), 1], "abc", 3])
def test_bad_weights_are_refused(three, weights):
    with pytest.raises(ValueError, match="must be 3 numbers"):
        open_dataset(three, weights=weights)


def test_datasets_that_do_not_fit_are_refused_by_the_field(three, plain, tmp_path):
    with pytest.raises(
        ValueError,
        match=r"plain.* does not fit the datasets before it: obs is .* there and float32\[2\] here",
    ):
        open_dataset([three[0], plain])
    spaces = [
        write_dataset(tmp_path / str(n), counting_episodes([5]), action_space=Discrete(n)).path
        for n in (3, 4)
    ]
    assert open_dataset([three[0], spaces[0]]).spec.action_space == Discrete(3)
    with pytest.raises(ValueError, match=r"Discrete\(n=4\) there and Discrete\(n=3\) here"):
        open_dataset([three[0], *spaces])
    with pytest.raises(ValueError, match="b has nothing"):
        open_dataset(three, weights=[1, 1, 1]).sequences(4, 200)


def test_integers_that_would_wrap_or_leave_the_action_space_are_refused(tmp_path):
    def written(name, obs, act, **options):
        (episode,) = counting_episodes([2])
        return write_dataset(tmp_path / name, [episode | {"obs": obs, "act": act}], **options).path

    narrow = written("narrow", np.zeros(3, np.int32), [0, 1], action_space=Discrete(2))
    wide, wild = written("wide", [0, 2**32 + 5, 1], [0, 1]), written("wild", np.zeros(3, np.int32), [0, 7])
    with pytest.raises(ValueError, match="obs is 1 to 4294967301 there"):
        open_dataset([narrow, wide])
    for paths in [narrow, wild], [wild, narrow]:
        with pytest.raises(
            ValueError, match=r"wild does not fit .*act is 0 to 7 there, and can only be 0 to 1"
        ):
            open_dataset(paths)
    with pytest.raises(ValueError, match="the dataset has changed"):
        open_dataset(wide).batches(1, start=open_dataset(wild).batches(1).state())


READERS = {
    "batches": lambda data, **own: data.batches(37, n_step=3, epochs=2, buffer_bytes=15_000, **own),
    "shard": lambda data, **own: data.batches(11, shard=(1, 3), drop_last=True, epochs=3, **own),
    "goals": lambda data, **own: data.goal_batches(50, 0.9, buffer_bytes=15_000, **own),
    "sequences": lambda data, **own: data.sequences(5, 4, seed=None if own else 8, **own),
    "episodes": lambda data, **own: data.episodes(**own),
    "steps": lambda data, **own: data.steps(**own),
}


@pytest.mark.parametrize("reader", READERS)
@settings(max_examples=3)
@given(taken=st.integers(0, 45), which=st.integers(0, 2))
def test_an_iterator_carries_on_from_its_state(three, plain, reader, taken, which):
    data = [open_dataset(plain), open_dataset(three), open_dataset(three, weights=[1, 7, 2])][which]
    first = READERS[reader](data)
    list(itertools.islice(first, taken))
    again, copy = (
        READERS[reader](data, start=json.loads(json.dumps(first.state()))),
        pickle.loads(pickle.dumps(first)),
    )
    rest = list(itertools.islice(first, 40))
    assert_same(list(itertools.islice(again, 40)), rest)
    assert_same(list(itertools.islice(copy, 2)), rest[:2])


def test_carrying_on_reads_nothing_of_what_came_before(three, monkeypatch):
    data, read = open_dataset(three[0]), []
    first = data.batches(10, epochs=5, buffer_bytes=4000)
    list(itertools.islice(first, 149))
    last = next(data.batches(10, epochs=5, buffer_bytes=4000, start=(state := first.state())))
    assert_same(last, next(first))
    monkeypatch.setattr(
        groups.RowGroupReader,
        "_read",
        lambda *at, real=groups.RowGroupReader._read: read.append(at) or real(*at),
    )
    assert len(list(data.batches(5, epochs=5, buffer_bytes=4000, start=state))) == 2
    assert 0 < len(read) <= 6


def test_a_state_is_refused_for_other_arguments_or_other_data(three):
    data = open_dataset(three[0])
    state = data.batches(8).state()
    for call, message in [
        (lambda: data.batches(8, n_step=2, start=state), "n_step=1, not 2"),
        (lambda: data.batches(8, shard=(0, 2), start=state), "shard="),
        (lambda: data.steps(start=state), "reader='batches'"),
        (lambda: open_dataset(three[1]).batches(8, start=state), "the dataset has changed"),
        (lambda: data.batches(8, start=5), r"state\(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_an_iterator_goes_on_after_an_error(spare):
    wanted, batches = (
        list(open_dataset(spare).batches(32, buffer_bytes=1)),
        open_dataset(spare).batches(32, buffer_bytes=1),
    )
    (part := next(spare.glob("*.parquet"))).rename(spare / "away")
    found = []
    with pytest.raises(ValueError, match=part.name):
        for batch in batches:
            found.append(batch)
    (spare / "away").rename(part)
    assert_same([*found, *batches], wanted)
