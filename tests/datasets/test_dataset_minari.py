"""Minari's own loader reads an export back exactly."""

import itertools
import json

import numpy as np
import pytest
from making import flip_byte

from probe import assert_same
from stepstream import collect, open_dataset


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return pytest.importorskip("minari")


def assert_exported(loaded, episodes):
    for theirs, ours in zip(loaded.iterate_episodes(), episodes, strict=True):
        assert_same(
            (theirs.observations, theirs.actions, theirs.rewards, theirs.terminations, theirs.truncations),
            ours[:5],
        )
        assert_same(
            theirs.infos, {"info": ours.info, "extras": ours.extras, "policy_version": ours.policy_version}
        )


def test_every_whole_episode_comes_back(minari, plain, command):
    code, out, _ = command("export", plain, "--minari", "probe/plain-v0", "--json")
    loaded, dataset = minari.load_dataset("probe/plain-v0"), open_dataset(plain)
    assert code == 0 and loaded.total_episodes == dataset.n_episodes > 80
    assert loaded.total_steps + json.loads(out)["steps_left_out"] == 512
    assert_exported(loaded, dataset.episodes())
    assert loaded[0].observations.shape == (len(loaded[0].rewards) + 1, 12)
    assert loaded[0].observations[0] in loaded.observation_space and 7 in loaded.action_space


def test_a_restacked_tree_comes_back(minari, rich, command):
    assert command("export", rich, "--minari", "rich-v3", "--episodes", 9, "--n-frames", 2)[0] == 0
    loaded = minari.load_dataset("rich-v3")
    assert_exported(loaded, itertools.islice(open_dataset(rich, n_frames=2).episodes(), 9))
    assert loaded.observation_space["more"]["pixels"].dtype == np.uint8


def test_a_failed_export_leaves_nothing_and_an_id_is_not_overwritten(minari, plain, spare, command):
    flip_byte(spare / "part-00001-0000000003.parquet", 700)
    assert "is damaged" in command("export", spare, "--minari", "once-v0")[2]
    assert not minari.list_local_datasets()
    assert command("export", plain, "--minari", "once-v0", "--episodes", 2)[0] == 0
    assert "already has once-v0" in command("export", plain, "--minari", "once-v0")[2]
    assert minari.load_dataset("once-v0").total_episodes == 2
    for bad in "no-version", "../up-v0":
        assert "is not a Minari id" in command("export", plain, "--minari", bad)[2]


@pytest.mark.parametrize(
    ("name", "kwargs"), [("FrozenLake-v1", {"map_name": "8x8"}), ("Blackjack-v1", {}), ("Pendulum-v1", {})]
)
def test_a_gymnasium_environments_export_has_its_spaces_and_recovers_it(
    minari, tmp_path, command, name, kwargs
):
    import gymnasium

    env = {"id": f"gymnasium/{name}", "kwargs": kwargs, "max_episode_steps": 9}
    collect(
        {"backend": "inline", "env": env, "workers": {"count": 1, "envs": 2, "unroll": 16}},
        32,
        tmp_path / "data",
        progress=False,
    )
    assert command("export", tmp_path / "data", "--minari", "own-v0")[0] == 0
    loaded, own = minari.load_dataset("own-v0"), gymnasium.make(name, **kwargs)
    for found in loaded, loaded.recover_environment():
        assert (found.observation_space, found.action_space) == (own.observation_space, own.action_space)
    assert loaded.env_spec.max_episode_steps == 9

    # Stacks are not what the environment gives, so it is not offered as their source.
    assert command("export", tmp_path / "data", "--minari", "stacked-v0", "--n-frames", 2)[0] == 0
    stacked = minari.load_dataset("stacked-v0")
    assert stacked.env_spec is None and stacked.observation_space != own.observation_space
