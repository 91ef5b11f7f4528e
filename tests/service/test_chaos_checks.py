"""Each check of the chaos command passes a sound history, and fails one with that fault planted in it."""

import concurrent.futures
import contextlib
from types import SimpleNamespace

import pytest

import chaos
import chaos_faults
import probe
from chaos_processes import Seen
from chaos_trials import FAILURES, BufferTrial, QueueTrial
from stepstream.config import load_config

CHUNK = 32


@contextlib.contextmanager
def trial_of(kind, *logs):
    """A trial with no service. Each log is a learner's: the (seq, version) of worker 0's chunks."""
    with kind() as trial:
        config = load_config(trial._config(stall_s=6))
        trial.run = SimpleNamespace(config=config, spec=SimpleNamespace(state_period=None))
        oracle = probe.Oracle.of(config)
        trial._learners = [
            SimpleNamespace(
                chunks=[Seen.of(oracle.step_batch(0, *c)._replace(first_state=None)) for c in log]
            )
            for log in logs
        ]
        trial._stop_learners, trial._watching = lambda: None, concurrent.futures.Future()
        trial._watching.set_result(None)
        yield trial


def failures(trial):
    return {name: trial.verdict[name] for name in FAILURES if trial.verdict[name]}


def stats(lost=0, restarts=0, **changes):
    totals = dict.fromkeys(("steps_stored", "steps_in_flight", "steps_sampled", "episodes", "checkpoints"), 9)
    actors = [SimpleNamespace(restarts=restarts)]
    totals |= {"steps_produced": 18 + lost, "steps_lost": lost, "workers": actors, "shards": actors}
    return SimpleNamespace(**totals | changes)


@pytest.mark.parametrize(
    ("second", "found"),
    [
        ([(2, 0), (3, 0)], {}),
        ([(1, 0), (2, 0)], {}),  # the first learner died with it in hand
        ([(0, 0), (2, 0)], {"repeated": CHUNK}),
        ([(1, 1), (2, 1)], {"reused": CHUNK}),
    ],
)
def test_a_repeat_and_a_reused_name_are_found(second, found):
    with trial_of(QueueTrial, [(0, 0), (1, 0)], second) as trial:
        trial.judge()
        assert failures(trial) == found and chaos.is_clean(trial.verdict) == (not found)


@pytest.mark.parametrize(
    ("recorded", "found"),
    [
        ({0: 0, 1: 1, 2: 2}, {}),  # it may have more than the learners were given
        ({0: 0}, {"unrecorded": CHUNK}),
        ({0: 0, 1: 1, 40: 1}, {"repeated": CHUNK, "wrong": CHUNK}),
    ],
)
def test_a_recording_that_lacks_or_repeats_a_chunk_is_found(recorded, found):
    with trial_of(QueueTrial, [(0, 0), (1, 0), (2, 0)]) as trial:
        made = [*trial._learners[0].chunks]
        del trial._learners[0].chunks[2]
        trial._recording = "somewhere"
        trial._recorded = lambda: [made[own]._replace(seq=seq) for seq, own in recorded.items()]
        trial.judge()
        assert failures(trial) == found


def test_a_wrong_step_and_a_fresh_start_with_no_gap_are_found():
    with trial_of(QueueTrial, [(0, 0), (1, 0)]) as trial:
        chunks = trial._learners[0].chunks
        chunks[1] = chunks[1]._replace(digest=chunks[0].digest)
        trial.judge()
        assert failures(trial) == {"wrong": CHUNK}
    with trial_of(QueueTrial, [(0, 0), (1, 0)]) as trial:
        (trial.folder / "fresh 0 1").touch()
        trial.judge()
        assert failures(trial) == {"wrong": 2 * CHUNK}  # and the chunk is not what a fresh start makes


@pytest.mark.parametrize(
    ("counted", "has_learner_died", "error"),
    [(2, False, 0), (1, False, 1), (1, True, 1), (3, False, 1), (3, True, 0)],
)
def test_a_queues_count_must_be_the_gap_or_more_once_a_learner_died(counted, has_learner_died, error):
    with trial_of(QueueTrial, [(0, 0), (3, 0)]) as trial:
        trial._settled, trial._stats = [4], stats(counted * CHUNK, restarts=1)
        trial._count_losses(stats(), has_learner_died)
        assert (trial.verdict["lost"], trial.verdict["miscounted"]) == (2 * CHUNK, error * CHUNK)


@pytest.mark.parametrize(
    ("counted", "deaths", "error"), [(2, 1, 0), (1, 1, 1), (1, 2, 1), (3, 1, 1), (3, 2, 0)]
)
def test_a_buffers_count_must_be_the_gap_or_more_once_a_shard_died_twice(counted, deaths, error, monkeypatch):
    saved = {"workers": [{"chunks": [{"worker": 0, "seq": seq} for seq in (0, 3)]}]}
    monkeypatch.setattr("chaos_trials.read_file", lambda _: saved)
    with trial_of(BufferTrial) as trial:
        trial.run.checkpoint = lambda _: trial.folder / "ckpt-1"
        trial._checkpoints = SimpleNamespace(shard_file=lambda *_: None)
        trial._error, trial._stats = 0, stats(counted * CHUNK, deaths)
        trial._count_losses(stats(), False)
        assert (trial.verdict["lost"], trial.verdict["miscounted"]) == (2 * CHUNK, error * CHUNK)


@pytest.mark.parametrize(
    ("changes", "found"),
    [({}, {}), ({"episodes": 8}, {"totals_fell": 1}), ({"steps_stored": 10}, {"miscounted": 1})],
)
def test_a_total_that_falls_or_does_not_add_up_is_found(changes, found):
    with trial_of(QueueTrial) as trial:
        trial._stats, trial.run.stats = stats(), lambda _: trial._is_over.set() or stats(**changes)
        trial._watch_totals()
        assert failures(trial) == found


def test_a_hang_and_a_trial_that_checked_nothing_fail(monkeypatch):
    monkeypatch.setattr(chaos_faults, "RECOVERY_S", 0)
    with pytest.raises(TimeoutError, match="steps to flow"):
        chaos_faults.wait_for(lambda: False, "steps to flow")
    with trial_of(QueueTrial, []) as trial:
        trial.judge()
        assert not chaos.is_clean(trial.verdict)
