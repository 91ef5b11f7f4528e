"""Builds a job's rules or its ChunkSource. The host's import Gymnasium, so they are loaded only if needed."""

from __future__ import annotations

from typing import Any

from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs.build import env_of
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.host.own_globals import OwnGlobals
from stepstream_workers.loading.job import Job
from stepstream_workers.protocol.environment import Environment
from stepstream_workers.rules import Rules
from stepstream_workers.source import Source


def rules_of(job: Job, env: Environment) -> Rules:
    """The job's policy, built for its environment `env`, with nothing compiled."""
    if host_of(env) is None:
        return LaneRules(job, env)
    from stepstream_workers.host.rules import HostRules

    return HostRules(job, env)


def source_of(
    job: Job,
    worker: int = 0,
    *,
    env: Environment | None = None,
    like: Source[Any] | None = None,
    watch: bool = False,
) -> Source[Any]:
    """One worker's source: the compiled program for a JAX environment, and a HostSource for a Gymnasium one.

    Args:
        env: the job's environment, if that is built already.
        like: another worker's source of the same job. The two share what has been built and compiled.
        watch: whether a JAX environment's source keeps each chunk's last step in `watched`.
    """
    with OwnGlobals():  # so that a factory cannot reseed the generators of a learner in this process
        env = like.rules.env if like else env or env_of(job)
        if host_of(env) is None:
            return Unroll(job, worker, env=env, like=like if isinstance(like, Unroll) else None, watch=watch)
    from stepstream_workers.host.source import HostSource

    return HostSource(job, worker, env)
