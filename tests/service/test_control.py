"""The plain parts of the supervisor and the coordinator."""

import asyncio
import itertools

import numpy as np
import pytest

from stepstream import ConfigError, ServiceError
from stepstream.config import load_config
from stepstream.control.coordinator import requests
from stepstream.control.coordinator.requests import Forgotten, RequestServer, ScoreRequest, StatsRequest
from stepstream.control.coordinator.weights import WeightStore
from stepstream.control.messages import POLICY, Blob, Failure, WorkerReport
from stepstream.control.plan import Node, Plan
from stepstream.control.supervisor.watchdog import Watchdog
from stepstream.control.supervisor.worker_pool import WorkerPool
from stepstream.rpc.calls import Unavailable
from stepstream.runtime.ray.placement import place
from stepstream_proto.params import encode_params
from stepstream_workers.loop import Timing

SERIALS = itertools.count()


class Actor:
    answers, restarts = True, 0

    def ping(self):
        return self.answers

    def restart(self):
        self.restarts += 1


def pool_of(now=lambda: 0.0, shards=1, **replay):
    config, actor = load_config({"workers": {"count": 1, "max_restarts": 2}, "replay": replay}), Actor()
    watchdog = Watchdog("worker 0", actor, config.workers.stall_s)
    return WorkerPool(config, Plan.of(config, has_replay=bool(shards)), [watchdog], now), actor, watchdog


def report(process=0, phase="compute", phase_s=0, seconds=(), **fields):
    timing = Timing({"compute": 0, "send": 0, "held": 0} | dict(seconds), phase, phase_s)
    fields = {"is_ready": phase != "start"} | fields
    return WorkerReport(0, str(process), next(SERIALS), process, Node("a", "node"), timing, **fields)


def test_a_worker_that_keeps_dying_without_progress_ends_the_service_with_its_error():
    pool, actor, _ = pool_of()
    for process in range(3):
        pool.on_report(report(process, failure=Failure(ServiceError(f"boom {process}"))))
        assert pool.error is None and actor.restarts == process + 1
    pool.on_report(report(3, "start"))
    assert str(pool.error) == "worker 0 died 3 times in a row (workers.max_restarts=2).\nboom 2"


@pytest.mark.parametrize("sign_of_life", [{"progress": 1}, {"phase": "held"}])
def test_deaths_with_progress_or_idleness_between_are_never_too_many(sign_of_life):
    pool, _, _ = pool_of()
    for process in range(10):
        pool.on_report(report(process))
        pool.on_report(report(process, **sign_of_life))
        pool.on_report(report(max(0, process - 1)))  # a late report of the process before
    assert pool.error is None
    assert pool.stats()[0].restarts == 9


@pytest.mark.parametrize(
    ("shards", "phase", "phase_s", "restarts"),
    [
        (1, "compute", 599, 0),
        (1, "compute", 601, 1),
        (1, "send", 900, 0),
        (1, "held", 900, 0),
        (0, "send", 601, 1),
        (1, "start", 601, 1),
    ],
)
def test_a_worker_stalls_by_one_endless_task_but_not_by_waiting(shards, phase, phase_s, restarts):
    pool, actor, _ = pool_of(shards=shards)
    pool.on_report(report())
    for _ in range(2):
        pool.on_report(report(1, phase, phase_s))
    assert actor.restarts == restarts


def test_a_worker_that_keeps_stalling_ends_the_service_with_where():
    pool, _, _ = pool_of()
    for process in range(4):
        pool.on_report(report(process, "compute", 601, stack="simulator.py:7"))
    assert "stalled for 601 s at simulator.py:7; if a chunk may take that long" in str(pool.error)


def test_time_spent_on_a_recording_counts_for_the_disk():
    config, times = load_config({"workers": 1, "record": "data"}), itertools.count()
    pool = WorkerPool(config, Plan.of(config), [Watchdog("", Actor(), 600)], lambda: next(times) / 10)
    for n in 0, 1:
        pool.on_report(report(0, "record", 900, {"compute": n, "record": 3 * n}))
    assert pool.time_shares() == {"workers": 0.25, "transport": 0, "limiter": 0, "learner": 0, "disk": 0.75}
    assert pool.restarts == 0 and "disk" not in pool_of()[0].time_shares()


def test_a_start_is_said_to_be_compiling_once_every_worker_has_its_device():
    pool, _, _ = pool_of()
    assert pool.start_stage() == "starting: waiting for the processes of 1 worker"
    pool.on_report(report(0, "start", device="cpu"))
    assert pool.start_stage().startswith("compiling")


def test_a_worker_that_is_wrongly_thought_dead_is_restarted():
    pool, actor, _ = pool_of()
    pool.on_report(report(1))
    pool.on_report(report(0))  # the first report of the process before, very late
    for _ in range(20):
        pool.on_report(report(1))
    assert actor.restarts == 0
    pool.on_report(report(1))
    pool.on_report(report(1))
    assert actor.restarts == 1


def test_an_actor_is_restarted_for_silence_but_not_for_being_busy(caplog):
    actor = Actor()
    watchdog = Watchdog("shard 0", actor, 10)
    for _ in range(100):
        watchdog.tick(1)
    assert actor.restarts == 0 and not caplog.text
    watchdog.on_answer()
    actor.answers, times = False, []
    for second in range(1, 200):
        before = actor.restarts
        watchdog.tick(1)
        times += [second] * (actor.restarts - before)
    assert times == [11, 27, 58, 119]  # one that freezes while it restarts is replaced too
    assert "shard 0 has not answered for 5 s" in caplog.text


def test_a_worker_is_gone_only_once_it_was_killed_or_its_node_is_dead():
    pool, actor, watchdog = pool_of()
    pool.on_report(report())
    actor.answers = False
    watchdog.tick(6)
    assert (pool.stats()[0].state, pool.gone(set), pool.gone(lambda: {"a"})) == ("silent", (), (0,))
    assert (pool.stats()[0].state, pool.stats()[0].node) == ("waiting", "")  # not silent on a dead address
    watchdog.tick(600)
    assert pool.gone(set) == (0,)


def test_an_error_at_the_start_a_refusal_or_the_same_one_twice_is_final():
    for phase, error in ("start", ServiceError("early")), ("compute", ConfigError("refused")):
        pool, _, _ = pool_of()
        pool.on_report(report(0, phase, failure=Failure(error)))
        assert pool.error is error
    pool, _, _ = pool_of()
    for process, expected in enumerate(("None", "late")):
        pool.on_report(report(process, progress=1, failure=Failure(ServiceError("late"))))
        assert str(pool.error) == expected


def test_an_error_that_may_pass_is_final_only_when_the_restarts_are_used_up():
    pool, _, _ = pool_of(shards=0)
    error = OSError("the store is busy")
    for process in range(3):
        pool.on_report(report(process, "start", failure=Failure(error, is_transient=True)))
        assert pool.error is None
    pool.on_report(report(3, "start"))
    assert pool.error is error


@pytest.mark.parametrize(
    ("phase", "replay", "cause"),
    [
        ("compute", {}, "workers"),
        ("send", {}, "transport"),
        ("held", {"samples_per_insert": 4}, "limiter"),
        ("held", {"mode": "queue"}, "learner"),
    ],
)
def test_the_bottleneck_is_what_the_last_seconds_went_on(phase, replay, cause):
    now = [0.0]
    pool, _, _ = pool_of(lambda: now[0], **replay)
    long_ago = "send" if phase == "compute" else "compute"
    for second in range(110):
        now[0] = second
        pool.on_report(report(seconds={long_ago: min(second, 100), phase: max(0, second - 100)}))
    assert pool.time_shares()[cause] == 1


def test_a_repeated_publish_is_one_version_even_across_a_restart():
    weights = encode_params({"w": np.zeros(3)})
    store, restarted = WeightStore(), WeightStore()
    store.offer(POLICY, Blob(0, weights))
    assert [store.publish(POLICY, weights, token, 0) for token in "aab"] == [1, 1, 2]
    assert restarted.wanted({POLICY: 2}) == (POLICY,) and not restarted.caught_up
    restarted.offer(POLICY, store.blobs[POLICY])
    assert restarted.caught_up
    assert restarted.publish(POLICY, weights, "b", 1) == 2
    assert restarted.publish(POLICY, weights, "c", 5) == 6


@pytest.fixture
def table(monkeypatch):
    """Calls a RequestServer that never waits."""
    monkeypatch.setattr(requests, "SLICE_S", 0)
    server = RequestServer()
    return lambda method, *args: asyncio.run(getattr(server, method)(*args))


def test_a_request_waits_until_it_is_answered_and_each_taker_gets_another(table):
    first, second, other = ScoreRequest(None), ScoreRequest(None), StatsRequest()
    assert [table("ask", each) for each in (first, second, first, other)] == [None] * 4
    taken = [table("take", ScoreRequest, 0, 1)[0].token for _ in range(3)]
    assert taken == [first.token, second.token, first.token]
    table("answer", [first.token], 7)
    table("answer", [second.token], ValueError("no"))
    assert table("result", first.token) == table("ask", first) == 7
    with pytest.raises(ValueError, match="no"):
        table("result", second.token)
    assert table("take", ScoreRequest, 0) == [] and table("result", other.token) is None


def test_a_new_coordinator_accepts_no_answer_that_was_begun_for_the_last(table):
    request = StatsRequest()
    with pytest.raises(Forgotten):
        table("result", request.token)
    table("ask", request)
    table("answer", [request.token], "stale")
    assert table("result", request.token) is None
    table("take", StatsRequest, 0)
    assert table("is_taken", request.token)
    table("withdraw", request.token)
    assert not table("is_taken", request.token)


def test_too_many_requests_of_one_kind_hold_up_no_other(table):
    for _ in range(requests.MOST_WAITING):
        table("ask", ScoreRequest(None))
    with pytest.raises(Unavailable):
        table("ask", ScoreRequest(None))
    assert table("ask", StatsRequest()) is None


def test_workers_spread_over_nodes_and_shards_sit_with_theirs():
    where = place({"a": 4, "b": 4}, workers=4, shards=2, eval_workers=1)
    assert where.shards == ["a", "b"]
    assert where.workers == ["a", "b", "a", "b", "a"]
    assert sorted(place({"a": 1, "b": 3}, workers=4, shards=1).workers) == ["a", "b", "b", "b"]
    assert place({"a": 2}, workers=16, shards=3) == (["a"] * 16, ["a"] * 3)
