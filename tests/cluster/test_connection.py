"""A process's one connection to Ray, and a job's log over a connection that breaks."""

import contextlib
from types import SimpleNamespace

import pytest

from stepstream import ClusterError
from stepstream.runtime.ray import open_cluster
from stepstream.runtime.ray.discovery import find_coordinator
from stepstream.runtime.submit.api import JobsClient


def test_a_connection_outlasts_all_but_its_last_holder_and_refuses_a_second_head(cluster):
    port = int(cluster.address.rpartition(":")[2])
    holders = cluster.holders
    for address in (None, "auto", "local", cluster.address, f"localhost:{port}"):
        with open_cluster(address) as again:
            assert again is cluster
    for address, message in [(f"127.0.0.1:{port - 1}", "Ray allows only one"), ("head", "not a Ray address")]:
        with pytest.raises(ClusterError, match=message):
            open_cluster(address)
    with pytest.raises(TimeoutError, match=f"at {cluster.address} runs"), contextlib.ExitStack() as opened:
        find_coordinator("absent", None, 0.2, opened)
    assert cluster.alive() and cluster.holders == holders


def test_a_log_is_written_once_across_a_broken_connection(monkeypatch):
    from ray.job_submission import JobStatus

    connections = [["one\n", "tw"], ["one\ntwo\n", "three\n"]]

    async def tail_job_logs(job):
        for text in connections.pop(0):
            yield text
        if connections:
            raise ConnectionResetError

    def get_job_info(job):
        return SimpleNamespace(status=JobStatus.RUNNING if connections else JobStatus.SUCCEEDED)

    client = SimpleNamespace(tail_job_logs=tail_job_logs, get_job_info=get_job_info)
    monkeypatch.setattr(JobsClient, "__init__", lambda jobs, _: setattr(jobs, "_client", client))
    written = []
    assert JobsClient(None).follow("job", written.append, pytest.fail).status == "SUCCEEDED"
    assert written == ["one\n", "tw", "o\n", "three\n"]
