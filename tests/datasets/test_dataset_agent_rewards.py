"""A reward for each agent, from a collection to each of a dataset's readers."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from making import make, oracle_of, rows, unroll_of

import probe
from probe import assert_same
from stepstream import ConfigError, load_config, open_dataset
from stepstream.datasets.read.prefill import prefill_chunks
from stepstream.datasets.write.assignments import Built
from stepstream.datasets.write.resuming import check_built
from stepstream.runtime.jobs import job_of
from stepstream_proto.spec import SCALAR_REWARD

GAME = probe.config(env={"kwargs": {"agents": 3}}, dataset={"part_steps": 64})
FIXTURE = Path(__file__).with_name("format_v1_agents")
"""GAME, with 3 chunks of one worker."""


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    """5 chunks of each worker, the last three made by a resume."""
    return make(make(tmp_path_factory.mktemp("game"), GAME, 2), GAME, 5, resume=True)


@pytest.mark.slow
def test_the_column_is_a_list_to_other_readers(game):
    table = rows(game)
    worker, lane = np.divmod(table["lane"].to_numpy(), 4)
    wanted = oracle_of(GAME).reward(worker, lane, table["t"].to_numpy()).tolist()
    assert table["reward"].to_pylist() == wanted
    assert open_dataset(game).manifest.columns["reward"] == "float32[3]"
    found = pytest.importorskip("duckdb").sql(f"SELECT reward FROM '{game}/*.parquet' ORDER BY lane, t")
    assert [list(reward) for (reward,) in found.fetchall()] == wanted


def test_steps_sequences_and_episodes_are_exact(game):
    dataset, oracle = open_dataset(game), oracle_of(GAME)
    dataset.verify()
    for record in (*dataset.steps(), *dataset.batches(100)):
        oracle.check(record)
    oracle.check_transitions(next(dataset.sequences(16, 6)).transitions)
    episodes = list(dataset.episodes())
    assert len(episodes) == dataset.n_episodes > 40
    for episode in episodes:
        t = episode.t + np.arange(len(episode.act))
        assert_same(episode.reward, oracle.reward(*divmod(episode.lane, 4), t))


def test_n_step_returns_stop_at_an_episodes_end_and_at_a_lanes(game):
    (batch,), oracle = open_dataset(game).batches(320, n_step=4, gamma=0.5), oracle_of(GAME)
    oracle.gamma = 0.5
    for reward, *at in zip(batch.reward, *oracle.locate(batch.key), strict=True):
        assert reward.tolist() == oracle.window(*np.array(at)[:, None], min(4, 40 - at[2]))[1][0].tolist()


def test_inspect_has_the_mean_over_agents_and_each_agents_own(game, command):
    returns = np.array([episode.reward.sum(axis=0, dtype=float) for episode in open_dataset(game).episodes()])
    summary = json.loads(command("inspect", game, "--json")[1])
    found = summary["returns"], *summary["agent_returns"]
    for figures, own in zip(found, (returns.mean(axis=1), *returns.T), strict=True):
        assert figures == pytest.approx({name: getattr(own, name)() for name in figures})
    assert f"agent 2  mean {returns[:, 2].mean():.6g}" in command("inspect", game)[1]


def test_a_scalar_dataset_says_nothing_of_agents(plain):
    assert "reward" not in open_dataset(plain).manifest.spec
    assert not any(b"agent_returns" in path.read_bytes() for path in plain.glob("_*"))


def test_a_prefill_has_the_workers_own_rewards_and_ends(game):
    unroll = unroll_of(job_of(load_config(GAME)), 1)
    chunks, layout = list(prefill_chunks(str(game), unroll.spec, [3, 3], 1)), unroll.layout
    assert len(chunks) == 3
    unroll.start()
    for chunk in chunks:
        made = unroll.fetch(unroll.dispatch())
        assert_same(
            *(layout.ends.read(each.sections)._replace(episode_return=None) for each in (chunk, made))
        )
        assert_same(*(layout.steps.read(each.sections).reward[:, :-1] for each in (chunk, made)))


def test_a_prefill_or_a_resume_with_another_reward_is_refused(game):
    dataset = open_dataset(game)
    scalar, manifest = dataclasses.replace(dataset.spec, reward=SCALAR_REWARD), dataset.manifest
    with pytest.raises(ConfigError, match=r"reward is float32\[3\] there and float32\[\] here"):
        next(prefill_chunks(str(game), scalar, [3], 0))
    built = Built(scalar.to_data(), manifest.weights_sha256, manifest.env_params_sha256, {}, "cpu")
    with pytest.raises(ConfigError, match=r"reward is float32\[\], but was float32\[3\]"):
        check_built(manifest, built, "data")


@pytest.mark.slow
def test_minari_gives_back_each_agents_rewards(game, command, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari = pytest.importorskip("minari")
    assert command("export", game, "--minari", "game-v0", "--episodes", 5)[0] == 0
    loaded = [episode.rewards for episode in minari.load_dataset("game-v0").iterate_episodes()]
    assert_same(loaded, [episode.reward for episode in open_dataset(game).episodes()][:5])


def test_the_stored_format_still_reads():
    dataset = open_dataset(FIXTURE)
    dataset.verify()
    assert len(dataset) == 96 and all(len(part.agent_returns) == 3 for part in dataset.manifest.parts)
    for batch in dataset.steps():
        oracle_of(GAME).check(batch)
