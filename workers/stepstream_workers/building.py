"""Builds a job's rules or its ChunkSource. The host's import Gymnasium, so they are loaded only if needed."""

from __future__ import annotations

import dataclasses
from typing import Any

from stepstream_workers.compiled.lane import LaneRules
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs.build import env_of
from stepstream_workers.envs.hosted import host_of
from stepstream_workers.host.own_globals import OwnGlobals
from stepstream_workers.loading.copying import own_copy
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
    watch: bool = False,
) -> Source[Any]:
    """One worker's source: the compiled program for a JAX environment, and a HostSource for a Gymnasium one.

    Args:
        env: the job's environment, if that is built already.
        watch: whether a JAX environment's source keeps each chunk's last step in `watched`.
    """
    with OwnGlobals():  # so that a factory cannot reseed the generators of a learner in this process
        env = env or env_of(job)
        if host_of(env) is None:
            return Unroll(job, worker, env=env, watch=watch)
    from stepstream_workers.host.source import HostSource

    return HostSource(job, worker, env)


def guest_source_of(job: Job, worker: int, first: Source[Any] | None = None) -> Source[Any]:
    """A worker's source in a process that also runs the learner, and perhaps an earlier worker's, `first`.

    Compiled code has no state, so workers share it. Each gets its own copy of what may have some: the kwargs,
    and the policy of a host environment, whose `act` may well load its weights into the learner's model.
    """
    if isinstance(first, Unroll):
        return Unroll(job, worker, like=first)
    kwargs = own_copy((job.env_kwargs, job.wrappers, job.policy_kwargs), "the kwargs or wrappers")
    job = dataclasses.replace(job, env_kwargs=kwargs[0], wrappers=kwargs[1], policy_kwargs=kwargs[2])
    with OwnGlobals():
        env = env_of(job)
    if host_of(env) is not None:
        job = dataclasses.replace(job, policy=own_copy(job.policy, "the policy"))
    return source_of(job, worker, env=env)
