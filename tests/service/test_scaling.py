"""Adding and retiring workers, and resuming on another number of them, on real Ray."""

import collections
import itertools

import psutil
import pytest
from service_rig import config, is_balanced, kill, wait_until

import probe
import stepstream
from stepstream.client.timeouts import TimeoutExplainer
from stepstream.config.checks import check_scale

CHUNK = 4 * 8


class Reader:
    """Takes a queue's chunks. Each must be exact, and its worker's next."""

    def __init__(self):
        self.heads = collections.Counter()

    def take(self, run, **more):
        """Until each worker `wN` has given that many more."""
        wanted = {int(name[1:]): self.heads[int(name[1:])] + n for name, n in more.items()}
        oracle, steps = probe.Oracle.of(run.config), run.steps(timeout=120)
        while any(self.heads[worker] < head for worker, head in wanted.items()):
            oracle.check(batch := next(steps))
            assert batch.seq == self.heads[batch.worker]
            self.heads[batch.worker] += 1


def workers_in(run, batch):
    oracle = probe.Oracle.of(run.config)
    oracle.check(batch)
    return set(oracle.locate(batch.key)[0].tolist())


@pytest.mark.parametrize(
    ("workers", "replay", "message"),
    [
        (5, {}, r"workers=5 is more than workers\.max_count=4"),
        (1, {"shards": 2}, r"fewer than replay\.shards=2"),
        (1, {"capacity": 256, "min_size": 200}, r"only 128 steps, and replay\.min_size=200"),
    ],
)
def test_a_count_that_cannot_work_is_refused(workers, replay, message):
    settings = stepstream.load_config(config(workers={"max_count": 4}, replay=replay))
    check_scale(settings, 2)
    with pytest.raises(ValueError, match=message):
        check_scale(settings, workers)


def test_max_count_may_not_be_below_count():
    with pytest.raises(stepstream.ConfigError, match=r"max_count=1 is below workers\.count=2"):
        stepstream.load_config({"workers": {"max_count": 1}})


def test_a_wait_is_blamed_on_what_the_statistics_show_and_never_on_a_guess():
    def too_busy(deadline):
        raise TimeoutError

    explainer = TimeoutExplainer(stepstream.load_config(), lambda: None, too_busy)
    with (
        pytest.raises(TimeoutError, match="it is busy") as caught,
        explainer.waiting(0, "a batch") as deadline,
    ):
        deadline.check()
    assert "node" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_queue_loses_and_repeats_nothing_though_a_retired_workers_shard_dies(cluster, shared_memory):
    replay = {"mode": "queue", "capacity": 4 * CHUNK, "shared_memory": shared_memory}
    with stepstream.start(config(workers={"count": 1, "max_count": 2}, replay=replay)) as run:
        (reader := Reader()).take(run, w0=2)
        run.publish(probe.weights(1))
        run.scale(workers=2)
        reader.take(run, w0=2, w1=2)
        stats = wait_until(lambda: (stats := run.stats()).size >= 7 * CHUNK and stats)
        assert (stats.live_workers, stats.capacity) == (2, 8 * CHUNK)

        run.publish(probe.weights(2))
        stats = run.stats()
        assert stats.policy_lag == 2 - min(worker.policy_version for worker in stats.workers)
        wait_until(lambda: run.stats().newest_step_age_s > 1)

        run.scale(workers=1)
        wait_until(lambda: not psutil.pid_exists(stats.workers[1].pid))
        kill(stats.shards[0].pid)
        reader.take(run, w0=6, w1=3)  # what it had queued
        with stepstream.connect(run.name) as other:
            other.scale(workers=2)
        reader.take(run, w1=6)
        stats = run.stats()
        assert is_balanced(stats) and (stats.steps_lost, stats.worker_restarts) == (0, 0)

        run.rollouts()
        with pytest.raises(ValueError, match="rollouts, whose shape is fixed at 2 workers"):
            run.scale(workers=1)


@pytest.mark.slow
def test_a_buffer_follows_its_workers_and_records_them_all(cluster, tmp_path):
    replay = {"capacity": 8 * CHUNK, "shards": 2, "sampler": "prioritized", "samples_per_insert": 8}
    settings = config(workers={"max_count": 4}, replay=replay, record=str(tmp_path), eval={"workers": 1})
    with stepstream.start(settings) as run:
        batches = run.batches(64, timeout=120, prefetch=0)
        run.scale(workers=3)
        wait_until(lambda: workers_in(run, next(batches)) == {0, 1, 2})
        run.scale(workers=2)
        # Replay may be full while the retired worker's chunks still stand in for another's.
        wait_until(lambda: workers_in(run, run.sample(1024)) == {0, 1} and run.stats().size == 8 * CHUNK)
        assert workers_in(run, run.sample(256)) == {0, 1}
        stats = run.stats()
        assert (stats.capacity, stats.steps_lost, stats.workers_wanted) == (8 * CHUNK, 0, 2)
        assert [worker.index for worker in (*stats.workers, *stats.eval_workers)] == [0, 1, 4]
        assert 0 <= stats.newest_step_age_s < float("inf") and run.evaluate().policy_version == 0
    data, oracle = stepstream.open_dataset(tmp_path), probe.Oracle.of(run.config)
    data.verify()
    recorded = list(data.steps())
    for batch in recorded:
        oracle.check(batch)
    assert {batch.worker for batch in recorded} == {0, 1, 2} and len(data) >= stats.steps_stored


@pytest.mark.slow
def test_a_checkpoint_resumes_on_fewer_workers_and_on_more(cluster, tmp_path):
    reader, replay = Reader(), {"mode": "queue", "capacity": 6 * CHUNK}
    for count, more in (2, {"w0": 2, "w1": 2}), (1, {"w0": 2, "w1": 2}), (3, {"w0": 8, "w1": 5, "w2": 2}):
        settings = config(workers={"count": count}, replay=replay, checkpoint=str(tmp_path))
        with stepstream.start(settings, resume=True) as run:
            reader.take(run, **more)
            if count == 1:  # nor does the shard's death bring back what the absent worker's queue has given
                kill(run.stats().shards[0].pid)
                reader.take(run, w0=8)
            stats = wait_until(lambda: (stats := run.stats()).size >= 5 * CHUNK and stats)
            assert (len(stats.workers), stats.steps_lost) == (count, 0)
            assert stats.checkpoint_age_s > 0


@pytest.mark.slow
def test_rollouts_take_the_workers_that_run(cluster):
    settings = config(workers={"max_policy_lag": 0}, replay={"mode": "queue"})
    with stepstream.start(settings) as run:
        run.scale(workers=1)
        for version, rollout in enumerate(itertools.islice(run.rollouts(), 3), 1):
            probe.Oracle.of(run.config).check(rollout)
            assert rollout.transitions.reward.shape == (8, 4)
            run.publish(probe.weights(version))
