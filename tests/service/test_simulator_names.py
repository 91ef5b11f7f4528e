"""`Environment.impl`, which is stored with the steps so that no resume mixes two simulators."""

import enum
import types

import pytest

import stepstream
from stepstream.envs import make_env

SIMULATOR = {}


def make():
    return make_env()._replace(impl=SIMULATOR["impl"])


@pytest.fixture
def config():
    SIMULATOR["impl"] = "euler"
    return {"env": f"{__name__}:make", "backend": "inline", "workers": {"count": 1, "envs": 4, "unroll": 8}}


def test_a_checkpoint_resumes_only_on_its_own_simulator(config, tmp_path):
    config["checkpoint"] = {"dir": str(tmp_path)}
    with stepstream.start(config) as run:
        next(run.batches(4))
    SIMULATOR["impl"] = "verlet"
    with pytest.raises(ValueError, match=r"replay holds: impl is verlet, but was euler\. "):
        stepstream.start(config, resume=True)
    SIMULATOR["impl"] = "euler"
    with stepstream.start(config, resume=True) as run:
        assert run.stats().steps_stored > 0


def test_a_collection_does_too_and_is_marked_as_beyond_older_readers(config, tmp_path):
    stepstream.collect(config, 32, tmp_path)
    SIMULATOR["impl"] = None
    with pytest.raises(ValueError, match="impl is None, but was euler"):
        stepstream.collect(config, 64, tmp_path, resume=True)
    data = stepstream.open_dataset(tmp_path)
    assert (len(data), data.spec.impl, data.manifest.format_version) == (32, "euler", 3)


def test_a_name_that_is_no_text_is_refused(config):
    SIMULATOR["impl"] = enum.Enum("Impl", "WARP").WARP
    with pytest.raises(ValueError, match=r"env\.impl=<Impl\.WARP: 1> must be the simulator's name"):
        stepstream.start(config)


def test_another_objects_attribute_of_that_name_is_its_own_affair():
    assert make_env(lambda: types.SimpleNamespace(**make_env()._asdict() | {"impl": "euler"})).impl is None
