"""`check` itself. It runs the checks in order, and stops at a fault that would break the later ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

from stepstream.checking import speed as timing
from stepstream.checking.findings import Fatal, running
from stepstream.checking.fresh_process import fresh_process
from stepstream.checking.plan import Sizes, memory_faults, plan_memory
from stepstream.checking.probe import probe_of
from stepstream.checking.report import CheckError, Report
from stepstream.checking.tracing import trace_faults
from stepstream.config import Overrides, load_config
from stepstream.config.checks import HOST_ENVS
from stepstream.runtime.jobs import job_of, worker_variables
from stepstream_proto.params import encode_params
from stepstream_workers import device
from stepstream_workers.building import rules_of
from stepstream_workers.envs import adapt
from stepstream_workers.envs.build import env_of
from stepstream_workers.envs.hosted import check_asked_for, host_of, is_host
from stepstream_workers.loading.ids import describe


def check(
    config: Any = None,
    overrides: Overrides = None,
    *,
    steps: int | None = None,
    measure: bool = True,
    tune: bool = False,
) -> Report:
    """Looks for faults in an environment and a policy, and works out what a run of them needs.

    It traces both, and plays 32 lanes (8 of a host environment) until just past the time limit. Unless the
    backend is `inline`, it also sends them to a fresh process, as `start` does, and compares the first step.

    Args:
        config: Whatever `start` takes; or an environment, or a function that returns one. A
            `gymnasium.Env` is planned with 32 lanes.
        overrides: Settings to lay over the config, as for `start`.
        steps: How many to play in each lane. By default, enough to pass the time limit: 256 to 1,024.
        measure: False skips the steps/s, and so the compile of a whole unroll.
        tune: Also time other sizes, at a compile for each, and suggest `workers.envs` and `workers.unroll`.
            It prefers the fewest lanes that are within 10% of the fastest.

    Returns:
        The warnings, the shapes that a learner gets, the memory plan and the speed. `print` shows them all.

    Raises:
        CheckError: A ValueError that lists the errors found.

    Example:
        ```python
        report = stepstream.check("config.yaml", measure=False)
        assert not report.warnings
        ```
    """
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ValueError(f"steps={steps!r} plays nothing; give a whole number, 1 or more")
    if is_host(config):
        config = {"env": {"id": _factory(adapt(config))}, "workers": {"envs": HOST_ENVS}}
    elif not isinstance(config, type) and (hasattr(config, "reset") or hasattr(config, "step")):
        config = _factory(config)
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
        check_asked_for(env, job)
    if not on_host:
        report.findings += trace_faults(env)
    if any(finding.kind == "shape" for finding in report.findings):
        return
    with running(f"the policy {describe(job.policy)}" + (", or env.randomize," if job.randomize else "")):
        rules = rules_of(job, env)
    report.spec = rules.spec
    if job.eval_env:
        scored = job.for_evaluation(config.eval.envs)
        with running("eval.env"):
            weights = encode_params(rules.weights).tobytes()
            rules_of(scored, env_of(scored)).read_weights(weights, "the weights under env and under eval.env")

    is_sent = config.backend != "inline"
    with fresh_process(job, worker_variables(config)) if is_sent else contextlib.nullcontext() as compare:
        with probe_of(job, env) as probe:
            report.findings += probe.play(steps)
        if compare and not report.errors:
            report.findings += compare(probe.first_values, config.cluster.start_timeout_s)
    report.steps, report.episodes = probe.steps, probe.episodes
    lane_state_bytes = probe.source.state_bytes // probe.source.spec.envs
    weights_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((rules.weights, rules.env_params)))
    on_gpu = jax.default_backend() != "cpu" if config.workers.gpus == "auto" else bool(config.workers.gpus)
    sizes = Sizes(rules.spec, lane_state_bytes, weights_bytes, probe.episodes / probe.steps, on_gpu, on_host)
    report.memory = plan_memory(config, sizes)
    report.findings += memory_faults(config, report.memory)

    if measure and not report.errors:
        time_sizes = functools.partial(timing.measure, job, env)
        with running("the unroll"):
            report.speed = time_sizes(
                *timing.measurable(sizes, job.envs, job.unroll, probe.steps / probe.seconds)
            )
            if tune:
                report.tuning = timing.tune(config, sizes, report.speed, time_sizes)


def _factory(env: object) -> Callable[[], object]:
    def factory() -> object:
        return env

    factory.__qualname__ = "the environment"
    return factory
