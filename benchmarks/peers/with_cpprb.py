"""cpprb, in the learner's process: with whole stacks, with `next_of`, and with `stack_compress` too."""

import cpprb
import numpy as np

from benchmarks.peers import harness
from benchmarks.peers.harness import ALPHA, BATCH, BETA, CAPACITY, PRIORITIES, SAMPLE_S
from benchmarks.timing import Rate, rate

MODES = {
    "whole stacks": {},
    "next_of": {"next_of": "obs"},
    "stack_compress": {"next_of": "obs", "stack_compress": "obs"},
}


def sample(workload: str, prioritized: bool, options: dict[str, str]) -> Rate:
    count = harness.EPISODE_STEPS[workload] if options else 500  # sharing frames takes an episode at a time
    obs, next_obs = harness.stacks(workload, count, axis=-1)
    steps = {
        "obs": obs,
        "next_obs": next_obs,
        "act": np.zeros(count, np.int32),
        "reward": np.ones(count, np.float32),
        "terminated": np.zeros(count, bool),
        "truncated": np.zeros(count, bool),
    }
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype.type} for name, x in steps.items()}
    if options:
        del fields["next_obs"]
    if prioritized:
        buffer = cpprb.PrioritizedReplayBuffer(CAPACITY[workload], fields, alpha=ALPHA, **options)
    else:
        buffer = cpprb.ReplayBuffer(CAPACITY[workload], fields, **options)
    for _ in range(0, CAPACITY[workload], count):
        buffer.add(**steps)
        buffer.on_episode_end()

    def work() -> int:
        if prioritized:
            buffer.update_priorities(buffer.sample(BATCH, beta=BETA)["indexes"], PRIORITIES)
        else:
            buffer.sample(BATCH)
        return BATCH

    return rate(work, SAMPLE_S)


if __name__ == "__main__":
    for task, workload, prioritized in harness.sampling_tasks():
        for mode, options in MODES.items():
            with harness.attempt(task, mode) as report:
                report(sample(workload, prioritized, options))
