import gc
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from stepstream.client.prefetch import Fetcher, Stream
from stepstream.support.waiting import Deadline


def stream_of(fetch, limit, timeout=30, threads=1):
    fetcher = Fetcher(fetch, lambda: limit, threads)
    return Stream(fetcher.take, lambda: nullcontext(Deadline(timeout, "a batch")), fetcher.stop)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("limit", [1, 2, 7, 64])
def test_batches_come_in_order_and_no_more_than_the_limit_are_drawn_ahead(limit, threads):
    ends = [0]

    def fetch(first, count, deadline):
        ends.append(first + count)
        time.sleep(0.001 * (first % 50 == 0))  # so that a later block is sometimes ready first
        return iter(range(first, first + count))

    for expected, batch in zip(range(1000), stream_of(fetch, limit, threads=threads), strict=False):
        assert batch == expected
        assert max(ends) - batch - 1 <= limit


def test_a_stream_carries_on_after_a_timeout():
    gate, numbers = threading.Semaphore(1), itertools.count()

    def fetch(first, count, deadline):
        while not gate.acquire(timeout=0.01):
            deadline.check()
        return iter([next(numbers)])

    fetcher, timeouts = Fetcher(fetch, lambda: 1), iter([30, 0, 30])
    stream = Stream(fetcher.take, lambda: nullcontext(Deadline(next(timeouts), "a batch")), fetcher.stop)
    assert next(stream) == 0
    with pytest.raises(TimeoutError, match="a batch"):
        next(stream)
    gate.release()
    assert next(stream) == 1


@pytest.mark.parametrize("limit", [1, 16])
def test_threads_that_share_a_stream_get_each_batch_once(limit):
    numbers = itertools.count()

    def fetch(first, count, deadline):
        time.sleep(0.001)  # so that the threads are all waiting
        return iter(list(itertools.islice(numbers, count)))

    stream = stream_of(fetch, limit)
    with ThreadPoolExecutor(4) as pool:
        taken = list(pool.map(lambda _: list(itertools.islice(stream, 50)), range(4)))
    assert sorted(itertools.chain(*taken)) == list(range(200))


def test_a_thread_that_never_pauses_does_not_keep_another_from_a_shared_stream():
    numbers, arrived, is_done = itertools.count(), threading.Event(), threading.Event()

    def refill(deadline):
        time.sleep(0.001)
        return iter([next(numbers)])

    def take_greedily():
        while not is_done.is_set():
            next(stream)
            arrived.set()

    stream = Stream(refill, lambda: nullcontext(Deadline(30, "a batch")))
    with ThreadPoolExecutor(2) as pool:
        greedy = [pool.submit(take_greedily) for _ in range(2)]
        try:
            arrived.wait(30)
            taken = list(itertools.islice(stream, 100))
        finally:
            is_done.set()
    assert [future.result() for future in greedy] == [None, None]
    gaps = sorted(later - earlier for earlier, later in itertools.pairwise(taken))
    assert gaps[90] <= 3  # three threads take turns; a few gaps are longer, where this one was slow to ask


def test_an_error_in_the_thread_reaches_the_learner():
    with pytest.raises(ZeroDivisionError):
        next(stream_of(lambda first, count, deadline: 1 / 0, 2))


def test_a_stream_carries_on_after_one_failed_draw():
    stream = stream_of(lambda first, count, deadline: iter([6 // (first - 1)]), 1)
    assert next(stream) == -6
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert [next(stream), next(stream)] == [6, 3]


def test_a_closed_stream_is_at_its_end():
    stream = stream_of(lambda first, count, deadline: iter(range(count)), 2)
    stream.close()
    assert list(stream) == []


def test_a_dropped_stream_ends_its_thread():
    before = set(threading.enumerate())
    stream = stream_of(lambda first, count, deadline: iter(range(count)), 2)
    (thread,) = set(threading.enumerate()) - before
    del stream
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()
