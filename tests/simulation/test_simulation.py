"""The guarantees hold on every schedule, and the simulation notices when a rule behind them is broken."""

import collections

import pytest

from simulation.machine import simulated
from simulation.schedule import run
from stepstream.datasets.write.recording_sink import RecordingSink
from stepstream.errors import WriteFailed
from stepstream.replay.delivery.buffer import BufferShard
from stepstream.replay.delivery.leases import Leases
from stepstream.replay.delivery.ledger import Account
from stepstream.replay.delivery.queue import QueueShard
from stepstream.replay.delivery.shard import Shard
from stepstream.replay.delivery.writer import ReplayWriter
from stepstream.replay.store.episodes import EpisodeLog


def run_all(seeds, records=False):
    with simulated():
        return sum((run(seed, records=records) for seed in seeds), collections.Counter())


@pytest.mark.parametrize(
    "seeds", [range(1000), pytest.param(range(1000, 4000), marks=pytest.mark.slow)], ids=str
)
def test_the_guarantees_hold_through_crashes_and_delays(seeds):
    seen = run_all(seeds)
    for what in "losses", "resumed", "fresh starts after a gap", "late calls", "checkpoints", "retirements":
        assert seen[what] > len(seeds) / 10, f"too few schedules have {what}"


def forget_the_grant(shard, worker, give_up=Shard.give_up):
    if worker in shard.absent:
        shard.accounts[worker].granted = -1
    return give_up(shard, worker)


def forget_the_cursor(log, cursor, since=EpisodeLog.since):
    return since(log, cursor._replace(heads=()))


MUTATIONS = {
    "granted seqs are not skipped": (Shard, "give_up", forget_the_grant, "reused|no gap before"),
    "acknowledgements need no witness": (QueueShard, "_is_safe", lambda *_: True, "} came out again"),
    "a new shard ignores the totals": (Account, "catch_up", lambda *_: None, "fell"),
    "a buffer counts no loss": (BufferShard, "_missing", lambda *_: 0, "lost .* not 0|in no total"),
    "a queue does not wait for learners": (Leases, "all_heard", True, "lost .* not|reused|no gap before"),
    "episodes are read by position": (EpisodeLog, "since", forget_the_cursor, "episode .* came out again"),
    "a worker never rejoins": (ReplayWriter, "_lose_touch", lambda *_: None, "no progress"),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_broken_rule_is_noticed(name, monkeypatch):
    *mutation, message = MUTATIONS[name]
    monkeypatch.setattr(*mutation)
    with pytest.raises(AssertionError, match=message):
        run_all(range(1000))


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 700), marks=[pytest.mark.slow, pytest.mark.long])], ids=str
)
def test_a_recording_has_each_chunk_that_replay_had_once_and_marks_each_gap(seeds):
    seen = run_all(seeds, records=True)
    for what in "gaps in a recording", "resumed":
        assert seen[what] > len(seeds) / 10, f"too few schedules have {what}"


@pytest.mark.parametrize(
    ("mutation", "message"),
    [
        ((ReplayWriter, "delivered", property(lambda writer: writer.produced)), "perhaps twice"),
        pytest.param(
            (RecordingSink, "_check_owner", lambda _: None),
            "File exists|No such file|the recording",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["undelivered chunks are committed", "a superseded process goes on recording"],
)
def test_a_broken_rule_of_recording_is_noticed(mutation, message, monkeypatch):
    monkeypatch.setattr(*mutation)
    with pytest.raises((AssertionError, WriteFailed), match=message):
        run_all(range(700), records=True)
