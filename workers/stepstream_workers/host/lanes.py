"""Makes a worker's environments, and divides them into the groups that take turns."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from stepstream_workers.envs.hosted import SIZE, GymEnv, HostEnv
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.simulators.fields import Fields
from stepstream_workers.simulators.stepping import FirstLane, Several, Simulator, Singles
from stepstream_workers.simulators.vectors import close, made_exact, simulator_for

log = logging.getLogger("stepstream")


def check_lanes(host: HostEnv, job: Job) -> None:
    """Refuses a number of lanes that copies of the environment cannot make up."""
    if job.envs % (size := host.sample.lanes_at_a_time):
        key = "eval.envs" if job.is_eval else "workers.envs"
        fix = (
            f"leave out env.kwargs.{SIZE}" if SIZE in host.kwargs else f"give the factory a parameter {SIZE}"
        )
        raise JobError(
            f"{key}={job.envs} is no multiple of the {size} lanes that {host.name} makes; change it, or "
            f"{fix}, which is then set for you"
        )


def make_groups(
    host: HostEnv, fields: Fields, lanes: int, n_groups: int, opened: contextlib.ExitStack
) -> list[Simulator]:
    """That many simulators, or fewer, which have `lanes` between them. `opened` closes their environments."""
    sample = host.sample
    if sample.why_one_lane and not host.takes(SIZE) and sample.size > 1:
        log.warning(
            "%s, so each lane takes a whole copy of %s, and %d times the work; give the factory a parameter "
            "%s, or return one gymnasium.Env",
            *(sample.why_one_lane, host.name, sample.size, SIZE),
        )
    seen: dict[int, GymEnv] = {}

    def make(size: int) -> GymEnv:
        env = made_exact(host.make(size)) if sample.is_vector else host.make(size)
        if id(env.unwrapped) in seen:
            raise JobError(
                f"{host.name} returned the same object twice, but each lane needs its own; make the "
                "environment inside the factory"
            )
        seen[id(env.unwrapped)] = env.unwrapped
        opened.callback(close, env)
        return env

    units = lanes // sample.lanes_at_a_time
    shares = [units // n_groups + (group < units % n_groups) for group in range(n_groups)]
    return [_simulator(host, make, fields, share * sample.lanes_at_a_time) for share in shares if share]


def _simulator(host: HostEnv, make: Callable[[int], GymEnv], fields: Fields, lanes: int) -> Simulator:
    sample = host.sample
    if not sample.is_vector or sample.why_one_lane:
        envs = [make(1) for _ in range(lanes)]
        return Singles(list(map(FirstLane, envs)) if sample.is_vector else envs, fields)
    size = lanes if host.takes(SIZE) else sample.size
    parts = []
    for _ in range(lanes // size):
        if (env := make(size)).num_envs != size:
            raise JobError(f"{host.name} made {env.num_envs} lanes where {size} were due; heed its {SIZE}")
        parts.append(simulator_for(env, fields))
    return parts[0] if len(parts) == 1 else Several(parts)
