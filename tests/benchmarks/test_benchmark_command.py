"""`python -m benchmarks`, for real but small. No figure is held against a speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def quick_run(module, folder, *arguments):
    """The report that it saved, and what it printed."""
    command = [sys.executable, "-m", module, "--quick", "--json", folder / "run.json", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "run.json").read_text()), done.stdout


@pytest.mark.slow
@pytest.mark.long
def test_a_quick_run_saves_the_rows_that_were_picked(tmp_path):
    picked = ["alone.S", "stored.S.of-alone", "bytes.S", "sampled.S.prioritized", "weights.delay"]
    report, printed = quick_run("benchmarks", tmp_path, "--only", *picked)
    rows = report["rows"]
    assert (report["format"], report["quick"], list(rows)) == (1, True, picked)
    for name, row in rows.items():
        assert row["value"] > 0
        assert row["verdict"] == ""
        assert name in printed
    low, high = rows["alone.S"]["spread"]
    assert low <= rows["alone.S"]["value"] <= high
    assert rows["bytes.S"]["target"] == ["≤", 40]
    assert 16 < rows["bytes.S"]["value"] < 64  # more than a frame, and less than a stack


@pytest.mark.slow
@pytest.mark.long
def test_a_quick_run_of_the_sampling_benchmark_measures_each_kind_of_row(tmp_path):
    picked = ["catch.ray.1-of-socket", "prioritized.collecting-of-idle", "wide.memory"]
    rows = quick_run("benchmarks.sampling", tmp_path, "--only", *picked)[0]["rows"]
    assert [name for name, row in rows.items() if row["value"] > 0] == picked


@pytest.mark.slow
@pytest.mark.long
def test_a_quick_run_of_the_data_benchmark_reads_and_draws_goals(tmp_path):
    picked = ["first", "goals.dataset.short"]
    rows = quick_run("benchmarks.data", tmp_path, "--only", *picked)[0]["rows"]
    assert [name for name, row in rows.items() if row["value"] > 0] == picked


@pytest.mark.slow
def test_a_quick_run_of_the_coordinators_benchmark_ends_with_both_rows(tmp_path):
    rows = quick_run("benchmarks.coordinator", tmp_path)[0]["rows"]
    assert list(rows) == ["direct.2-nodes.8-workers", "relayed.2-nodes.8-workers"]
    assert all(row["value"] > 0 for row in rows.values())


@pytest.mark.slow
def test_a_quick_run_of_the_starting_benchmark_times_both_backends(tmp_path):
    rows = quick_run("benchmarks.starting", tmp_path, "--only", "first-batch")[0]["rows"]
    inline, ray, ratio = (rows[f"first-batch.{name}"]["value"] for name in ("inline", "ray", "inline.of-ray"))
    assert ratio == pytest.approx(inline / ray)
