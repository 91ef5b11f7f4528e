"""Shows that memory stays flat, and Ray spills nothing, beside learners that pause and dawdle.

    python tests/soak.py --minutes 20

A queue and a rate-limited prioritized buffer run side by side, with every chunk sent through Ray's store.
"""

import argparse
import collections
import operator
import sys
import time

import numpy as np
import psutil

import stepstream

GROWTH_MB = 40
"""Allowed between the second and the last quarter of the run, over all processes. The first warms up."""
COMMON = {"frame_stack.n_frames": 4, "workers.gpus": 0, "replay.shared_memory": False}


def heap_mb():
    """Private memory, by the processes' names. Ray's store is a fixed mapping, watched apart."""
    me, sizes = psutil.Process(), collections.Counter()
    for process in (me, *me.children(recursive=True)):
        info = process.memory_info()
        sizes[process.name().partition(".")[0]] += (info.rss - info.shared) / 1e6
    return sizes


def store_stats():
    import ray
    from ray._private import internal_api

    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats


def soak(seconds, pause_s):
    limited = {"replay.sampler": "prioritized", "replay.samples_per_insert": 0.02}
    with (
        stepstream.start(COMMON | {"replay.mode": "queue"}) as queue,
        stepstream.start(COMMON | limited) as buffer,
    ):
        chunks, batches = queue.steps(), buffer.batches(256)
        readings, began = [], time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds:
            if elapsed // pause_s % 3 != 1:  # the middle third of each cycle is a pause
                next(chunks)
                for _ in range(10):
                    batch = next(batches)
                    buffer.update_priorities(batch.key, batch.obs[:, -1])
                buffer.publish(buffer.params())
            time.sleep(0.5)
            readings.append((elapsed, heap_mb()))
        stats, store = (queue.stats(), buffer.stats()), store_stats()

    def by_quarter(pick):
        return [
            np.median([pick(sizes) for at, sizes in readings if at * 4 // seconds == i]) for i in range(4)
        ]

    quarters = by_quarter(collections.Counter.total)
    steps, wraps = sum(s.steps_stored for s in stats), min(s.steps_stored / s.capacity for s in stats)
    print(f"{seconds / 60:g} minutes, {steps:,} steps, at least {wraps:.0f} wraps of each ring")
    print("private memory by quarter, MB:", *(f"{q:.0f}" for q in quarters))
    for name in readings[-1][1]:
        print(f"  {name}:", *(f"{q:.0f}" for q in by_quarter(operator.itemgetter(name))))
    used_mb, spilled = store.object_store_bytes_used / 1e6, store.spilled_bytes_total
    print(f"Ray's store: {used_mb:.0f} MB in use, {spilled} bytes spilled")
    return quarters[3] - quarters[1] < GROWTH_MB and store.spilled_bytes_total == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    sys.exit(0 if soak(60 * minutes, pause_s=min(60, 5 * minutes)) else "memory grew, or Ray spilled")
