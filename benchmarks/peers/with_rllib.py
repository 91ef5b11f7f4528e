"""RLlib: two env runners on Gymnasium's NumPy CartPole, feeding an EpisodeReplayBuffer in the driver.

Single frames travel, since RLlib stacks them later, in the learner.
"""

from typing import Any

import ray

from benchmarks.peers import harness
from benchmarks.peers.harness import CAPACITY, COLLECT_S, WORKERS
from benchmarks.timing import PATIENCE_S, Rate, rate


@ray.remote
class Runner:
    """Outlives its env runners, so that each mode does not import RLlib again."""

    def configure(self, index: int, envs: int, to_numpy: bool) -> None:
        from ray.rllib.algorithms.dqn import DQNConfig
        from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

        config = DQNConfig().environment("CartPole-v1")
        config.env_runners(
            num_env_runners=WORKERS,
            num_envs_per_env_runner=envs,
            gym_env_vectorize_mode="vector_entry_point",
            episodes_to_numpy=to_numpy,
        )
        self.runner = SingleAgentEnvRunner(config=config, worker_index=index + 1)
        self.steps = max(4096, 32 * envs)

    def sample(self) -> Any:
        return self.runner.sample(num_timesteps=self.steps, random_actions=True)


def collect(runners: list[Any], envs: int, to_numpy: bool) -> Rate:
    configured = [runner.configure.remote(index, envs, to_numpy) for index, runner in enumerate(runners)]
    from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer

    ray.get(configured, timeout=PATIENCE_S)
    buffer = EpisodeReplayBuffer(capacity=CAPACITY["S"])
    asked = [[runner.sample.remote() for runner in runners] for _ in range(2)]

    def work() -> int:
        answers = ray.get(asked.pop(0), timeout=PATIENCE_S)
        asked.append([runner.sample.remote() for runner in runners])
        episodes = [episode for answer in answers for episode in answer]
        steps = sum(map(len, episodes))
        buffer.add(episodes)
        return steps

    return rate(work, 1.5 * COLLECT_S)


if __name__ == "__main__":
    ray.init("local", num_cpus=WORKERS, include_dashboard=False)
    runners = [Runner.remote() for _ in range(WORKERS)]
    for envs, to_numpy in ((64, False), (256, False), (64, True)):
        mode = f"{envs} NumPy envs, episodes as {'arrays' if to_numpy else 'lists'}"
        with harness.attempt("collect", mode) as report:
            report(collect(runners, envs, to_numpy))
