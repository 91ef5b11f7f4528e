"""The choice of a job's ChunkSource. The host's imports Gymnasium, so it is loaded only if needed."""

from __future__ import annotations

from typing import Any

from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs.build import env_of
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.loading.job import Job
from stepstream_workers.rules import Rules
from stepstream_workers.source import Source


def rules_of(job: Job) -> Rules:
    """A job's environment and policy, built, with nothing compiled."""
    env = env_of(job)
    if host_of(env) is None:
        return LaneRules(job, env)
    from stepstream_workers.host.rules import HostRules

    return HostRules(job, env)


def source_of(job: Job, worker: int = 0) -> Source[Any]:
    """The compiled scan for a JAX environment, and a HostSource for one of Gymnasium's kind."""
    env = env_of(job)
    if host_of(env) is None:
        return Unroll(job, worker, env=env)
    from stepstream_workers.host.source import HostSource

    return HostSource(job, worker, env)
