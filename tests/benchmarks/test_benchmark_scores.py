"""`python -m benchmarks.scores`: what it makes of kept curves, and of examples that it runs."""

import json
import subprocess
import sys

import pytest
from benchmarks.scores import runs


def test_a_row_is_the_mean_of_each_seeds_last_score(tmp_path):
    for seed, last in enumerate([10, 20, 60]):
        (tmp_path / f"dqn.{seed}.csv").write_text(f"updates,steps,return\n0,0,99\n{seed + 1},50,{last}\n")
    command = [sys.executable, "-m", "benchmarks.scores", "--only", "dqn", "--seeds", "3", "--keep", tmp_path]
    command += ["--json", tmp_path / "rows.json", "--plot", tmp_path / "curves.svg"]
    subprocess.run(command, cwd=runs.ROOT, check=True, timeout=120)
    row = json.loads((tmp_path / "rows.json").read_text())["rows"]["dqn"]
    assert (row["value"], row["spread"], row["note"]) == (30, [10, 60], "± 26.5; 2 updates, 50 steps")
    assert ">dqn<" in (tmp_path / "curves.svg").read_text()


def test_a_run_that_breaks_leaves_no_curve(tmp_path, monkeypatch):
    broken = runs.Example("-c \"import sys; open(sys.argv[-1], 'w').write('updates'); sys.exit(1)\"")
    monkeypatch.setitem(runs.EXAMPLES, "broken", broken)
    with pytest.raises(RuntimeError, match="ended with 1"):
        runs.curve("broken", 0, tmp_path)
    assert not list(tmp_path.glob("*.csv"))


@pytest.mark.slow
@pytest.mark.long
def test_the_plain_loop_learns_breakout(tmp_path, monkeypatch):
    short = runs.Example("-m benchmarks.scores.plain_breakout --steps 600000")
    monkeypatch.setitem(runs.EXAMPLES, "short", short)
    first, *_, last = runs.curve("short", 0, tmp_path)
    assert first.score < 1 and last.score > 4 and last.steps == 600_000
