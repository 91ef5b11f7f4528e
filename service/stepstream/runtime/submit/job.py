"""From a config to a running Ray job, and from the job's end to an exit code."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
import secrets
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepstream.config import Config
from stepstream.errors import ClusterError, ConfigError
from stepstream.runtime.ray.runtime_envs import parse_runtime_env
from stepstream.runtime.submit import requirements
from stepstream.runtime.submit.api import JobsClient
from stepstream.runtime.submit.bundle import PACKAGE, write_bundle
from stepstream.runtime.submit.inventory import MARK
from stepstream.runtime.submit.learner import Learner
from stepstream.runtime.submit.listing import GPUS_KEY, NAME_KEY, PYTHON_KEY, refuse_name_in_use
from stepstream.support.units import counted

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

Report = Callable[[str], None]

_JOB_VARIABLE = "STEPSTREAM_SUBMITTED"  # It tells a learner that its folder is a copy, which Ray deletes.
_OWN_PYTHON = {"conda", "container", "image_uri", "py_executable"}
_STOP_WAIT_S = 600  # Until Ray kills a stopped job that has not ended. Its own 3 s would cut a checkpoint.
_ROUNDING = 1e-6  # Of a sum of shares.
_GPU_LIMIT = f"""import json
from stepstream.runtime.ray.autoscaler import gpu_limit
print({MARK!r} + json.dumps(gpu_limit()))"""


@dataclass(frozen=True)
class JobEnvironment:
    """What a job needs in order to import stepstream on a cluster."""

    python: str
    """The command that starts its Python, as shell text."""
    runtime_env: Mapping[str, object]

    def ask(self, jobs: JobsClient, arguments: Sequence[str], timeout_s: float) -> Any:
        """Runs `python ARGUMENTS` as a short job on the head. Returns the JSON that it prints after MARK."""
        return _read_answer(jobs, self.run(jobs, "command", arguments, timeout_s))

    def run(
        self, jobs: JobsClient, kind: str, arguments: Sequence[str], timeout_s: float, fix: str = ""
    ) -> str:
        """Runs `python ARGUMENTS` as a short job, and returns its id once it has ended. Ctrl-C stops it."""
        job = new_job_id(kind)
        jobs.start(job, f"exec {self.python} {shlex.join(arguments)}", self.runtime_env)
        try:
            if not jobs.wait(job, timeout_s):
                raise TimeoutError(
                    f"waited {timeout_s:g} s for the cluster to run a job ({jobs.info(job).message}); "
                    f"see its dashboard{fix}"
                )
        except (KeyboardInterrupt, TimeoutError):
            jobs.stop(job)
            raise
        return job


def new_job_id(name: str | None, suffix: str | None = None) -> str:
    """An id that recalls the service's name, safe in a URL and a file name. It is random by default."""
    words = re.findall(r"[A-Za-z0-9]+", (name or "")[:40])
    return "-".join(["stepstream", *words, suffix or secrets.token_hex(4)])


def submit_job(
    jobs: JobsClient, config: Config, arguments: Sequence[str], report: Report, learner: Learner | None = None
) -> str:
    """Starts `stepstream ARGUMENTS` as a job, with the config after the first of them. Returns its id."""
    requirements.check_ray(jobs.ray_version)
    name = config.name if arguments[0] == "serve" else None
    refuse_name_in_use(jobs, name)
    environment = prepare_environment(jobs, config, report, learner)
    gpus = learner.gpus if learner else 0
    if learner and gpus:
        _check_room(jobs, environment, config, learner, report)
    metadata = {PYTHON_KEY: environment.python} | ({NAME_KEY: name} if name else {})
    metadata |= {GPUS_KEY: f"{gpus:g}"} if gpus else {}
    command = entrypoint(environment.python, arguments, learner)
    job = _next_job_id(jobs, name) if name else new_job_id(config.name)
    refuse_name_in_use(jobs, name)  # One that took it before the id was chosen has another id.
    try:
        jobs.start(job, command, environment.runtime_env, metadata=metadata, entrypoint_num_gpus=gpus or None)
    except ClusterError:
        refuse_name_in_use(jobs, name)
        raise
    return job


def _next_job_id(jobs: JobsClient, name: str) -> str:
    """The id of a name's next job. Two that are submitted at once choose the same, and Ray takes only one."""
    taken = {job.submission_id for job in jobs.all()}
    ids = (
        new_job_id(name, hashlib.sha256(f"{n} {name}".encode()).hexdigest()[:8]) for n in itertools.count()
    )
    return next(id for id in ids if id not in taken)


def prepare_environment(
    jobs: JobsClient, config: Config, report: Report, learner: Learner | None = None
) -> JobEnvironment:
    """Uploads the job's files, and adds to the config's runtime_env what the cluster lacks."""
    runtime_env = parse_runtime_env(config.runtime_env)
    first_job = _take_inventory(jobs, config, learner)
    bundle = (jobs.info(first_job).runtime_env or {})["working_dir"]
    python = "python"  # Where a runtime_env makes an environment, Ray activates it.
    if not _OWN_PYTHON & set(runtime_env):
        inventory = requirements.Inventory(**_read_answer(jobs, first_job))
        if missing := requirements.missing_packages(config, inventory):
            on_cpus = ", or set workers.gpus=0" * all(each.startswith("jax[") for each in missing)
            report(
                f"the cluster lacks {', '.join(missing)}, which Ray installs on each node first. That needs "
                f"a package index and may take minutes; to do without, install it there{on_cpus}"
            )
            runtime_env = requirements.with_packages(runtime_env, missing)
        if not {"pip", "uv"} & set(runtime_env):
            python = shlex.quote(inventory.python)
    if learner and not runtime_env.get("working_dir"):
        runtime_env["working_dir"] = bundle
    else:
        runtime_env["py_modules"] = [*runtime_env.get("py_modules", []), bundle]
    stop_wait = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_S)}
    runtime_env["env_vars"] = stop_wait | runtime_env.get("env_vars", {})
    return JobEnvironment(runtime_env.get("py_executable", python), runtime_env)


def entrypoint(python: str, arguments: Sequence[str], learner: Learner | None) -> str:
    """The job's line of shell, in which every word of the user's is quoted."""
    service = f"{python} -m {PACKAGE} {shlex.join(arguments)}"
    if learner is None:
        return f"exec {service}"
    program, *rest = learner.command
    command = f"{python if learner.runs_python else shlex.quote(program)} {shlex.join(rest)}"
    # Ray shows a job that reserves no GPU all those of the head, which may be the workers'.
    variables = f"{_JOB_VARIABLE}=1 " + ("" if learner.gpus else "CUDA_VISIBLE_DEVICES= ")
    if not learner.runs_python and (path := Path(shlex.split(python)[0])).is_absolute():
        variables += f'PATH={shlex.quote(str(path.parent))}:"$PATH" '  # For `torchrun`, or a shell script.
    return f"{variables}exec {command if learner.starts_service else f'{service} -- {command}'}"


def exit_code(info: JobDetails) -> int:
    """An ended job's exit code, as a shell gives it, or 0 after `ray job stop`. Raises if it has none."""
    if info.status != "FAILED":
        return 0
    if not info.driver_exit_code:
        raise ClusterError(f"the job {info.submission_id} failed: {info.message}")
    return int(info.driver_exit_code if info.driver_exit_code > 0 else 128 - info.driver_exit_code)


def _check_room(
    jobs: JobsClient, environment: JobEnvironment, config: Config, learner: Learner, report: Report
) -> None:
    """Refuses a learner that the cluster can never hold. Ray would keep it pending for 15 minutes."""
    counts = [node.resources_total.get("GPU", 0) for node in jobs.live("nodes", "ALIVE")]
    gpus, most, share = learner.gpus, max(counts, default=0), config.workers.gpus
    for_workers = 0 if isinstance(share, str) or learner.starts_service else share * config.workers.count
    if most >= gpus and sum(counts) >= gpus + for_workers:
        report(f"the job starts once a node has {counted(gpus, 'GPU')} free for the learner")
        return
    limit = environment.ask(jobs, ["-c", _GPU_LIMIT], config.cluster.start_timeout_s)
    if limit is not None and most < gpus and limit - sum(counts) < gpus:
        raise ConfigError(
            f"--learner-gpus={gpus:g} must fit on one node, but the largest has {counted(most, 'GPU')}, "
            "and no autoscaler can add that many; ask for fewer"
        )
    if limit is not None and (total := max(limit, sum(counts))) + _ROUNDING < gpus + for_workers:
        raise ConfigError(
            f"--learner-gpus={gpus:g} and the workers' {counted(for_workers, 'GPU')} are more than the "
            f"cluster's {total:g}; lower it, workers.count or workers.gpus"
        )
    report("the job waits for the autoscaler to add GPUs")


def _take_inventory(jobs: JobsClient, config: Config, learner: Learner | None) -> str:
    """Runs `inventory.py` as a job, and returns its id. That uploads the bundle, as the job's working_dir."""
    # Only for workers that may use a GPU do the GPU nodes matter, and asking them takes seconds.
    arguments = ["-m", f"{PACKAGE}.inventory", *([] if config.workers.gpus == 0 else ["gpus"])]
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(config, Path(folder), learner)  # Not as a zip, which Ray 2.53 cannot upload.
        any_python = JobEnvironment('"$(command -v python3 || echo python)"', {"working_dir": folder})
        return any_python.run(
            jobs, "inventory", arguments, config.cluster.start_timeout_s, ", or raise cluster.start_timeout_s"
        )


def _read_answer(jobs: JobsClient, job: str) -> Any:
    """The JSON that a short job printed after MARK."""
    output = jobs.log(job) or str(jobs.info(job).message)
    for line in output.splitlines():
        if line.startswith(MARK):
            return json.loads(line.removeprefix(MARK))
    raise ClusterError(f"the cluster could not run a Python job:\n{output[-2000:]}")
