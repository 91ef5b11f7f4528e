"""`python -m benchmarks.host`: its turns, its talk with a peer, and a quick run."""

import sys
from pathlib import Path

import psutil
import pytest
from benchmarks.host.rivals import rival
from benchmarks.host.turns import Side, Turns, take_turns
from benchmarks.timing import wait_until
from test_benchmark_command import quick_run

PEER = """
import contextlib, subprocess, sys
from benchmarks.peers.host_harness import serve
child = subprocess.Popen([sys.executable, "-c", "import threading; threading.Event().wait()"])
modes = {"first": lambda: contextlib.nullcontext(lambda: 100), "second": lambda: 1 / 0}
serve("lander", modes)
"""


def test_a_ratio_is_the_median_of_the_turns_ratios():
    ours, theirs = iter([10, 40, 30]), iter([10, 10, 20])
    sides = Side("ours", lambda _: next(ours), []), Side("theirs", lambda _: next(theirs), [])
    assert take_turns(*sides, Turns(3, 0)) == ("theirs", (30, 10, 40), (10, 10, 20), (1.5, 1, 4))


def test_a_peer_is_suspended_in_our_turn_and_leaves_no_process_when_it_fails(capsys):
    def our_window(_):
        wait_until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in side.processes), "it to stop")
        return 1

    with pytest.raises(RuntimeError, match="ended early"), rival(Path(sys.executable), ["-c", PEER]) as peer:
        side = peer.next_mode()
        match = take_turns(Side("ours", our_window, []), side, Turns(2, 0.01))
        peer.next_mode()
    assert (match.mode, len(side.processes)) == ("first", 2)
    assert match.theirs.low > 0
    assert "ZeroDivisionError" in capsys.readouterr().err
    _, alive = psutil.wait_procs(side.processes, timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.slow
def test_a_quick_run_measures_the_lander_and_passes_over_missing_peers(tmp_path):
    pytest.importorskip("Box2D")
    picked = ["lander.mlp.stored", "lander.random.of-alone", "lander.mlp.of-peers"]
    report, printed = quick_run("benchmarks.host", tmp_path, "--venvs", tmp_path, "--only", *picked)
    stored, of_alone, of_peers = (report["rows"][name] for name in picked)
    assert stored["value"] > 0
    assert of_alone["value"] > 0
    assert of_alone["target"] == ["≥", 0.85]
    assert of_peers["verdict"] == "not measured"
    assert "the random policy against none" in printed
