"""Faults that overlap, and faults of the supervisor's own duties, on real processes."""

import itertools
import multiprocessing
import random
import signal
import sys

import numpy as np
import pytest
from service_rig import config, freeze, is_balanced, kill, wait_until

import chaos
import chaos_faults
import probe
import stepstream
from cluster.ray_nodes import HEAD, can_make_nodes, finish
from stepstream.checkpoints.folder import Checkpoints
from stepstream.control.service_file import CheckpointWriter

pytestmark = pytest.mark.slow

CHUNK, DEPTH = 32, 4
ONE = {"count": 1}
QUEUE = {"mode": "queue", "capacity": DEPTH * CHUNK}
BUFFER = {"capacity": 1000 * CHUNK, "min_size": 4 * CHUNK, "samples_per_insert": 1}
"""Its worker rests while nothing samples."""


def full(run):
    """The statistics, once the worker has filled the queue."""
    return wait_until(lambda: (stats := run.stats()).size == DEPTH * CHUNK and stats)


def kill_all(stats):
    pids = stats.workers[0].pid, stats.shards[0].pid, stats.coordinator_pid
    for pid in pids:  # so that none outlives another for long enough to tell anyone anything
        freeze(pid)
    kill(*pids)


def assert_no_total_fell(before, after):
    for name in "steps_produced", "steps_stored", "steps_lost", "steps_sampled", "episodes":
        assert getattr(after, name) >= getattr(before, name), name
    assert is_balanced(after)


def test_a_queue_counts_the_gap_when_all_its_actors_die_with_a_learner_and_without(cluster):
    with stepstream.start(config(workers=ONE, replay=QUEUE)) as run:
        oracle = probe.Oracle.of(run.config)
        with stepstream.connect(run.name) as learner:
            assert [batch.seq for batch in itertools.islice(learner.steps(), 30)] == list(range(30))
        last, gap, steps = 29, 0, None
        for _ in "with no learner attached", "with one that has a chunk in hand":
            kill_all(before := full(run))
            steps = steps or run.steps()
            batch = next(steps)
            oracle.restart(0, batch.seq)
            oracle.check(batch)
            assert batch.seq > last + DEPTH - 1  # past every chunk that was made
            gap, last = gap + batch.seq - last - 1, batch.seq
            assert_no_total_fell(before, after := run.stats())
            assert after.steps_lost == gap * CHUNK


def test_a_buffer_whose_actors_all_die_keeps_its_totals_and_gives_no_old_key_to_a_new_step(cluster):
    with stepstream.start(config(workers=ONE, replay=BUFFER | {"sampler": "prioritized"})) as run:
        oracle, old = probe.Oracle.of(run.config), np.concatenate([run.sample(64).key for _ in range(10)])
        kill_all(before := run.stats())
        wait_until(lambda: (stats := run.stats()).shards[0].restarts and stats.size)
        batch, after = run.sample(64), run.stats()
        first = after.steps_lost // CHUNK  # it had no checkpoint, so all before its fresh start is lost
        oracle.restart(0, first)
        oracle.check(batch)
        assert oracle.locate(old)[2].max() // 8 < first <= oracle.locate(batch.key)[2].min() // 8
        assert_no_total_fell(before, after)
        assert after.steps_stored_then_lost >= before.steps_stored
        run.update_priorities(old, np.full(len(old), 1e9))
        assert run.stats().stale_priority_updates == len(old)


def test_a_frozen_shard_is_replaced_and_a_uniform_learner_is_told_meanwhile(cluster, caplog):
    with stepstream.start(config(workers=ONE | {"stall_s": 10}, replay={"capacity": 8 * CHUNK})) as run:
        batches = run.batches(16)
        next(batches)
        frozen = freeze(run.stats().shards[0].pid)
        wait_until(
            lambda: "shard 0 has not answered" in caplog.text
        )  # the worker has filled its ring by then
        run.publish(probe.weights(1))
        wait_until(lambda: (next(batches).policy_version == 1).all())
        assert chaos_faults.is_gone(frozen) and run.stats().shards[0].restarts >= 1
        assert "shard 0 has not answered" in caplog.text


@pytest.mark.parametrize("replay", [QUEUE, BUFFER], ids=["queue", "buffer"])
@pytest.mark.long
def test_close_does_not_wait_for_a_frozen_shard(cluster, replay, tmp_path, caplog):
    saved = {"dir": str(tmp_path)} if replay is BUFFER else {}
    with stepstream.start(config(workers=ONE, replay=replay, checkpoint=saved)) as run:
        next(run.steps() if replay is QUEUE else run.batches(16))
        frozen = freeze(run.stats().shards[0].pid)
    assert "restarting it" not in caplog.text
    assert ("no last checkpoint was saved" in caplog.text) == bool(saved)
    wait_until(lambda: chaos_faults.is_gone(frozen))


def test_a_forked_helper_does_not_keep_the_checkpoint_folder_locked_after_close(cluster, tmp_path):
    with stepstream.start(config(workers=ONE, replay=QUEUE, checkpoint={"dir": str(tmp_path)})):
        helper = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
        helper.start()
    try:
        with Checkpoints(tmp_path).claimed():
            assert helper.is_alive()
    finally:
        helper.kill()
        helper.join()


class TestOneQueueThroughFaults:
    @pytest.fixture(scope="class")
    @staticmethod
    def run(cluster, tmp_path_factory):
        saved = {"dir": str(tmp_path_factory.mktemp("saved")), "every_s": 0.5}
        with stepstream.start(config(workers=ONE | {"stall_s": 6}, replay=QUEUE, checkpoint=saved)) as run:
            yield run

    def assert_carries_on(self, run):
        """With no gap, past all that was queued, and with checkpoints."""
        batches = list(itertools.islice(run.steps(), DEPTH + 2))
        for seq, batch in enumerate(batches, batches[0].seq):
            probe.Oracle.of(run.config).check(batch)
            assert batch.seq == seq
        stats = run.stats()
        assert stats.steps_lost == 0
        wait_until(lambda: run.stats().checkpoints > stats.checkpoints)

    def test_a_restarted_shard_repeats_no_episode(self, run):
        before, first = full(run), run.episodes()
        kill(before.shards[0].pid)
        self.assert_carries_on(run)
        stats, second = full(run), run.episodes()
        returns, _, _ = probe.Oracle.of(run.config).episodes(0, 0, stats.steps_stored // 4)
        np.testing.assert_allclose(np.concatenate([first.returns, second.returns]), returns, atol=1e-4)
        assert (stats.episodes, stats.shards[0].restarts) == (len(returns), 1)

    def test_a_worker_that_freezes_while_it_restarts_is_replaced(self, run):
        known = chaos_faults.actors("worker")
        kill(full(run).workers[0].pid)
        frozen = freeze(wait_until(lambda: chaos_faults.actors("worker") - known).pop().pid)
        self.assert_carries_on(run)
        wait_until(lambda: chaos_faults.is_gone(frozen))

    def test_a_worker_that_is_frozen_while_the_coordinator_restarts_is_replaced(self, run):
        stats = full(run)
        frozen = freeze(stats.workers[0].pid)
        kill(stats.coordinator_pid)
        self.assert_carries_on(run)
        wait_until(lambda: chaos_faults.is_gone(frozen))

    def test_a_frozen_coordinator_is_replaced_and_gets_the_weights_back(self, run):
        version = run.publish(probe.weights(1))
        frozen = freeze(run.stats().coordinator_pid)
        wait_until(lambda: chaos_faults.is_gone(frozen))
        self.assert_carries_on(run)
        assert (run.stats().policy_version, run.params()) == (version, probe.weights(1))

    def test_periodic_checkpoints_go_on_after_an_error_which_is_logged(self, run, monkeypatch, caplog):
        def fail_once(*_):
            monkeypatch.undo()
            raise OSError("the disk is busy")

        monkeypatch.setattr(CheckpointWriter, "_finish", fail_once)
        wait_until(lambda: "the disk is busy; trying again in 0.5 s" in caplog.text)
        self.assert_carries_on(run)


ON_A_NODE = """
import sys
import stepstream
from service_rig import wait_until
from test_faults import CHUNK, DEPTH, QUEUE, assert_no_total_fell, config, full

with stepstream.start(config(workers={"count": 1, "gpus": 1}, replay=QUEUE), address=sys.argv[1]) as run:
    assert [batch.seq for _, batch in zip(range(10), run.steps())] == list(range(10))
    seen = [full(run)]
    print("it runs on", seen[0].workers[0].node, seen[0].shards[0].node, flush=True)
    wait_until(lambda: seen.append(run.stats()) or seen[-1].steps_lost, 240)
    for before, after in zip(seen, seen[1:]):
        assert_no_total_fell(before, after)
    # The learner has one in hand, and a seq is skipped where the worker would start afresh.
    assert (seen[-1].steps_lost, seen[-1].steps_stored_then_lost) == (DEPTH * CHUNK, (DEPTH - 1) * CHUNK)
    wait_until(lambda: run.stats().workers[0].state == "waiting")
"""


@pytest.mark.skipif(not can_make_nodes(), reason="needs the right to make network namespaces, and iproute2")
@pytest.mark.long
def test_a_node_lost_for_good_is_counted_though_its_worker_cannot_return():
    with chaos.nodes_with_stepstream(gpus=[1]) as nodes:
        node, path = nodes.nodes[0], f"{chaos.ROOT}/tests:{chaos.ROOT}/tests/service"
        driver = nodes.head.start(sys.executable, "-c", ON_A_NODE, f"{HEAD}:6379", PYTHONPATH=path)
        lines = list(itertools.takewhile(lambda line: f"on {node.ip} {node.ip}" not in line, driver.stdout))
        node.close()
        code, output = finish(driver)
        assert code == 0, "".join(lines) + output


@pytest.mark.parametrize("name", ["queue-relays", "buffer-calls", "collect"])
def test_the_chaos_command_in_short(cluster, name):
    """The three share the kinds of fault between them."""
    first = ["queue-relays", "buffer-calls", "collect"].index(name)
    verdict = chaos.run_trial(name, chaos_faults.OVERLAPPING[first::3], random.Random(name))
    assert chaos.is_clean(verdict), verdict
