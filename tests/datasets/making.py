"""Makes datasets in this process, with the real unroll, writer and ledger but no Ray."""

import copy
import hashlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import probe
from stepstream.config import load_config
from stepstream.datasets.collector import Collector
from stepstream.datasets.ledger import Ledger, survey
from stepstream.datasets.settings import check_built, settings_of
from stepstream.datasets.store import Store
from stepstream.jobs import job_of
from stepstream.redaction import storable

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
    from stepstream_workers.unroll import Unroll

    if repr(job) not in _unrolls:
        _unrolls[repr(job)] = Unroll(job)
        _unrolls[repr(job)].compile()
    unroll = copy.copy(_unrolls[repr(job)])
    unroll.worker, unroll._spare = worker, []
    return unroll


def make(folder, source, chunks, *, resume=False, overrides=None):
    """Collects `chunks` chunks on each worker. An error leaves the folder as a killed job would."""
    config, store = load_config(source, overrides, replay=False), Store(folder)
    job = job_of(config)
    settings, count = settings_of(config, job), config.workers.count
    with store.claimed():
        found = survey(store, settings, chunks, resume=resume)
        store.remove_drafts()
        workers = [Collector(unroll_of(job, w), store, config.dataset.part_steps) for w in range(count)]
        if found:
            ledger = Ledger(store, found.manifest, found.spec, chunks, found.parts)
        else:
            ledger = Ledger.new(
                store, storable(config.to_dict()), settings, workers[0].built(), count, chunks
            )
        check_built(ledger.manifest, workers[0].built(), store.label)
        ledger.save()
        for index, worker in enumerate(workers):
            worker.begin(ledger.plan(index))
            ledger.hear(index, worker.advance(float("inf")))
        ledger.save()
    return folder


def oracle_of(source, **overrides):
    return probe.Oracle.of(load_config(source, overrides, replay=False))


def rows(folder):
    """Every row that a plain reader finds, in a fixed order."""
    tables = [pq.ParquetFile(path).read() for path in Path(folder).rglob("*.parquet")]
    return pa.concat_tables(tables).sort_by([("lane", "ascending"), ("t", "ascending")])


def files(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).iterdir()}


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
