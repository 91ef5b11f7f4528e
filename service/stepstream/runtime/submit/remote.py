"""Operating a service from a machine that reaches only its cluster's dashboard.

A command runs on the head, as a short job. Where `submit` started the service, that job takes the service's
own runtime environment, so nothing is uploaded or installed, and both run the same copy of stepstream.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from stepstream.config import load_config
from stepstream.runtime.ray.driver import NAMESPACE
from stepstream.runtime.submit import requirements
from stepstream.runtime.submit.api import JobsClient
from stepstream.runtime.submit.inventory import MARK
from stepstream.runtime.submit.job import JobEnvironment, Report, new_job_id, prepare_environment
from stepstream.runtime.submit.listing import GPUS_KEY, PYTHON_KEY, ListedService, list_services
from stepstream.support.waiting import Deadline

_POLL_S = 0.5
_COMMAND_S = 1500
"""Longer than a job may take to start and any command may then wait."""
_LEARNER_END_S = 60
"""Longer than `serve` gives a learner whose service has stopped."""
_JOB_STOP_S = 660
_KILL_ACTOR = f"""import ray, sys
ray.init()
ray.kill(ray.get_actor(*sys.argv[1:]))
print({MARK!r} + "null")"""


def find_service(
    jobs: JobsClient, name: str, timeout: float, accept: Callable[[ListedService], bool]
) -> ListedService:
    """The newest with that name or job id, once it is accepted. Raises TimeoutError, saying what is there."""
    deadline = Deadline(timeout, "")
    while True:
        listed = list_services(jobs)
        found = next((each for each in listed if name in (each.name, each.job_id)), None)
        if found is not None and accept(found):
            return found
        if deadline.left <= 0:
            break
        time.sleep(deadline.slice(_POLL_S))
    if found is None:
        running = ", ".join(repr(each.name) for each in listed if not each.has_ended) or "none"
        why = f"the cluster at {jobs.url} runs {running}"
    elif found.state == "running":
        why = "its job runs, but serves nothing; see `stepstream logs`"
    else:
        state = f"its job has {found.state}" if found.has_ended else f"it is still {found.state}"
        why = f"{state}; see `stepstream logs`"
    raise TimeoutError(f"waited {timeout:g} s for a service named {name!r}; {why}")


def ask_head(
    jobs: JobsClient, service: ListedService, arguments: Sequence[str], wait_s: float, report: Report
) -> Any:
    """`JobEnvironment.ask`, in an environment that suits `service`. `wait_s` adds to its time limit."""
    if service.is_submitted:
        environment = JobEnvironment(service.job.metadata[PYTHON_KEY], service.job.runtime_env)
    else:
        requirements.check_ray(jobs.ray_version)
        environment = prepare_environment(
            jobs, new_job_id("command"), load_config({"workers.gpus": 0}), report
        )
    return environment.ask(jobs, arguments, _COMMAND_S + wait_s)


def end_job(jobs: JobsClient, service: ListedService) -> None:
    """Returns once its job has ended, and so its name is free. One that served gets time to end by itself."""
    job = service.job.submission_id
    if not (service.is_serving and jobs.wait(job, _LEARNER_END_S)):
        jobs.stop(job)
        if GPUS_KEY in service.job.metadata:
            _give_up_waiting_for_gpus(jobs, service)
        if not jobs.wait(job, _JOB_STOP_S):
            raise TimeoutError(f"waited {_JOB_STOP_S} s for Ray to stop the job {job}; see its dashboard")


def _give_up_waiting_for_gpus(jobs: JobsClient, service: ListedService) -> None:
    """Ray hands a stop to the job's own actor, which does not hear it until it is placed. This ends it."""
    for actor in jobs.live("actors", "PENDING_CREATION"):
        if actor.name.endswith(service.job_id) and actor.ray_namespace != NAMESPACE:
            ask_head(jobs, service, ["-c", _KILL_ACTOR, actor.name, actor.ray_namespace], 0, lambda _: None)
