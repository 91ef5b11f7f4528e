"""Goals from a dataset reach through the whole episode, whatever the buffer holds."""

import numpy as np
import pytest
from making import PLAIN, RICH, counting_episodes, joined, keys, oracle_of

from goals import check_goals, offsets_z
from stepstream import open_dataset, write_dataset
from stepstream.datasets.format import parts


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 28])
def test_each_step_gets_a_goal_from_its_episode(plain, rich, buffer_bytes):
    for folder, source, stop in (plain, PLAIN, 64), (rich, RICH, 60):
        dataset, oracle = open_dataset(folder), oracle_of(source)
        every = joined(dataset.goal_batches(50, gamma=1, buffer_bytes=buffer_bytes))
        assert len(set(keys(every.transitions))) == len(dataset)
        oracle.check(every.transitions)
        assert (every.offset == check_goals(oracle, every, stop))[every.offset > 2].any()


@pytest.mark.parametrize(("gamma", "buffer_bytes"), [(1, 20_000), (0.9, 20_000), (0.995, 1 << 28)])
def test_offsets_follow_their_distribution_in_episodes_longer_than_a_load(
    tmp_path, monkeypatch, gamma, buffer_bytes
):
    monkeypatch.setattr(parts, "GROUP_ROWS", 200)
    lengths = np.array([1500, 3, 700, 1, 2000])
    dataset = write_dataset(tmp_path, counting_episodes(lengths), part_steps=1000)
    every = joined(dataset.goal_batches(512, gamma, epochs=2, buffer_bytes=buffer_bytes))
    episode, step = every.transitions.obs.astype(int).T
    np.testing.assert_array_equal(every.goal_obs, np.stack([episode, step + every.offset + 1], axis=1))
    left = lengths[episode] - step - 1
    assert offsets_z(every.offset, left, gamma) < 3.5 < offsets_z(every.offset, left, gamma * 0.98)
    by_epoch = [
        every.offset[half][np.argsort(keys(every.transitions)[half])] for half in (np.s_[:4204], np.s_[4204:])
    ]
    assert (by_epoch[0] != by_epoch[1]).mean() > 0.8
