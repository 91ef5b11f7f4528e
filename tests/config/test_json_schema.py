"""The schema for editors agrees with `load_config`."""

import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from stepstream import ConfigError, load_config
from stepstream.config import Config
from stepstream.config.json_schema import json_schema

ROOT = Path(__file__).parents[2]
SCHEMA = json_schema()
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
FILES = [
    path
    for folder in ("deploy/configs", "examples", "service")
    for path in sorted((ROOT / folder).rglob("*.yaml"))
]


def test_it_is_a_schema_with_only_known_keywords():
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    assert not re.findall(r"'[gl][et]':", str(SCHEMA))


def test_every_key_is_offered_and_takes_its_default():
    defaults = Config().to_dict()
    VALIDATOR.validate(defaults)
    assert list(SCHEMA["properties"]) == list(defaults)
    assert SCHEMA["$defs"]["WorkersConfig"]["properties"]["envs"]["default"] == 1024


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_config_file_passes(path):
    VALIDATOR.validate(yaml.safe_load(path.read_text()))


def test_every_config_in_a_page_or_a_config_map_passes():
    pages = [path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    texts = [block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)]
    for document in yaml.safe_load_all((ROOT / "deploy/rayjob.yaml").read_text()):
        texts += [text for name, text in document.get("data", {}).items() if name.endswith(".yaml")]
    documents = [each for text in texts for each in yaml.safe_load_all(text) if isinstance(each, dict)]
    configs = [each for each in documents if each.keys() & Config.model_fields.keys()]
    assert len(configs) > 8
    assert [error.message for each in configs for error in VALIDATOR.iter_errors(each)] == []


GOOD = """
env: pendulum-control
env:
env: {wrappers: a.b:c, info: success, kwargs: null, randomize: yes, randomize_on_reset: "Y"}
env: {wrappers: [a.b:c, {id: a.b:c, kwargs.size: 2}], info: [a, b], randomize: false}
env: {wrappers: {id: a.b:c}, obs_to_array: none, max_episode_steps: None}
env.kwargs.size: 8
env.id: catch-pixels
name: 007
frame_stack: 4
frame_stack: {n_frames: ~, layout: Stacked}
workers: 8
workers: 0
frame_stack: {n_frames: 4, keys: [pixels]}
replay: {compress: off, added: {capacity: 10k, share: 0.25}}
replay: {compress: Auto, added: 5k}
eval: {env: {kwargs: {level: 9}, wrappers: []}}
eval.env.kwargs.level: 9
eval.env: pendulum-control
workers: {gpus: 1/3, envs: 1k, unroll: "1,000", stall_s: 5m}
workers: {gpus: AUTO, max_policy_lag: 0}
workers: {gpus: 0.5}
replay: {capacity: 1M, min_size: 1e3, alpha: 1e-3, shared_memory: off, lease_s: 1.5 h}
replay: {capacity: 1_000_000, sequence: 16, shared_memory: 0}
replay: {sequence: none, offline: data}
replay: {sequence: {length: 8, period: null}, offline.data: data, offline.share: 0.25}
replay.sequence.length: 8
replay: {beta_steps: 1B, capacity: 5G}
checkpoint: 2024
record: runs/a
runtime_env: {pip: [flax], env_vars: {A: 1}}
runtime_env.env_vars.A: 1
"""
BAD = """
enviroment: pendulum-control
env: {idd: pendulum-control}
env: {wrappers: [{id: a.b:c, kwarg: {}}]}
env: [a]
env: {kwargs: 3}
workers.cont: 2
workers.count: many
workers: many
workers: -1
replay: {compress: maybe}
eval: {env: {idd: a}}
workers: {envs: 1.5}
workers: {envs: true}
workers: {gpus: 2}
workers: {gpus: some}
workers: {stall_s: 5M}
workers: {stall_s: 0}
replay: 1M
replay: {capacity: 5s}
replay: {capacity: 5B}
replay: {min_size: 5B, capacity: 6G}
replay: {mode: stack}
replay: {gamma: 1.5}
replay: {shared_memory: maybe}
replay: {sequence: {length: 8, perod: 4}}
replay: {offline.shares: 0.25}
checkpoint: s3://bucket/a
frame_stack: 300
"""


@pytest.mark.parametrize("text", ["", *GOOD.strip().splitlines()])
def test_what_loads_passes(text, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    load_config(tmp_path / "run.yaml")
    assert VALIDATOR.is_valid(yaml.safe_load(text))


@pytest.mark.parametrize("text", BAD.strip().splitlines())
def test_what_is_refused_is_flagged(text, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError):
        load_config(tmp_path / "run.yaml")
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
