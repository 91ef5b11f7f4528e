"""`check` itself. It runs the checks in order, and stops at a fault that would break the later ones."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax

from stepstream.checking import speed as timing
from stepstream.checking.findings import Fatal, running
from stepstream.checking.fresh_process import FreshProcess
from stepstream.checking.plan import Sizes, memory_faults, plan_memory
from stepstream.checking.probes import play
from stepstream.checking.report import CheckError, Report
from stepstream.checking.tracing import trace_faults
from stepstream.config import Overrides, load_config
from stepstream.runtime.jobs import job_of, worker_variables
from stepstream_workers import device
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.envs import Environment, adapt
from stepstream_workers.envs.build import env_of
from stepstream_workers.envs.hosted import host_of, is_host
from stepstream_workers.loading.ids import describe
from stepstream_workers.loading.job import Job
from stepstream_workers.sources import rules_of


def check(
    config: Any = None,
    overrides: Overrides = None,
    *,
    steps: int | None = None,
    measure: bool = True,
    tune: bool = False,
) -> Report:
    """Looks for faults in an environment and a policy, and works out what a run of them needs.

    Args:
        config: whatever `start` takes; or an environment, or a function that returns one.
        steps: how many to play in each lane. By default, enough to pass the time limit: 256 to 1,024.
        measure: False skips the steps/s, and so the compile of a whole unroll.
        tune: also time other sizes, a compile for each, and suggest `envs` and `unroll`.

    Raises:
        CheckError: a ValueError that lists the errors found. Warnings are only in the report.
    """
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ValueError(f"steps={steps!r} plays nothing; give a whole number, 1 or more")
    if not isinstance(config, type) and (hasattr(config, "reset") or hasattr(config, "step")):
        config = _factory(adapt(config) if is_host(config) else config, "the environment")
    report = Report(load_config({"env": {"id": config}} if callable(config) else config, overrides))
    with device.without_preallocation():
        jax.devices()
    try:
        _run_checks(report, steps, measure or tune, tune)
    except Fatal as fatal:
        report.findings.append(fatal.finding)
        raise CheckError(report) from fatal.__cause__
    if report.errors:
        raise CheckError(report)
    return report


def _run_checks(report: Report, steps: int | None, measure: bool, tune: bool) -> None:
    config, job = report.config, job_of(report.config)
    with running(f"making {describe(job.env)}"):
        env = env_of(job)
        on_host = (host := host_of(env)) is not None and bool(host.sample)
    if not on_host:
        report.findings += trace_faults(env)
    if any(finding.kind == "shape" for finding in report.findings):
        return
    sent, job = job, _with_built(job, env)
    with running(f"the policy {describe(job.policy)}" + (", or env.randomize," if job.randomize else "")):
        rules = rules_of(job)
    report.spec = rules.spec

    with FreshProcess(sent, worker_variables(config)) as worker:
        played = play(rules, steps)
        report.findings += played.findings
        if not report.errors:
            report.findings += worker.faults(played.first_step, config.cluster.start_timeout_s)
    report.steps, report.episodes = played.steps, played.episodes
    with running("the unroll"):
        lane_state_bytes = 0 if on_host else Unroll(dataclasses.replace(job, envs=1)).state_bytes
    weights_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((rules.weights, rules.env_params)))
    on_gpu = jax.default_backend() != "cpu" if config.workers.gpus == "auto" else bool(config.workers.gpus)
    sizes = Sizes(
        rules.spec, lane_state_bytes, weights_bytes, played.episodes / played.steps, on_gpu, on_host
    )
    report.memory = plan_memory(config, sizes)
    report.findings += memory_faults(config, report.memory)

    if measure and not report.errors:
        least_steps_per_s = played.steps / max(played.seconds, 1e-9)
        with running("the unroll"):
            report.speed = timing.measure(
                job, *timing.measurable(sizes, job.envs, job.unroll, least_steps_per_s)
            )
            if tune:
                report.tuning = timing.tune(
                    config, sizes, report.speed, functools.partial(timing.measure, job)
                )


def _with_built(job: Job, env: Environment) -> Job:
    """The job, with `env` as its environment: some suites take many seconds to make one."""
    factory = _factory(env, describe(job.env))
    return dataclasses.replace(job, env=factory, env_kwargs={}, obs_to_array=None, wrappers=())


def _factory(env: Any, name: str) -> Any:
    def factory() -> Any:
        return env

    factory.__qualname__ = name
    return factory
