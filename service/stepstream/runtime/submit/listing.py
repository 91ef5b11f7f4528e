"""The services of a cluster and their jobs, as its dashboard shows them.

A service that runs has a named actor, however it was started. One that `submit` sent also has its name in its
job's metadata, which holds the name before the actor exists, and finds the log after it has gone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stepstream.control.plan import SEPARATOR
from stepstream.errors import ClusterError, ConfigError
from stepstream.runtime.ray.driver import NAMESPACE
from stepstream.runtime.submit.api import JobsClient

if TYPE_CHECKING:
    from ray.job_submission import JobDetails
    from ray.util.state.common import ActorState

NAME_KEY, PYTHON_KEY, GPUS_KEY = "stepstream_name", "stepstream_python", "stepstream_learner_gpus"
"""In a job's metadata. Every job of `submit` has the second."""
_LIVE_ACTORS = "DEPENDENCIES_UNREADY", "PENDING_CREATION", "RESTARTING", "ALIVE"


@dataclass(frozen=True)
class ListedService:
    """A service, or a job of `submit` that has none, which goes by its id."""

    name: str
    state: str
    """pending, starting or running; then succeeded, failed or stopped."""
    job: JobDetails | None = None
    """Its job, unless it was started outside a job."""
    is_serving: bool = False
    """Whether it has shards, and so answers commands."""

    @property
    def job_id(self) -> str | None:
        return self.job.submission_id if self.job else None

    @property
    def metadata(self) -> dict[str, str]:
        """Its job's, which has PYTHON_KEY if `submit` sent it."""
        return (self.job and self.job.metadata) or {}

    @property
    def has_ended(self) -> bool:
        return self.state not in ("pending", "starting", "running")


def list_services(jobs: JobsClient) -> list[ListedService]:
    """Those that have not ended come first, and then the newest."""
    return match(jobs.live("actors", *_LIVE_ACTORS, ray_namespace=NAMESPACE), jobs.all())


def match(actors: Sequence[ActorState], jobs: Sequence[JobDetails]) -> list[ListedService]:
    """Pairs stepstream's live actors with the cluster's jobs."""
    jobs = sorted((job for job in jobs if job.submission_id), key=lambda job: -(job.start_time or 0))
    live = [job for job in jobs if not job.status.is_terminal()]
    by_driver, by_name = {job.job_id: job for job in live}, {_name_of(job): job for job in live}
    with_shards = {a.name.partition(SEPARATOR)[0] for a in actors if a.name and SEPARATOR in a.name}
    listed = []
    for name, driver in sorted(
        {a.name: a.job_id for a in actors if a.name and SEPARATOR not in a.name}.items()
    ):
        job, is_serving = by_driver.get(driver) or by_name.get(name), name in with_shards
        listed.append(ListedService(name, "running" if is_serving else "starting", job, is_serving))
    paired = {each.job_id for each in listed}
    for job in jobs:
        if job.submission_id and job.submission_id not in paired and PYTHON_KEY in (job.metadata or {}):
            state = job.status.value.lower()
            state = "starting" if state == "running" and _name_of(job) else state
            listed.append(ListedService(_name_of(job) or job.submission_id, state, job))
    return sorted(listed, key=lambda each: each.has_ended)


def refuse_name_in_use(jobs: JobsClient, name: str | None) -> None:
    """Raises ConfigError if a service or a job has the name."""
    if name is None:
        return
    try:
        listed = list_services(jobs)
    except ClusterError:  # A proxy may pass only the Jobs API. The job itself still refuses another's name.
        listed = match([], jobs.all())
    for each in listed:
        if each.name == name and not each.has_ended:
            by = f" by the job {each.job_id}" if each.job_id else ""
            raise ConfigError(
                f"name={name} is in use on this cluster{by}; choose another, "
                "or end that one with `stepstream stop`"
            )


def _name_of(job: JobDetails) -> str | None:
    return (job.metadata or {}).get(NAME_KEY)
