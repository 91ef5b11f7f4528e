"""What `check` and `envs` print, and whether the plan and the suggestion are true."""

import dataclasses
import json
import subprocess
import sys

import broken_envs
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import stepstream
from stepstream.checking.plan import Sizes, memory_faults, plan_memory
from stepstream.checking.speed import Speed, measurable, tune
from stepstream.cli import COMMANDS
from stepstream.replay.delivery.ledger import Shape
from stepstream.replay.delivery.table import Table
from stepstream.replay.settings import ShardSettings
from stepstream.runtime.jobs import job_of
from stepstream_proto.layout import Layout
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.loading import ids

CONFIG = {
    "env": f"{broken_envs.__file__}:walk",
    "policy": f"{broken_envs.__file__}:nudge",
    "frame_stack": {"n_frames": 3},
    "workers": {"count": 1, "envs": 64, "unroll": 32},
    "replay": {"capacity": 8192},
}


@pytest.fixture(scope="module")
def report():
    return stepstream.check(CONFIG)


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(CONFIG))
    return str(tmp_path / "run.json")


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "")  # so that the command's value is undone
    monkeypatch.delenv("PJRT_NPROC")
    app = typer.Typer()
    for function in COMMANDS:
        app.command()(function)
    return lambda *args: CliRunner().invoke(app, args, catch_exceptions=False)


def test_the_report_has_shapes_memory_and_speed(report):
    text, data = str(report), json.loads(json.dumps(report.to_dict()))
    assert data["shapes"] == {
        "obs": {"shape": [6], "dtype": "float32"},
        "extras.value": {"shape": [], "dtype": "float32"},
        "act": {"shape": [1], "dtype": "float32"},
    }
    assert data["ok"] and data["speed"]["steps_per_s"] > 0 and data["speed"]["envs"] == 64
    for words in ("float32[6]", "bytes in replay", "for 8,192 steps", "device", "object store", "steps/s"):
        assert words in text
    assert text.splitlines()[-1].startswith("OK: 0 errors, 0 warnings in 8,192 steps")


def test_the_plan_is_what_real_chunks_and_a_real_table_take(report):
    unroll = Unroll(job_of(report.config))
    table = Table(ShardSettings.of(report.config, 0), Shape(unroll.spec.to_data(), unroll.state_bytes), None)
    for _ in range(6):
        chunk = unroll.fetch(unroll.dispatch())
        table.insert(chunk)
    assert report.memory.replay == pytest.approx(table.nbytes, rel=0.1)
    assert report.memory.step == pytest.approx(table.nbytes / 8192, rel=0.1)
    assert report.memory.object_store == pytest.approx(chunk.encode().nbytes, rel=0.05)


def sizes_of(report, frame_bytes=8):
    frame = stepstream.ArraySpec((frame_bytes,), np.dtype(np.uint8))
    return Sizes(dataclasses.replace(report.spec, frame=frame), 16, 0, 0.01)


def tuned(report, rate_of, first_envs, **sizes):
    def time_sizes(envs, unroll):
        return Speed(envs, unroll, rate_of(envs), "model")

    return tune(report.config, sizes_of(report, **sizes), time_sizes(first_envs, 32), time_sizes)


@pytest.mark.parametrize("first_envs", [4, 64, 1024, 4096])
def test_tuning_finds_the_fewest_lanes_at_full_speed_and_a_config_that_loads(report, first_envs):
    tuning = tuned(report, lambda envs: 1e4 * min(envs, 1024), first_envs)
    config = stepstream.load_config(CONFIG, tuning.overrides)
    assert config.workers.envs == 1024 and config.workers.unroll in (32, 64)
    assert len(tuning.trials) <= 6


def test_tuning_keeps_the_given_sizes_where_nothing_beats_them(report):
    given = Speed(1024, 100, 2e7, "model")
    tuning = tune(report.config, sizes_of(report), given, lambda *sizes: Speed(*sizes, 1.5e7, "model"))
    assert (tuning.overrides["workers.envs"], tuning.overrides["workers.unroll"]) == (1024, 100)


def test_tuning_keeps_chunks_of_large_frames_small(report):
    overrides = tuned(report, lambda envs: 1e4 * min(envs, 256), 64, frame_bytes=7056).overrides
    assert overrides["workers.envs"] * overrides["workers.unroll"] * 7056 <= 64 << 20


def test_a_chunk_that_is_too_slow_or_too_large_is_measured_smaller(report):
    assert measurable(sizes_of(report), 1024, 128, 1e6) == (1024, 128)
    assert measurable(sizes_of(report), 1024, 128, 3e3) == (1024, 8)
    envs, unroll = measurable(sizes_of(report, frame_bytes=1 << 26), 1 << 16, 128, 1e9)
    assert unroll == 1 and envs < 1 << 16


def test_the_command_fails_on_an_error_and_keeps_json_clean(command, config_file):
    result = command("check", config_file, "--set", "env.kwargs.fault=python if")
    assert result.exit_code == 1 and "1.0 if x > 0" in result.stdout
    assert result.stdout.splitlines()[-1] == "FAILED: 1 error, 0 warnings"

    faults = ["--set", "env.kwargs.fault=prints", "--set", "policy.kwargs.fault=python if"]
    result = command("check", config_file, "--json", *faults)
    data = json.loads(result.stdout)
    assert (result.exit_code, data["ok"], [finding["kind"] for finding in data["findings"]]) == (
        1,
        False,
        ["jit"],
    )
    assert "stepping" in result.stderr


@pytest.mark.slow
def test_the_installed_command_tunes_without_ray(config_file):
    code = (
        "import atexit, sys; from stepstream.cli import main\n"
        "atexit.register(lambda: print('ray' in sys.modules, file=sys.stderr)); main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "check", config_file, "--tune", "--json"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (0, "False"), done.stderr
    tuning = json.loads(done.stdout)["tuning"]
    workers = stepstream.load_config(config_file, tuning["overrides"]).workers
    assert (workers.envs, workers.unroll) in [(trial["envs"], trial["unroll"]) for trial in tuning["trials"]]


def test_envs_lists_what_is_installed_and_how_to_get_the_rest(command, monkeypatch, tmp_path):
    (tmp_path / "broken_suite.py").write_text("raise ImportError('half of it is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        ids, "SUITES", {"absent_suite": "absent_suite:make", "broken_suite": "broken_suite:make"}
    )
    lines = command("envs").stdout.splitlines()
    assert lines[1].split()[:3] == ["cartpole-control", "pendulum-control", "catch-pixels"]
    assert lines[-2] == 'absent_suite: not installed; pip install ".[absent_suite]"'
    assert lines[-1].startswith("broken_suite: cannot be imported")
    assert list(json.loads(command("envs", "built-in", "--json").stdout)) == ["built-in"]
    with pytest.raises(ValueError, match="did you mean 'built-in'"):
        command("envs", "builtin")


@pytest.mark.parametrize(
    ("unroll", "n_frames", "factor"), [(1, 4, 5), (4, 4, 2), (8, 4, None), (1, None, None)]
)
def test_a_short_unroll_under_a_stack_is_warned_of(report, unroll, n_frames, factor):
    config = stepstream.load_config(CONFIG, {"workers.unroll": unroll, "frame_stack.n_frames": n_frames})
    spec = dataclasses.replace(report.spec, n_frames=n_frames)
    plan = plan_memory(config, Sizes(spec, 0, 0, 0))
    warnings = [finding.message for finding in memory_faults(config, plan)]
    assert len(warnings) == bool(factor)
    if factor:
        assert f"takes {factor} times the memory" in warnings[0]
        assert plan.step == pytest.approx(factor * Layout(spec).steps.nbytes, rel=0.05)
