"""A queue, on both backends."""

import _thread
import itertools
import json
import threading

import jax
import pytest
from service_rig import config, freeze, is_balanced, kill, output_of, python, slow, slow_on_ray, wait_until

import probe
import stepstream

LEARNER = """
import itertools, json, sys
import probe, stepstream

with stepstream.connect(sys.argv[1]) as run:
    for batch in itertools.islice(run.steps(), 7):
        probe.Oracle.of(run.config).check(batch)
        print(json.dumps([batch.worker, batch.seq]), flush=True)
    assert "jax" not in sys.modules
    if sys.argv[2] == "raise":
        sys.exit(0)
"""


def test_learners_come_and_go_and_every_chunk_comes_out_in_order(cluster):
    with stepstream.start(config(name="a queue/1", replay={"mode": "queue", "capacity": 256})) as run:
        visits = [
            [tuple(json.loads(line)) for line in output_of(python("-c", LEARNER, run.name, how)).splitlines()]
            for how in ("close", "raise")
        ]
        here = [(batch.worker, batch.seq) for batch in itertools.islice(run.steps(), 20)]
        names = visits[0] + visits[1][:-1] + here  # a learner that raises leaves its last unacknowledged
        for worker in (0, 1):
            seqs = [seq for w, seq in names if w == worker]
            assert len(seqs) > 5 and seqs == list(range(len(seqs)))
        assert is_balanced(stats := run.stats()) and stats.size <= 256
        with pytest.raises(ValueError, match=r"sample needs replay\.mode=buffer"):
            run.sample(4)


@pytest.mark.parametrize(
    ("backend", "shared_memory"),
    [("inline", True), slow("ray", True), slow("ray", False)],
    indirect=["backend"],
)
def test_lock_step_is_the_same_bit_for_bit_through_an_interrupt_and_kills(backend, shared_memory):
    replay = {"mode": "queue", "shards": 2, "shared_memory": shared_memory}
    with stepstream.start(config(backend=backend, workers={"max_policy_lag": 0}, replay=replay)) as run:
        oracle, rollouts = probe.Oracle.of(run.config), run.rollouts()
        for version in range(12):
            rollout = next(rollouts)
            oracle.check(rollout)  # which knows every step from the seed alone
            assert (rollout.transitions.policy_version == version).all()
            assert (oracle.locate(rollout.transitions.key)[2][0] == version * 8).all()
            if version == 1:
                threading.Timer(0.3, _thread.interrupt_main).start()
                with pytest.raises(KeyboardInterrupt):
                    next(rollouts)
            stats = run.stats()
            victims = {3: stats.workers[0].pid, 5: stats.shards[1].pid, 9: stats.coordinator_pid}
            if version in victims and backend == "ray":
                kill(victims[version])
            assert run.publish(probe.weights(version + 1)) == version + 1
        if backend == "ray":
            stats = wait_until(lambda: (stats := run.stats()).shards[1].restarts and stats)
            assert [actor.restarts for actor in (*stats.workers, *stats.shards)] == [1, 0, 0, 1]
        assert stats.steps_lost == 0


@pytest.mark.parametrize("shared_memory", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_rank_always_gets_its_own_workers_with_rollouts_built_ahead(cluster, monkeypatch, shared_memory):
    monkeypatch.setattr("stepstream.runtime.ray.backend._BUILD_AHEAD_BYTES", 0)
    replay = {"mode": "queue", "shared_memory": shared_memory}
    with (
        stepstream.start(config(workers={"max_policy_lag": 1}, replay=replay)) as run,
        stepstream.connect(run.name) as other,
    ):
        for shard, message in ((0, 3), "must divide workers.count=2"), ((2, 2), "rank"), (1, "must be"):
            with pytest.raises(ValueError, match=message):
                run.rollouts(shard=shard)
        oracle = probe.Oracle.of(run.config)
        ranks = run.rollouts(shard=(0, 2)), other.rollouts(shard=(1, 2), device=True)
        for seq in range(8):
            first, second = map(next, ranks)
            assert isinstance(second.transitions.reward, jax.Array)
            for rank, rollout in enumerate((first, jax.device_get(second))):
                oracle.check_rollout(rollout, first_lane=rank * oracle.envs)
                workers, _, steps = oracle.locate(rollout.transitions.key)
                assert (workers == rank).all() and (steps[0] == seq * 8).all()
                assert (rollout.transitions.policy_version >= seq - 1).all()
            # Rank 1 never publishes, yet its workers too must wait for these weights, however late they come.
            assert other._backend.queue()._claim(0).version == seq
            run.publish(probe.weights(seq + 1))


@slow_on_ray
def test_a_frozen_worker_is_replaced_and_lock_step_resumes_with_a_publish_owed(backend, tmp_path):
    workers = {"count": 1, "max_policy_lag": 0, "stall_s": 4}
    settings = config(
        backend=backend, workers=workers, replay={"mode": "queue"}, checkpoint={"dir": str(tmp_path)}
    )
    with stepstream.start(settings) as run:
        steps = run.steps()
        assert next(steps).seq == 0
        if backend == "ray":
            freeze(run.stats().workers[0].pid)
        run.publish(probe.weights(1))
        assert next(steps).seq == 1
        assert run.stats().workers[0].restarts >= (backend == "ray")
    with stepstream.start(settings, resume=True) as run:
        probe.Oracle.of(run.config).check(batch := next(run.steps()))
        assert (batch.seq, batch.policy_version) == (2, 1)


@slow_on_ray
def test_a_chunk_in_hand_goes_out_again_unless_the_learner_ends_well(backend, tmp_path):
    settings = config(
        backend=backend, replay={"mode": "queue", "shards": 2}, checkpoint={"dir": str(tmp_path)}
    )
    taken = []

    def take(run, count):
        for batch in itertools.islice(run.steps(), count):
            probe.Oracle.of(run.config).check(batch)
            taken.append((batch.worker, batch.seq))

    with pytest.raises(ZeroDivisionError), stepstream.start(settings) as run:
        take(run, 5)
        taken.pop()
        raise ZeroDivisionError
    for _ in range(2):
        with stepstream.start(settings, resume=True) as run:
            take(run, 7)
    for worker in (0, 1):
        seqs = [seq for w, seq in taken if w == worker]
        assert len(seqs) > 3 and seqs == list(range(len(seqs)))
