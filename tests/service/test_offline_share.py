"""A dataset's share of each batch, beside real buffer servers and with no cluster."""

import contextlib
import itertools
import shutil

import numpy as np
import pytest
from test_sampler import Buffer

import probe
import stepstream
from probe_chunks import Chunks
from stepstream import ConfigError, load_config, write_dataset
from stepstream.client import offline
from stepstream.datasets.format import parts
from stepstream.errors import DatasetError
from stepstream_proto import tree

EPISODES, LENGTH = 30, 20


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Frames of (episode, step, 99), 64-bit actions, one of the service's `info` entries and no `extras`."""
    (size,), last = Chunks().spec.frame.shape, np.arange(LENGTH) == LENGTH - 1

    def episode(index):
        obs = np.full((LENGTH + 1, size), 99, Chunks().spec.frame.dtype)
        obs[:, 0], obs[:, 1] = index, np.arange(LENGTH + 1)
        steps = {
            "act": np.full(LENGTH, index),
            "reward": np.ones(LENGTH),
            "is_terminated": last,
            "is_truncated": last & False,
        }
        return steps | {"obs": obs, "info": {"step": np.arange(LENGTH, dtype=np.uint32), "unwanted": last}}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "GROUP_ROWS", 40)
        return write_dataset(tmp_path_factory.mktemp("offline"), map(episode, range(EPISODES))).path


def split(batch, is_offline):
    return [tree.map_leaves(lambda leaf, own=own: leaf[own], batch) for own in (is_offline, ~is_offline)]


def newest(obs):
    """(episode, step) of stacks of three frames."""
    return obs.reshape(*obs.shape[:-1], 3, -1)[..., -1, :2].astype(int)


@pytest.mark.parametrize("buffer_bytes", [30_000, 1 << 28])
@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_each_batch_has_its_share_of_exact_rows_from_all_of_the_data(
    data, monkeypatch, sampler, buffer_bytes
):
    monkeypatch.setattr(offline, "BUFFER_BYTES", buffer_bytes)
    buffer = Buffer(sampler=sampler, offline={"data": data, "share": 0.25})
    learner, seen = buffer.learner(), set()
    for batch in itertools.islice(learner.stream("batches", 400, 60, None), 80):
        is_offline = batch.policy_version == -1
        assert is_offline.reshape(-1, 4).sum(axis=1).tolist() == [1] * 100
        theirs, live = split(batch, is_offline)
        episode, step = newest(theirs.obs).T
        steps = np.minimum(2, LENGTH - step)
        assert (newest(theirs.next_obs) == np.stack([episode, step + steps], axis=1)).all()
        assert (
            (theirs.act == episode).all()
            and (theirs.info["step"] == step).all()
            and (batch.weight == 1).all()
        )
        np.testing.assert_allclose(theirs.reward, 1 + 0.99 * (steps - 1))
        assert not any(leaf.any() for leaf in tree.leaves((theirs.extras, theirs.info["action"])))
        seen |= {*zip(episode.tolist(), step.tolist(), strict=True)}
    buffer.chunks.oracle.check(live)
    assert len(seen) == EPISODES * LENGTH
    learner.close()


def test_batches_too_small_for_an_offline_row_have_the_share_between_them(data):
    learner = Buffer(offline={"data": data, "share": 1 / 32}).learner()
    batches = [next(learner.stream("sample", 8, 60, 0)) for _ in range(12)]
    assert [(batch.policy_version == -1).sum() for batch in batches] == [0, 0, 0, 1] * 3


def test_offline_rows_have_priorities_of_their_own(data):
    learner = Buffer(sampler="prioritized", alpha=1, beta=1, offline=data).learner()
    first = next(learner.stream("sample", 10, 60, 0))
    (chosen, *_), live = np.flatnonzero(first.policy_version == -1), np.flatnonzero(first.policy_version >= 0)
    learner.sampler.update(first.key[[chosen, *live]], np.array([599.0] + [1] * len(live)))
    batch = next(learner.stream("sample", 4000, 60, 0))
    is_chosen = (batch.key == first.key[chosen]).all(axis=1)
    assert (batch.policy_version == -1).sum() == 2000 and 900 < is_chosen.sum() < 1100
    np.testing.assert_allclose(batch.weight, np.where(is_chosen, 1 / 599, 1), rtol=1e-5)
    assert learner.sampler.offline.stale_updates == 0
    learner.sampler.update(first.key[[chosen]] + np.uint32([10_000, 0]), np.ones(1))
    assert learner.sampler.offline.stale_updates == 1


def test_sequences_and_goals_have_the_share_too(data):
    chunks = Chunks(n_frames=3, state_period=2)
    learner = Buffer(chunks=chunks, offline=data, sequence={"length": 5, "period": 2}).learner()
    batch = next(learner.stream("sequences", 64, 60, None))
    theirs, live = split(batch, (batch.transitions.policy_version == -1).all(axis=1))
    chunks.oracle.check(live)
    t = newest(theirs.transitions.obs) @ [LENGTH, 1]
    assert len(t) == 32 and (np.diff(t) == 1).all() and not (t[:, 0] % 2).any()
    assert (theirs.is_first == (t % LENGTH == 0)).all() and not any(
        leaf.any() for leaf in tree.leaves(theirs.first_state)
    )
    batch = next(learner.stream("goal_batches", 64, 60, None, goal_decay=1.0))
    theirs, _ = split(batch, batch.transitions.policy_version == -1)
    assert len(theirs.offset) == 32 and theirs.offset.any()
    assert (
        newest(theirs.goal_obs) - newest(theirs.transitions.obs) == np.outer(theirs.offset + 1, [0, 1])
    ).all()


def test_what_cannot_work_is_refused_by_its_cause(data, tmp_path):
    with pytest.raises(ConfigError, match=r"replay\.offline\.data: .* is not a dataset"):
        stepstream.start(probe.config(replay={"offline": tmp_path}))
    with pytest.raises(ConfigError, match=r"does not fit this service: obs"):
        Buffer(chunks=Chunks(frames="masked"), offline=data).learner()
    for replay, message in [
        ({"offline": {"data": data, "share": 1}}, "above 0 and below 1"),
        ({"offline": {"share": 0.2}}, "needs replay.offline.data"),
        ({"offline": data, "mode": "queue"}, "replay.offline needs replay.mode=buffer"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_config({"replay": replay})
    with pytest.raises(ConfigError, match="its own folder"):
        load_config({"replay": {"offline": data}, "record": data})


def test_a_load_that_could_not_be_read_is_tried_again(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    learner = Buffer(offline=folder).learner()
    (part := next(folder.glob("*.parquet"))).rename(tmp_path / "away")
    for _ in range(2):
        with pytest.raises(DatasetError, match=part.name):
            next(learner.stream("sample", 8, 60, 0))
    (tmp_path / "away").rename(part)
    with contextlib.suppress(DatasetError):  # the try that was already under way
        next(learner.stream("sample", 8, 60, 0))
    batch = next(learner.stream("sample", 20_000, 60, 0))
    assert len(np.unique(batch.key[batch.policy_version == -1], axis=0)) == EPISODES * LENGTH
