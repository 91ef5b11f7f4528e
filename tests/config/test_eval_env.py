"""`eval.env` is laid over `env`, and stays so through overrides and a stored config."""

import pytest

from stepstream import ConfigError, load_config
from stepstream.config import Config
from stepstream.runtime.jobs import job_of

ENV = {
    "id": "pendulum-control",
    "kwargs": {"size": 8, "level": 1},
    "wrappers": ["a.b:explore"],
    "randomize": True,
    "randomize_on_reset": True,
    "info": ["bonus"],
}


def test_by_default_it_is_the_training_environment():
    config = load_config({"env": ENV})
    assert config.eval_env == config.env


def test_only_the_given_keys_change():
    config = load_config({"env": ENV, "eval.env": {"kwargs.level": 9, "wrappers": [], "randomize": False}})
    config = load_config(config, ["env.kwargs.size=16"])
    for each in config, Config.from_dict(config.to_dict()):
        job = job_of(each).for_evaluation(4)
        assert (job.env, job.env_kwargs, job.wrappers) == ("pendulum-control", {"size": 16, "level": 9}, ())
        assert (job.randomize, job.randomize_on_reset, job.info) == (None, False, ())
        assert job_of(each).env_kwargs == {"size": 16, "level": 1}


@pytest.mark.parametrize(
    ("given", "kwargs"),
    [
        ({"id": "catch-pixels"}, {}),
        ({"id": "catch-pixels", "kwargs.level": 9}, {"level": 9}),
        ({"id": "pendulum-control", "kwargs.level": 9}, {"size": 8, "level": 9}),
    ],
)
def test_only_the_same_factory_inherits_kwargs(given, kwargs):
    config = load_config({"env": ENV, "eval.env": given})
    for each in config, Config.from_dict(config.to_dict()):
        assert job_of(each).for_evaluation(4).env_kwargs == kwargs


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["eval.env=pendulum"], "eval.env.id: unknown environment"),
        (["eval.env.kwarg.a=1"], r"did you mean eval\.env\.kwargs\?"),
        (["eval.env.wrappers=missing.py:wrap"], r"eval\.env\.wrappers\[0\]\.id: there is no file"),
        (["eval.env.randomize_on_reset=true"], "set eval.env.randomize to"),
        (["frame_stack.keys=[pixels]"], "set frame_stack.n_frames"),
        (["workers=0", "workers.max_count=2"], "needs workers"),
        (["workers=0", "replay.min_size=2k", "replay.added=1k"], "more than replay.added.capacity"),
        (["replay.mode=queue", "replay.compress=true"], "needs replay.mode=buffer"),
        (["replay.offline=data", "replay.added.share=0.6"], "more than a whole batch"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, settings)


def test_without_workers_the_capacity_is_for_added_episodes():
    config = load_config({"workers": 0, "replay.capacity": 500})
    assert config.replay.added.capacity == 500
    assert load_config(config, {"workers": 1, "replay.capacity": "1M"}).replay.added.capacity == 100_000
    with pytest.raises(ConfigError, match="makes no steps"):
        load_config(config, replay=False)
