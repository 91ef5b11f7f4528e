"""A real service that records, whose workers, shard and driver are killed."""

import contextlib
import json
import os
import signal
import time

import numpy as np
import pytest
from service_rig import config, kill, output_of, python, wait_until

import probe
import stepstream
from goals import check_goals

pytestmark = pytest.mark.slow


def test_a_recording_has_every_chunk_of_a_queue_through_kills(cluster, tmp_path):
    settings = config(
        record=str(tmp_path), dataset={"part_steps": 160}, replay={"mode": "queue", "capacity": 256}
    )
    given = {}
    with stepstream.start(settings) as run:
        batches = run.steps()
        for victim in None, "shards", "workers":
            if victim:
                kill(getattr(run.stats(), victim)[0].pid)
            # Until worker 0 has made more than the queue held, and so has come back.
            stop = max((seq for worker, seq in given if worker == 0), default=0) + 12
            while (0, stop) not in given:
                batch = next(batches)
                given[batch.worker, batch.seq] = batch
                if batch.worker == 0:
                    run.publish(probe.weights(batch.seq + 1))
        assert "time_disk" in run.stats().to_dict()
    data = stepstream.open_dataset(tmp_path)
    data.verify()
    recorded = {(batch.worker, batch.seq): batch for batch in data.steps()}
    for name, batch in given.items():
        probe.assert_same(recorded[name], batch, f"chunk {name}")
    assert data.complete and len({batch.policy_version for batch in given.values()}) > 3
    assert not any(part.gap for part in data.manifest.parts)


def test_a_worker_that_is_killed_while_its_shard_is_slow_repeats_no_chunk(cluster, tmp_path):
    own = {"workers": {"count": 1}, "replay": {"shared_memory": False}, "dataset": {"part_steps": 64}}
    with stepstream.start(config(record=str(tmp_path), **own)) as run:
        run.sample(8)
        before = run.stats()
        os.kill(before.shards[0].pid, signal.SIGSTOP)
        try:
            time.sleep(1)  # the worker records chunks that the shard never gets
            kill(before.workers[0].pid)
        finally:
            os.kill(before.shards[0].pid, signal.SIGCONT)
        wait_until(lambda: run.stats().worker_restarts)
        stored = run.stats().steps_stored
        wait_until(lambda: run.stats().steps_stored > stored + 320)
    data, oracle = stepstream.open_dataset(tmp_path), probe.Oracle.of(run.config)
    assert not any(part.gap for part in data.manifest.parts)
    for seq, batch in enumerate(data.steps()):
        assert batch.seq == seq
        oracle.check(batch)


LEARNER = """
import json, os, sys
import numpy as np, probe, stepstream
settings, out, life = json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3])
with stepstream.start(settings, resume=True) as run:
    rows, first, past_checkpoint = [], run.stats().policy_version, set()
    for count, batch in enumerate(run.batches(64, prefetch=0), 1):
        rows.append(np.concatenate([batch.obs, batch.next_obs, batch.policy_version[:, None]], 1))
        run.publish(probe.weights(first + count + 1000 * life))  # so that the lives' actions differ
        if count == 20:
            run.checkpoint()
        # Workers share the limiter, so one of them could make every chunk since the checkpoint.
        lanes = batch.extras["lane"][batch.policy_version > first + 20]
        past_checkpoint.update(lanes // run.config.workers.envs)
        if count >= 60 and len(past_checkpoint) == run.config.workers.count:
            break
    np.save(out, np.concatenate(rows))
    if life == 0:
        os.kill(os.getpid(), 9)
"""


def rows_of(data):
    return {
        row.tobytes()
        for batch in data.batches(256)
        for row in np.concatenate([batch.obs, batch.next_obs, batch.policy_version[:, None]], 1)
    }


def test_a_killed_and_resumed_job_records_all_that_its_learner_saw_and_feeds_another(cluster, tmp_path):
    folder = tmp_path / "record"
    settings = config(record=str(folder), checkpoint=str(tmp_path / "ckpt"), replay={"samples_per_insert": 2})
    for life, code in enumerate([-9, 0]):
        output_of(python("-c", LEARNER, json.dumps(settings), tmp_path / f"{life}.npy", life), code)
        if code:  # reading a killed job's recording gives all that its learner saw, and commits nothing
            journals, killed = sorted(folder.glob("_journal-*")), rows_of(stepstream.open_dataset(folder))
            assert all(row.tobytes() in killed for row in np.load(tmp_path / "0.npy"))
            assert sorted(folder.glob("_journal-*")) == journals != []
    data = stepstream.open_dataset(folder)
    recorded = rows_of(data)
    assert all(row.tobytes() in recorded for life in range(2) for row in np.load(tmp_path / f"{life}.npy"))
    assert [part.gap.lost for part in data.manifest.parts if part.gap] == [0, 0]

    replay = {"offline": str(folder), "shared_memory": False, "sampler": "prioritized"}
    with stepstream.start(config(replay=replay, workers={"max_policy_lag": 5})) as run:
        wait_until(lambda: run.stats().size == 2 * 6 * 32)
        with contextlib.closing(run.goal_batches(200, gamma=1)) as batches:
            batch = next(batches)
        run.update_priorities(batch.transitions.key, np.ones(200))
        stats, is_live = run.stats(), batch.transitions.policy_version == 0
        live = stepstream.GoalBatch(*probe.tree.map_leaves(lambda leaf: leaf[is_live], batch))
        assert is_live.sum() == 100 and check_goals(probe.Oracle.of(run.config), live, 48).any()
        assert stats.stale_priority_updates == 0 and stats.steps_sampled % 100 == 0
