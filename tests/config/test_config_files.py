"""A config as people type and save it."""

import collections
import json
import pickle

import numpy as np
import pytest

from stepstream import ConfigError
from stepstream.config import Config, load_config
from stepstream_proto.step_ids import step_id, worker_of

TEXT = "name: café\nworkers:\n  count: 3\nreplay:\n  capacity: 500000\n"
DATA = {"name": "café", "workers": {"count": 3}, "replay": {"capacity": 500_000}}


@pytest.fixture
def load(tmp_path):
    def load(content, overrides=None):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "  # why\n\n"),
        f"---\n{TEXT}env:\npolicy: {{}}\nframe_stack: null\nruntime_env:\n---\n",
        json.dumps(DATA),
        json.dumps(DATA, indent="\t", ensure_ascii=False).encode("utf-8-sig"),
        "name: café\nworkers: 3\nreplay.capacity: '500000'",
        "name: café\nworkers: {<<: {count: 3, envs: 1}, envs: 1024}\nreplay: {capacity: 500k}",
    ],
)
def test_every_way_of_saving_means_the_same(load, content):
    assert load(content).to_dict() == load_config(DATA).to_dict()
    assert load(content).replay.capacity == 500_000


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "{}", "---\n"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content).to_dict() == Config().to_dict()


@pytest.mark.parametrize(
    "spelling", ["2000000", "2_000_000", "2,000,000", "2 000 000", "2e6", "2.0E+6", "2M", "2000k", "02000000"]
)
def test_number_spellings(load, spelling):
    assert load(f"replay:\n  capacity: {spelling}").replay.capacity == 2_000_000
    assert load("", [f"replay.capacity={spelling}"]).replay.capacity == 2_000_000


def test_text_stays_text_and_kwargs_go_by_spelling(load):
    config = load(
        "name: 007\nenv:\n  kwargs: {a: 1e-3, b: '1e-3', c: 010, d: no, e: None, f: [1, x]}\n"
        "runtime_env: {env_vars: {A: 1.10, B: off}}\nworkers: {gpus: 1/4}"
    )
    assert config.name == "007"
    assert config.env.kwargs == {"a": 0.001, "b": "1e-3", "c": 10, "d": False, "e": None, "f": [1, "x"]}
    assert config.runtime_env == {"env_vars": {"A": "1.10", "B": "off"}}
    assert config.workers.gpus == 0.25


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nworker:\n  count: 2", "line 2: unknown key worker; did you mean workers?"),
        ("replay:\n  capcity: 5", "line 2: unknown key replay.capcity; did you mean replay.capacity?"),
        ("n_frames: 4", "did you mean frame_stack.n_frames?"),
        ("checkpoint: {every: 5m}", "did you mean checkpoint.every_s?"),
        ("workers: {env: 4}", "did you mean workers.envs?"),
        ("envs: 4", "did you mean workers.envs or eval.envs?"),
        ("workers: {seed: 4}", "did you mean seed?"),
        ("replay: {capacity: 5B}", "replay.capacity=5B reads as bytes, but is a number of steps"),
        ("replay: {capacity: 2 GiB}", "replay.capacity=2 GiB reads as bytes"),
        ("replay: {min_size: 5B, capacity: 6e9}", "replay.min_size=5B reads as bytes"),
        ("dataset: {part_steps: 256mb}", "dataset.part_steps=256mb reads as bytes"),
        ("workers: 32769", "workers.count=32769 must be at most 32_768"),
        ("workers: {max_count: 32769}", "must be at most 32_768"),
        ("env: {kwargs: &a {<<: *a}}", "nests without end"),
        ("env:\n  gravity: 3", "go under env.kwargs"),
        ("workers:\n  envs:8", "must be a section"),
        ("seed: 1\nname: a\nseed: 2", "line 3: seed is given twice (first on line 1)"),
        ('{"seed": 1, "seed": 2}', "seed is given twice"),
        ("workers.count: 1\nworkers: {count: 2}", "workers.count is given twice"),
        ("env: cartpole-contrl", "did you mean 'cartpole-control'?"),
        ("env: gymnx/CartPole-v1", "did you mean 'gymnax'?"),
        ("policy: missing.py:make", "there is no file missing.py"),
        ("policy: {weights: missing.params}", "policy.weights: there is no file"),
        ("replay: {mode: que}", "did you mean queue?"),
        ("replay: {capacity: 500.000}", "is ambiguous; write 500_000"),
        ("replay:\n  gamma: 0,99", "replay.gamma=0,99 must be a number from 0 to 1"),
        ("replay: {capacity: 1,000,000}", "between braces a comma ends a value"),
        ("env: {kwargs: {size: 1,500, scale: 2}}", "between braces a comma ends a value"),
        ("replay: {gamma: .nan}", "must be a number from 0 to 1"),
        ("replay: {sequence: {period: 4}}", "replay.sequence.length is missing"),
        ("workers: {count: -1}", "workers.count=-1 must be at least 0"),
        ("workers: {envs: 1.5}", "must be a whole number"),
        ("workers: {envs: true}", "must be a whole number"),
        ("workers: {gpus: 2}", "raise workers.count to use more GPUs"),
        ("workers:\n\tcount: 2", "line 2: not valid YAML"),
        ("workers:\n\tcount: 2", "indent with spaces"),
        ("```yaml\nseed: 1\n```", "remove the ``` lines"),
        ('{\n  // why\n  "seed": 1\n}', "start a comment with #"),
        ('// exported\n{\n  "seed": 1\n}', "start a comment with #"),
        ("name:\u00a0a\nseed: 1", "no-break space"),
        ("seed: 1\n---\nseed: 2", "a second document"),
        ("- seed: 1", "must hold `key: value` lines"),
        ("seed: !!python/name:int ''", "has the tag"),
        ("env: &a {kwargs: *a}", "nests without end"),
        ("seed: 1\nname: café".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, content, message):
    with pytest.raises(ConfigError) as caught:
        load(content)
    assert message in str(caught.value)
    assert "run.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read the config .*absent\.yaml"):
        load_config(tmp_path / "absent.yaml")


def test_overrides_win_key_by_key(load):
    overrides = ["workers.envs=8", "workers.envs=16", "env.kwargs.b=3", "name=run #2: a=b"]
    config = load("workers: {count: 3, envs: 4}\nenv: {kwargs: {a: 1, b: 2}}", overrides)
    assert (config.workers.count, config.workers.envs) == (3, 16)
    assert config.env.kwargs == {"a": 1, "b": 3}
    assert config.name == "run #2: a=b"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed"], "is not key=value"),
        (["sede=1"], "did you mean seed"),
        (["env.wrappers.0.kwargs.factor=5"], "is a list, so it has no keys; set it whole"),
        (["env.kwargs={a"], "not valid YAML"),
    ],
)
def test_a_bad_override_is_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, overrides)


def test_the_most_workers_all_have_step_ids():
    workers = load_config({"workers": {"count": 32_768, "envs": 1}}).workers
    assert worker_of(step_id(np.int64(workers.count - 1), 0, 0, 0, 1, 1)) == workers.count - 1


@pytest.mark.parametrize("key", ["env", "env.kwargs", "env.kwargs.a", "runtime_env", "env.wrappers"])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_settings_that_contain_themselves_are_refused(key, kind):
    tree = kind(kwargs=[])
    tree["kwargs"].append(tree)
    for arguments in ({key: tree},), (None, {key: tree}):
        with pytest.raises(ConfigError, match=rf"^{key}.kwargs\[0\] contains itself"):
            load_config(*arguments)


def test_an_object_may_appear_twice_in_kwargs_and_is_not_copied():
    shared = [1]
    kwargs = load_config({"env.kwargs": {"a": shared, "b": shared}}).env.kwargs
    assert kwargs["a"] is kwargs["b"] is shared


def test_loading_changes_neither_argument():
    source, overrides = {"env": {"kwargs": {"a": 1}}}, {"env.kwargs.b": 2}
    assert load_config(source, overrides).env.kwargs == {"a": 1, "b": 2}
    assert (source, overrides) == ({"env": {"kwargs": {"a": 1}}}, {"env.kwargs.b": 2})


def test_a_files_paths_start_at_its_folder_and_an_overrides_at_the_current_one(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    for folder in (tmp_path, tmp_path / "here"):
        (folder / "mine.py").touch()
    monkeypatch.chdir(tmp_path / "here")
    config = load("env: mine.py:make", ["policy=mine.py:act"])
    assert config.env.id == f"{tmp_path}/mine.py:make"
    assert config.policy.id == f"{tmp_path}/here/mine.py:act"


@pytest.mark.parametrize(
    "wrappers", ["mine.py:wrap", "[a:b, mine.py:wrap]", "[{id: mine.py:wrap, kwargs: {a: 1}}]"]
)
def test_a_wrapper_may_come_from_a_file(load, tmp_path, wrappers):
    (tmp_path / "mine.py").touch()
    assert load(f"env: {{wrappers: {wrappers}}}").env.wrappers[-1].id == f"{tmp_path}/mine.py:wrap"


def test_a_config_survives_json_and_pickle():
    config = load_config({"env": {"wrappers": ["a:b"]}, "replay": {"sequence": 8}, "workers": {"gpus": 0.5}})
    assert Config.from_dict(json.loads(json.dumps(config.to_dict()))).to_dict() == config.to_dict()
    assert pickle.loads(pickle.dumps(config)) == config
