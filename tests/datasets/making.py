"""Makes datasets in this process, with the real unroll, writer and planner but no Ray."""

import contextlib
import hashlib
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import probe
from stepstream.config import load_config
from stepstream.datasets.format.manifest import Manifest
from stepstream.datasets.format.store import Store
from stepstream.datasets.write.planner import Planner
from stepstream.datasets.write.resuming import find_resumable, mark_destination
from stepstream.datasets.write.settings import settings_of
from stepstream.datasets.write.worker_side import collecting_sink
from stepstream.runtime.jobs import job_of
from stepstream.support.redaction import storable
from stepstream_proto import tree
from stepstream_workers.loop import Clock, Loop

PLAIN = probe.config(frame_stack={"n_frames": 3}, dataset={"part_steps": 96})
"""2 workers of 4 lanes, in chunks of 8 steps and parts of 3 chunks."""
RICH = probe.config(
    env={"kwargs": {"frames": "masked"}},
    workers={"envs": 3, "unroll": 6},
    replay={"sequence": {"length": 5, "period": 4}},
    dataset={"part_steps": 54},
)
"""A tree of frames with a mask, collected unstacked, with the policy's state at every fourth step."""
ROUND = 2 * 4 * 8
"""PLAIN's steps in a chunk of each worker."""

_unrolls = {}


def unroll_of(job, worker):
    """Compiled once for each job. The worker's number is an argument of the compiled program."""
    from stepstream_workers.compiled.unroll import Unroll

    if job.dealt_weights:  # which its repr leaves out
        return Unroll(job, worker)
    unroll = _unrolls[repr(job)] = Unroll(job, worker, like=_unrolls.get(repr(job)))
    return unroll


def make(folder, source, chunks, *, resume=False, overrides=None):
    """Collects `chunks` chunks on each worker. An error leaves the folder as a killed job would."""
    config, store = load_config(source, overrides, replay=False), Store(folder)
    job = job_of(config)
    settings, count = settings_of(config, job), config.workers.count
    with store.claimed():
        found = find_resumable(store, "collect", settings, resume=resume)
        destination = mark_destination(store, config.dataset.part_steps)
        unrolls, plans = [unroll_of(job, worker) for worker in range(count)], {}
        sinks = [
            collecting_sink(destination, unroll, "cpu", lambda w=unroll.worker: plans[w])
            for unroll in unrolls
        ]
        built = sinks[0].report().built
        if found:
            planner = Planner(store, found.manifest, chunks, found.parts)
        else:
            manifest = Manifest.new("collect", storable(config.to_dict()), settings, built, count, chunks)
            planner = Planner(store, manifest, chunks)
        planner.save()
        for worker, (unroll, sink) in enumerate(zip(unrolls, sinks, strict=True)):
            plans[worker] = planner.assign(worker, built)
            with contextlib.closing(sink):
                Loop(unroll, sink, lambda: None, threading.Event(), Clock()).run()
            planner.record(worker, sink.report())
        planner.save()
        store.remove_drafts()
    return folder


def oracle_of(source, **overrides):
    return probe.Oracle.of(load_config(source, overrides, replay=False))


def rows(folder):
    """Every row that a plain reader finds, in a fixed order."""
    tables = [pq.ParquetFile(path).read() for path in Path(folder).rglob("*.parquet")]
    return pa.concat_tables(tables).sort_by([("lane", "ascending"), ("t", "ascending")])


def files(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).iterdir()}


def joined(batches):
    return tree.map_leaves(lambda *leaves: np.concatenate(leaves), *batches)


def keys(record):
    return np.ascontiguousarray(record.key).view(np.uint64).ravel().tolist()


def counting_episodes(lengths, first=0):
    """Episodes whose observations are (episode, step), and whose rewards are 1."""
    for index, n in enumerate(lengths, first):
        last = np.arange(n) == n - 1
        yield {
            "obs": np.stack([np.full(n + 1, index), np.arange(n + 1)], axis=1).astype(np.float32),
            "act": np.arange(n) % 3,
            "reward": np.ones(n),
            "is_terminated": last & (index % 2 == 0),
            "is_truncated": last & (index % 2 == 1),
        }


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
