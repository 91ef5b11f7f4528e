"""The rules that span keys: each refuses a config, and lets its nearest valid neighbour through."""

import pytest

from stepstream import ConfigError
from stepstream.config import load_config
from stepstream.runtime.jobs import job_of

SMALL = {"workers": {"count": 2, "envs": 4, "unroll": 8}}  # Chunks of 32 steps.
QUEUE, LOCK_STEP = "replay.mode=queue", "workers.max_policy_lag=0"


@pytest.mark.parametrize(
    ("settings", "message", "fix"),
    [
        (f"workers.envs={2**26}", "that a chunk can hold", f"workers.envs={2**26 - 1}"),
        ("env.randomize_on_reset=true", "nothing to draw from", "env.randomize=true"),
        ("replay.shards=3", "more than workers.count=2", "replay.shards=2"),
        ("replay.capacity=32", "raise it to 64", "replay.capacity=33"),
        ("replay.capacity=64 replay.n_step=2", "2 chunks, for replay.n_step=2", "replay.capacity=128"),
        ("replay.capacity=128 replay.sequence=16 replay.sequence.period=3", "to 256", "replay.capacity=256"),
        ("replay.capacity=64 replay.min_size=65", "more than the 64 steps", "replay.min_size=64"),
        (f"{QUEUE} replay.sampler=prioritized", "replay.sampler=prioritized needs", "replay.mode=buffer"),
        (f"{QUEUE} replay.sequence=4", "replay.sequence needs", "replay.sequence=null"),
        (f"{QUEUE} replay.n_step=2", "replay.n_step=2 needs", "replay.n_step=1"),
        (f"{QUEUE} replay.samples_per_insert=2", "replay.samples_per_insert=2.0 needs", "replay.mode=buffer"),
        (f"{QUEUE} replay.prefill=data", "needs replay.mode=buffer", "replay.mode=buffer"),
        (f"{LOCK_STEP} replay.samples_per_insert=2", "can deadlock", "workers.max_policy_lag=null"),
        (f"{LOCK_STEP} replay.min_size=65", "workers make 64 steps", "replay.min_size=64"),
        (f"{LOCK_STEP} replay.n_step=9", "raise the lag to 1", "workers.max_policy_lag=1"),
    ],
)
def test_refusal(settings, message, fix):
    with pytest.raises(ConfigError, match=message):
        load_config(SMALL, settings.split())
    load_config(SMALL, [*settings.split(), fix])


def test_checkpoints_need_a_folder():
    with pytest.raises(ConfigError, match=r"checkpoint\.dir.*must be a folder, not a URL"):
        load_config(SMALL, ["checkpoint.dir=s3://bucket/name"])


def test_replay_rules_do_not_bind_a_dataset():
    assert load_config(SMALL, ["replay.capacity=1"], replay=False).replay.capacity == 1


def test_a_default_capacity_grows_and_shrinks_back():
    large = load_config({"workers": {"count": 16}})
    assert large.replay.capacity == 16 * 1024 * 128
    assert load_config(large, {"workers.count": 2}).replay.capacity == 1_000_000


def test_capacity_is_rounded_up_to_chunks_and_shared_out():
    assert load_config(SMALL, ["replay.capacity=129"]).slots == (3, 2)


def test_a_sequences_period_follows_its_length_unless_set():
    config = load_config(SMALL, ["replay.sequence.length=8"])
    assert load_config(config, ["replay.sequence.length=4"]).replay.sequence.period == 4
    assert load_config(config, ["replay.sequence.period=2"]).replay.sequence.period == 2


def test_a_run_that_must_repeat_does_not_choose_its_reset_by_timing():
    lock_step = {"replay.mode": "queue", "workers.max_policy_lag": 0}
    assert job_of(load_config(SMALL)).reset == "auto"
    assert job_of(load_config(SMALL), repeatable=True).reset == "ended"
    assert job_of(load_config(SMALL, lock_step)).reset == "ended"
    assert job_of(load_config(SMALL, lock_step | {"workers.reset": "all"})).reset == "all"


@pytest.mark.parametrize("replay", [True, False])
def test_inline_refuses_what_only_other_processes_would_obey(replay):
    with pytest.raises(ConfigError, match=r"^runtime_env.* backend=inline .* set backend=ray"):
        load_config(SMALL, ["runtime_env.pip=[flax]", "backend=inline"], replay=replay)
    load_config(SMALL, ["runtime_env.pip=[flax]"], replay=replay)
    # A recording that could be scaled resumes only under the same `max_count`.
    load_config(SMALL, ["backend=inline", "runtime_env={}", "workers.max_count=3"], replay=replay)


@pytest.mark.parametrize("id", ["ale/pong", "gymnasium/ALE/Pong-v5"])
def test_an_evaluation_on_atari_has_time_for_a_whole_game(id):
    config = load_config({"env": id}, suites=False)
    assert config.eval.max_steps == 108_000 // 4
    assert load_config(config, ["eval.max_steps=5"], suites=False).eval.max_steps == 5
    assert load_config(config, ["env=cartpole-control"]).eval.max_steps == 10_000


def test_a_gymnasium_class_gets_as_few_lanes_as_a_gymnasium_id():
    class Simulator(pytest.importorskip("gymnasium").Env):
        pass

    assert load_config({"env": Simulator}).workers.envs == 32
    assert load_config({"env": Simulator, "workers.envs": 1024}).workers.envs == 1024
