import re
from pathlib import Path

import yaml

from stepstream.config import Config, load_config
from stepstream.config.schema import SequenceConfig

PAGE = (Path(__file__).parents[2] / "docs/config.md").read_text()
ROWS = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", PAGE, re.MULTILINE))


def defaults(section=None, prefix=""):
    for name, value in (section or Config().to_dict()).items():
        is_section = value and isinstance(value, dict)
        yield from defaults(value, f"{prefix}{name}.") if is_section else [(prefix + name, value)]


def test_the_page_lists_every_key_and_no_other():
    assert set(ROWS) == set(dict(defaults())) | {f"replay.sequence.{k}" for k in SequenceConfig.model_fields}


def test_the_page_gives_every_default():
    assert {key: yaml.safe_load(ROWS[key].strip("`")) for key, _ in defaults()} == dict(defaults())


def test_the_pages_example_loads(tmp_path):
    (tmp_path / "example.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert load_config(tmp_path / "example.yaml").frame_stack.n_frames == 4
