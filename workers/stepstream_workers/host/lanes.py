"""Makes a worker's environments, and divides them into the groups that take turns."""

from __future__ import annotations

import logging
from typing import Any

from stepstream_workers.envs.hosted import SIZE, HostEnv
from stepstream_workers.host.fields import Fields
from stepstream_workers.host.simulators import Several, Simulator, Singles
from stepstream_workers.host.vectors import first_lane, simulator_for
from stepstream_workers.loading.job import Job, JobError

log = logging.getLogger("stepstream")


def check_lanes(host: HostEnv, job: Job) -> None:
    """Refuses a number of lanes that copies of the environment cannot make up."""
    if job.envs % (size := host.sample.lanes_at_a_time):
        key = "eval.envs" if job.is_eval else "workers.envs"
        raise JobError(
            f"{key}={job.envs} is no multiple of the {size} lanes that {host.name} makes; change it, or give "
            f"the factory a parameter {SIZE}, which is then set for you"
        )


def make_groups(host: HostEnv, fields: Fields, lanes: int, n_groups: int) -> list[Simulator]:
    """That many simulators, or fewer, which have `lanes` between them."""
    sample, made = host.sample, _Copies(host)
    if sample.why_one_lane and not host.takes(SIZE) and sample.size > 1:
        log.warning(
            "%s, so each lane takes a whole copy of %s, and %d times the work; give the factory a parameter "
            "%s, or return one gymnasium.Env",
            *(sample.why_one_lane, host.name, sample.size, SIZE),
        )
    units = lanes // sample.lanes_at_a_time
    shares = [units // n_groups + (group < units % n_groups) for group in range(n_groups)]
    return [_simulator(made, fields, share * sample.lanes_at_a_time) for share in shares if share]


class _Copies:
    """Copies of an environment, which must be distinct objects."""

    def __init__(self, host: HostEnv) -> None:
        self.host, self._made = host, dict[int, Any]()

    def make(self, lanes: int) -> Any:
        env = self.host.make(lanes)
        if id(env.unwrapped) in self._made:
            raise JobError(
                f"{self.host.name} returned the same object twice, but each lane needs its own; make the "
                "environment inside the factory"
            )
        self._made[id(env.unwrapped)] = env.unwrapped
        return env


def _simulator(copies: _Copies, fields: Fields, lanes: int) -> Simulator:
    host, sample = copies.host, copies.host.sample
    if not sample.is_vector or sample.why_one_lane:
        envs = [copies.make(1) for _ in range(lanes)]
        return Singles(list(map(first_lane, envs)) if sample.is_vector else envs, fields)
    size = lanes if host.takes(SIZE) else sample.size
    parts = []
    for _ in range(lanes // size):
        if (env := copies.make(size)).num_envs != size:
            raise JobError(f"{host.name} made {env.num_envs} lanes where {size} were due; heed its {SIZE}")
        parts.append(simulator_for(env, fields))
    return parts[0] if len(parts) == 1 else Several(parts)
