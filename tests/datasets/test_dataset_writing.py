"""Episodes from outside come back as they went in, or are refused by index and field."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import PLAIN, counting_episodes, joined, make

from probe import assert_same
from stepstream import ConfigError, open_dataset, write_dataset
from stepstream.datasets.format import parts
from stepstream.datasets.read import steps
from stepstream.datasets.write import outside_episodes
from stepstream_proto import tree
from stepstream_proto.spaces import Discrete


def contents(dataset):
    return [(*episode[:7], episode.policy_version) for episode in dataset.episodes()]


@settings(max_examples=8)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=9), part_steps=st.sampled_from([1, 30, None])
)
def test_episodes_of_any_lengths_give_exact_stacks_and_returns(tmp_path_factory, lengths, part_steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "GROUP_ROWS", 8)
        data = write_dataset(
            tmp_path_factory.mktemp("w"), counting_episodes(lengths, 1), part_steps=part_steps
        )
    data.verify()
    assert (len(data), data.n_episodes, data.complete) == (sum(lengths), len(lengths), True)
    for found, given_ in zip(data.episodes(), counting_episodes(lengths, 1), strict=True):
        assert_same(
            {name: getattr(found, name) for name in given_}, given_ | {"reward": np.float32(given_["reward"])}
        )
    every = joined(open_dataset(data.path, n_frames=3, layout="stacked").batches(16, n_step=4, gamma=0.5))
    episode, step = every.obs[:, -1].astype(int).T
    taken = np.minimum(4, np.array(lengths)[episode - 1] - step)

    def stack(newest):
        ages = newest[:, None] + np.arange(-2, 1)
        return np.stack([episode[:, None] * (ages >= 0), np.maximum(ages, 0)], axis=-1).astype(np.float32)

    assert_same((every.obs, every.next_obs), (stack(step), stack(step + taken)))
    np.testing.assert_array_equal(every.reward, 2 - 2 * 0.5**taken)
    assert (
        every.is_terminated == ((step + taken == np.array(lengths)[episode - 1]) & (episode % 2 == 0))
    ).all()


def test_a_collected_datasets_episodes_can_be_written_again(rich, tmp_path):
    source = open_dataset(rich)
    copy = write_dataset(tmp_path, source.episodes(), action_space=source.spec.action_space)
    assert_same(contents(copy), contents(source))


def test_tuples_lists_and_either_byte_order_are_taken(tmp_path):
    def episodes(dtype):
        for each in counting_episodes([3, 1, 4, 2]):
            yield each | {"obs": (each["obs"].astype(dtype), {"t": each["obs"][:, 1].tolist()})}

    little, big = (
        write_dataset(tmp_path / name, episodes(dtype)) for name, dtype in [("a", "<f4"), ("b", ">f4")]
    )
    assert little.manifest.parts == big.manifest.parts
    wanted = [(obs, {"t": np.array(more["t"])}) for obs, more in (each["obs"] for each in episodes("f4"))]
    assert_same([each.obs for each in big.episodes()], wanted)


def test_a_generator_may_reuse_its_arrays_and_is_never_held_whole(tmp_path):
    def episodes(count):
        frames = np.zeros((11, 100, 100), np.uint8)
        for index, episode in enumerate(counting_episodes([10] * count)):
            frames[:] = index % 256
            yield episode | {"obs": frames}

    tracemalloc.start()
    data = write_dataset(tmp_path, episodes(1500))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * 11 * 10_000 / 2
    assert [episode.obs[3, 0, 0] for episode in data.episodes()] == [index % 256 for index in range(1500)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((4, 2), np.float32)}, r"obs has the shape \(4, 2\); it needs 5 entries"),
        ({"obs": np.zeros((5, 3), np.float32)}, r"obs is float32\[3\], but float32\[2\] in episode 0"),
        ({"obs": np.full((5, 2), 0.1)}, r"obs is float64\[2\], but float32\[2\]"),
        ({"obs": [[1, 2]] * 4 + [[1]]}, "obs is not an array"),
        ({"obs": np.full((5, 2), np.nan, np.float32)}, "obs has a NaN at step 0"),
        ({"act": ["left"] * 4}, "act is not an array"),
        ({"act": np.full(4, "left")}, "act is not an array"),
        ({"obs": np.zeros((5, 2), complex)}, "obs is not an array"),
        ({"reward": {"a": np.ones(4)}}, "reward is not an array"),
        ({"act": np.arange(4)}, r"act has 3, which is not in Discrete\(n=3\)"),
        ({"obs": np.full((5, 2), np.nan, ml_dtypes.bfloat16)}, "obs has a NaN at step 0"),
        ({"obs": {0: np.zeros(5), "a": np.zeros(5)}}, "obs has keys of several types"),
        ({"reward": [0, 1e300, 0, 0]}, r"reward has 1e\+300, which is too large"),
        ({"policy_version": [0, 1]}, r"policy_version has the shape \(2,\); it needs 4 entries"),
        ({"policy_version": 2**31}, "policy_version must be an int32"),
        ({"infos": {}}, "it has infos"),
        ({"reward": []}, "reward has the shape"),
        ({"reward": np.ones((4, 2))}, r"reward is float32\[2\] a step"),
        ({"reward": [0, 0, np.nan, 0]}, "reward has a NaN at step 2"),
        ({"reward": None}, "it has no reward"),
        ({"act": np.int64(1)}, r"act has the shape \(\)"),
        ({"is_truncated": None}, "it has no is_truncated"),
        ({"is_terminated": [0, 1, 0, 0]}, "is_terminated is set at step 1 of 4"),
        ({"is_terminated": [0, 0, 0, 2]}, "is_terminated must have a 0 or 1"),
        ({"is_terminated": [0, 0, 0, 0]}, "neither is_terminated nor is_truncated"),
        ({"info": {"x": np.ones(4)}}, r"info.x is float64\[\], but absent"),
    ],
)
def test_a_bad_episode_is_refused_by_index_and_field_and_those_before_it_stay(tmp_path, change, message):
    episodes = list(counting_episodes([4] * 4))
    episodes[2] |= change
    with pytest.raises(ValueError, match=f"^episode 2: {message}"):
        write_dataset(tmp_path, episodes, action_space=Discrete(3))
    kept = open_dataset(tmp_path)
    assert (len(contents(kept)), kept.complete) == (2, False)


@pytest.mark.parametrize("part_steps", [1, 70, None])
def test_the_files_do_not_depend_on_how_many_episodes_are_checked_at_once(tmp_path, monkeypatch, part_steps):
    monkeypatch.setattr(parts, "GROUP_ROWS", 16)
    lengths, found = np.random.default_rng(0).integers(1, 30, 20).tolist(), []
    for held in 0, 2000, 10**9:
        monkeypatch.setattr(outside_episodes, "_HELD_BYTES", held)
        data = write_dataset(tmp_path / str(held), counting_episodes(lengths), part_steps=part_steps)
        found.append(data.manifest.parts)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_the_episodes_that_came_before_their_source_failed_stay(tmp_path, error):
    def episodes():
        yield from counting_episodes([3] * 50)
        raise error

    with pytest.raises(error):
        write_dataset(tmp_path, episodes())
    kept = open_dataset(tmp_path)
    assert (len(contents(kept)), kept.complete) == (50, False)


def test_the_first_of_two_faults_is_named_though_the_second_shows_sooner(tmp_path):
    episodes = list(counting_episodes([4] * 9))
    episodes[3] |= {"reward": [0, np.nan, 0, 0]}
    episodes[6] |= {"reward": [0]}
    with pytest.raises(ValueError, match=r"^episode 3: reward has a NaN at step 1"):
        write_dataset(tmp_path, episodes)
    assert len(contents(open_dataset(tmp_path))) == 3


def test_a_services_spec_takes_its_own_dtypes_and_fills_in_its_info(tmp_path):
    episodes = list(counting_episodes([2, 3, 4]))
    info = {"info": {"cost": np.zeros(2, np.float32)}}
    spec = write_dataset(tmp_path, [episodes[0] | info], action_space=Discrete(3)).spec
    checker = outside_episodes.EpisodeChecker(None, spec)
    episodes[1] |= {"info": {"cost": np.full(3, 0.1), "other": np.ones(3)}, "act": np.ones(3, np.int8)}
    act, cost = map(np.concatenate, zip(*(each.values for each in checker.checked(episodes)), strict=True))
    assert act.dtype == spec.act.dtype
    assert_same(cost, np.float32([0, 0, 0.1, 0.1, 0.1, 0, 0, 0, 0]))
    for change, message in [
        ({"obs": np.zeros((5, 2))}, r"obs is float64\[2\], but float32\[2\] in the service; cast it"),
        ({"act": np.zeros(4)}, "act is float64"),
        ({"info": {"cost": np.zeros((4, 2))}}, r"info.cost is float64\[2\]"),
    ]:
        with pytest.raises(ValueError, match=f"^episode 2: {message}"):
            list(checker.checked([*episodes[:2], episodes[2] | change]))


@pytest.mark.parametrize("n_frames", [None, 3])
def test_steps_come_in_long_batches_with_the_rows_that_an_index_gives(tmp_path, monkeypatch, n_frames):
    monkeypatch.setattr(parts, "GROUP_ROWS", 40)
    monkeypatch.setattr(steps, "_WRITTEN_STEPS", 16)
    episodes = [
        each | {"policy_version": index // 2}
        for index, each in enumerate(counting_episodes([20, 1, 35, 8, 11]))
    ]
    data = open_dataset(write_dataset(tmp_path, episodes, part_steps=30).path, n_frames)
    batches = list(data.steps())
    assert [(each.seq, *each.step.reward.shape) for each in batches] == [
        (seq, length, 1) for seq, length in enumerate([16, 16, 16, 16, 11])
    ]
    assert batches[0].policy_version == 0
    rows = joined(tree.map_leaves(lambda leaf: leaf[:, 0], each.transitions()) for each in batches)
    assert_same(rows, tree.map_leaves(lambda *row: np.stack(row), *data))
    next(begun := data.steps())
    assert_same(list(data.steps(start=begun.state())), batches[1:])


def test_nothing_is_written_over_or_from_nothing(plain, tmp_path):
    with pytest.raises(ConfigError, match="not empty"):
        write_dataset(plain, counting_episodes([1]))
    for episodes, message in (
        ([], "is empty"),
        (next(counting_episodes([1])), "a list or a generator"),
        ([{}], "episode 0"),
    ):
        with pytest.raises(ValueError, match=message):
            write_dataset(tmp_path / "new", episodes)
    assert not (tmp_path / "new").exists()
    with pytest.raises(ConfigError, match="not made by collect"):
        make(write_dataset(tmp_path, counting_episodes([1])).path, PLAIN, 1, resume=True)


def test_the_manifest_has_each_columns_figures_also_after_a_resume(rich, tmp_path):
    extended = make(make(tmp_path, PLAIN, 4), PLAIN, 7, resume=True)
    for folder in rich, extended:
        table, figures = (
            pq.read_table(folder),
            json.loads((folder / "_manifest.json").read_text())["statistics"],
        )
        assert list(figures) == table.column_names
        for name, own in open_dataset(folder).statistics.items():
            values = np.array([row for row in table[name].to_pylist() if row is not None], float)
            wanted = [getattr(values, figure)(axis=0).ravel() for figure in own._fields]
            np.testing.assert_allclose([figure.ravel() for figure in own], wanted, rtol=1e-9, atol=1e-9)
            np.testing.assert_array_equal(
                [np.ravel(figures[name][each]) for each in own._fields], [f.ravel() for f in own]
            )


def test_an_image_has_one_figure_and_a_large_mean_hides_no_deviation(tmp_path):
    rng = np.random.default_rng(0)
    obs = {"image": rng.integers(256, size=(901, 40, 40), dtype=np.uint8), "time": 1e12 + rng.random(901)}
    figures = write_dataset(tmp_path, [next(counting_episodes([900])) | {"obs": obs}]).statistics
    for name, values in obs.items():
        own = figures[f"obs.{name}"]
        np.testing.assert_allclose(own, [getattr(values[1:], figure)() for figure in own._fields], rtol=1e-6)


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return pytest.importorskip("minari")


def test_export_and_then_import_changes_nothing(plain, rich, tmp_path, command, minari):
    for name, folder in ("plain", plain), ("rich", rich):
        assert command("export", folder, "--minari", f"{name}-v0")[0] == 0
        code, out, _ = command("import", "--minari", f"{name}-v0", "--out", tmp_path / name)
        source, copy = open_dataset(folder), open_dataset(tmp_path / name)
        assert code == 0 and f"{source.n_episodes} episodes" in out
        assert_same(contents(copy), contents(source))
        assert (copy.spec.action_space, copy.spec.n_frames) == (
            source.spec.action_space,
            source.spec.n_frames,
        )
        assert_same(*(contents(open_dataset(each.path, n_frames=2)) for each in (copy, source)))
        assert len(open_dataset([folder, copy.path])) == len(source) + len(copy)
    assert "written from Minari's rich-v0" in command("inspect", tmp_path / "rich")[1]
    code, _, errors = command("import", "--minari", "absent-v0", "--out", tmp_path / "x")
    assert code == 1 and "no 'absent-v0'" in errors and "plain-v0" in errors


@pytest.mark.parametrize("layout", ["stacked", "channels"])
def test_a_round_trip_keeps_the_layout_and_an_unknown_action_space(tmp_path, command, minari, layout):
    source = write_dataset(
        tmp_path / "a", counting_episodes([3, 5]), n_frames=3, padding="repeat", layout=layout
    )
    assert command("export", source.path, "--minari", "a-v0")[0] == 0
    assert command("import", "--minari", "a-v0", "--out", tmp_path / "b")[0] == 0
    copy = open_dataset(tmp_path / "b")
    assert copy.spec == source.spec and not copy.knows_action_space
    assert_same(contents(copy), contents(source))


@pytest.mark.filterwarnings("ignore:::minari")
def test_import_leaves_out_text_and_fills_in_the_infos_that_an_episode_lacks(
    tmp_path, command, minari, caplog
):
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    by_step = {"actions": np.zeros(2, int), "rewards": [0, 1], "terminations": [0, 1], "truncations": [0, 0]}
    obs = {"x": np.ones((3, 1), np.float32), "mission": ["go"] * 3}
    minari.create_dataset_from_buffers(
        "text-v0",
        [EpisodeBuffer(observations=obs, infos={name: np.ones(3)}, **by_step) for name in ("early", "late")],
        observation_space=spaces.Dict(x=spaces.Box(0, 1, (1,)), mission=spaces.Text(9)),
        action_space=spaces.Discrete(2),
        data_format="hdf5",
    )
    assert command("import", "--minari", "text-v0", "--out", tmp_path / "out")[0] == 0
    found = [
        (list(each.obs), each.info["early"].tolist(), each.info["late"].tolist())
        for each in open_dataset(tmp_path / "out").episodes()
    ]
    assert found == [(["x"], [1, 1], [0, 0]), (["x"], [0, 0], [1, 1])] and ": obs.mission" in caplog.text


@pytest.mark.filterwarnings("ignore:::minari")
@pytest.mark.parametrize("name", ["Blackjack-v1", "Pendulum-v1", "Taxi-v4"])
def test_import_takes_what_minaris_own_collector_wrote(tmp_path, command, minari, name):
    import gymnasium

    env = minari.DataCollector(
        gymnasium.make(name, max_episode_steps=9), record_infos=True, data_format="hdf5"
    )
    env.action_space.seed(0)
    for seed in range(4):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    theirs = env.create_dataset("own/random-v0")
    assert command("import", "--minari", "own/random-v0", "--out", tmp_path / "out")[0] == 0
    for ours, own in zip(open_dataset(tmp_path / "out").episodes(), theirs.iterate_episodes(), strict=True):
        info = tree.map_leaves(lambda leaf: leaf[1:], own.infos or {})
        wanted = (
            own.observations,
            own.actions,
            np.float32(own.rewards),
            own.terminations,
            own.truncations,
            info,
        )
        assert_same(ours[:6], wanted)
    assert command("export", tmp_path / "out", "--minari", "own/again-v0")[0] == 0
    again = minari.load_dataset("own/again-v0")
    assert (again.observation_space, again.action_space) == (theirs.observation_space, theirs.action_space)
    assert again.recover_environment().spec.id == name


@pytest.mark.filterwarnings("ignore:::minari")
def test_import_mends_the_flaws_of_published_datasets(tmp_path, command, minari, caplog):
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    def episode(seen=5, terminated=(), truncated=(), **infos):
        return EpisodeBuffer(
            observations=np.arange(seen, dtype=np.float32)[:, None],
            actions=np.zeros(4, int),
            rewards=np.arange(4.0),
            terminations=np.isin(range(4), terminated),
            truncations=np.isin(range(4), truncated),
            infos={"cost": np.zeros(5, int), "ragged": np.zeros((5, 2))} | infos,
        )

    flawed = [
        episode(terminated=[1], truncated=[3]),
        episode(seen=4, terminated=[3]),
        episode(seen=4, truncated=[3]),
        episode(cost=np.arange(5) / 2, ragged=np.zeros((5, 3))),
    ]
    minari.create_dataset_from_buffers(
        "flawed-v0", flawed, observation_space=spaces.Box(0, 9, (1,)), action_space=spaces.Discrete(2)
    )
    assert command("import", "--minari", "flawed-v0", "--out", tmp_path / "out")[0] == 0
    found = list(open_dataset(tmp_path / "out").episodes())
    assert [
        (each.obs.ravel().tolist(), each.reward.tolist(), each.is_terminated[-1], each.is_truncated[-1])
        for each in found
    ] == [
        ([0, 1, 2], [0, 1], True, False),
        ([2, 3, 4], [2, 3], False, True),
        ([0, 1, 2, 3, 3], [0, 1, 2, 3], True, False),
        ([0, 1, 2, 3], [0, 1, 2], False, True),
        ([0, 1, 2, 3, 4], [0, 1, 2, 3], False, True),
    ]
    assert_same(found[-1].info, {"cost": np.arange(1, 5) / 2})
    for report in "split there", "repeat the one before", "a step earlier", "had no flag", "ragged":
        assert report in caplog.text


def test_each_steps_policy_version_is_written_exported_and_imported(tmp_path, command, minari):
    versions = [[3, 3, 4], [7] * 2]
    episodes = [
        each | {"policy_version": own}
        for each, own in zip(counting_episodes([3, 2]), [versions[0], 7], strict=True)
    ]
    source = write_dataset(tmp_path / "a", episodes)
    assert command("export", source.path, "--minari", "a-v0")[0] == 0
    assert command("import", "--minari", "a-v0", "--out", tmp_path / "b")[0] == 0
    for data in source, open_dataset(tmp_path / "b"):
        assert [each.policy_version.tolist() for each in data.episodes()] == versions
