"""Operating a service from a machine that reaches only its cluster's dashboard.

A command runs on the head, as a short job. Where `submit` started the service, that job takes the service's
own runtime environment, so nothing is uploaded or installed, and both run the same copy of stepstream.
"""

from collections.abc import Callable

from stepstream.config import load_config
from stepstream.runtime.ray.driver import NAMESPACE
from stepstream.runtime.submit import requirements
from stepstream.runtime.submit.api import JobsClient
from stepstream.runtime.submit.inventory import MARK
from stepstream.runtime.submit.job import JobEnvironment, Report, prepare_environment
from stepstream.runtime.submit.listing import GPUS_KEY, PYTHON_KEY, ListedService, list_services
from stepstream.support.waiting import polling

COMMAND_S = 1500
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
    for _ in polling(timeout, pause_s=0.5):
        listed = list_services(jobs)
        found = next((each for each in listed if name in (each.name, each.job_id)), None)
        if found is not None and accept(found):
            return found
    if found is None:
        running = ", ".join(repr(each.name) for each in listed if not each.has_ended) or "none"
        why = f"the cluster at {jobs.url} runs {running}"
    elif found.state == "running":
        why = "its job runs, but serves nothing; see `stepstream logs`"
    else:
        state = f"its job has {found.state}" if found.has_ended else f"it is still {found.state}"
        why = f"{state}; see `stepstream logs`"
    raise TimeoutError(f"waited {timeout:g} s for a service named {name!r}; {why}")


def end_job(jobs: JobsClient, service: ListedService, job: str) -> None:
    """Returns once its job has ended, and so its name is free. One that served gets time to end by itself."""
    if service.is_serving and jobs.wait(job, _LEARNER_END_S):
        return
    jobs.stop(job)
    # Ray hands a stop to the job's own actor, which does not hear it while it waits for the learner's GPUs.
    for actor in jobs.live("actors", "PENDING_CREATION") if GPUS_KEY in service.metadata else ():
        if actor.name.endswith(job) and actor.ray_namespace != NAMESPACE:
            kill = ["-c", _KILL_ACTOR, actor.name, actor.ray_namespace]
            environment_of(jobs, service, lambda _: None).ask(jobs, kill, COMMAND_S)
    if not jobs.wait(job, _JOB_STOP_S):
        raise TimeoutError(f"waited {_JOB_STOP_S} s for Ray to stop the job {job}; see its dashboard")


def environment_of(jobs: JobsClient, service: ListedService, report: Report) -> JobEnvironment:
    """An environment for commands about `service`: its own, if `submit` sent it."""
    if service.job and PYTHON_KEY in service.metadata:
        return JobEnvironment(service.metadata[PYTHON_KEY], service.job.runtime_env or {})
    requirements.check_ray(jobs.ray_version)
    return prepare_environment(jobs, load_config({"workers.gpus": 0}), report)
