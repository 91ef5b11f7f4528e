"""RLlib: an env runner for each core, feeding an EpisodeReplayBuffer in the driver. They never wait for it.

CartPole is EnvPool's, and Pong is ALE's vector environment.
Either ALE stacks its frames, or, as RLlib's Atari examples do, a connector.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import ray
from ale_py import AtariVectorEnv

from benchmarks.host.tasks import ATARI, CORES, LANDER, N_FRAMES, SIDE, TASKS
from benchmarks.peers import harness, host_harness
from benchmarks.peers.host_pool import Pool
from benchmarks.timing import PATIENCE_S


class Mode(NamedTuple):
    lanes: int
    length: int
    as_arrays: bool
    has_connector: bool = False

    def __str__(self) -> str:
        kind = "arrays" if self.as_arrays else "lists"
        return (
            f"{self.lanes} lanes × {self.length} steps as {kind}"
            + ", stacked by a connector" * self.has_connector
        )


MODES = {
    "cartpole": [Mode(128, 32, as_arrays=False)],
    "lander": [Mode(32, 64, as_arrays=True), Mode(32, 64, as_arrays=False)],
    "pong": [
        Mode(16, 32, as_arrays=False),
        Mode(16, 32, as_arrays=False, has_connector=True),
        Mode(16, 32, as_arrays=True, has_connector=True),
    ],
}
CAPACITY = {"cartpole": 10_000_000, "lander": TASKS["lander"].capacity, "pong": 100_000}
"""The buffer can fail as it evicts an unfinished episode, so it needs room for every game in progress.

With CartPole's short episodes, it is spared evicting at all.
"""


class SingleFrames(gymnasium.vector.VectorObservationWrapper):
    """Frames of (84, 84, 1), as the connector wants them."""

    def __init__(self, num_envs: int) -> None:
        super().__init__(AtariVectorEnv("pong", num_envs, num_threads=1, stack_num=1, **ATARI))
        self.single_observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 1), "uint8")
        self.observation_space = gymnasium.vector.utils.batch_space(self.single_observation_space, num_envs)

    def observations(self, observations: Any) -> Any:
        return observations[:, 0, :, :, None]


@ray.remote
class Runner:
    """Outlives its env runners, so that each mode does not import RLlib again."""

    def configure(self, index: int, task: str, mode: Mode) -> None:
        from ray.rllib.algorithms.dqn import DQNConfig
        from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
        from ray.rllib.core.rl_module.rl_module import RLModuleSpec
        from ray.rllib.core.rl_module.torch import TorchRLModule
        from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

        from benchmarks.peers.host_policy import Network

        class Module(TorchRLModule):
            def setup(self) -> None:
                self.network = Network(task)

            def _forward(self, batch: Any, **_: Any) -> Any:
                obs = batch["obs"].permute(0, 3, 1, 2) if mode.has_connector else batch["obs"]
                return {"actions": self.network(obs)}

        pong = functools.partial(AtariVectorEnv, "pong", num_threads=1, **ATARI)
        vector = Pool if task == "cartpole" else SingleFrames if mode.has_connector else pong
        gymnasium.register("Vector-v0", vector_entry_point=vector)
        config = DQNConfig().rl_module(rl_module_spec=RLModuleSpec(Module))
        if task == "lander":
            config.environment(LANDER, env_config={"disable_env_checker": True})
        else:
            config.environment("Vector-v0")
        config.env_runners(
            num_env_runners=CORES,
            num_envs_per_env_runner=mode.lanes,
            episodes_to_numpy=mode.as_arrays,
            gym_env_vectorize_mode="sync" if task == "lander" else "vector_entry_point",
        )
        if mode.has_connector:
            config.env_runners(
                env_to_module_connector=lambda *_: FrameStackingEnvToModule(num_frames=N_FRAMES),
                episode_lookback_horizon=N_FRAMES,
            )
        self.runner = SingleAgentEnvRunner(config=config, worker_index=index + 1)
        self.steps = mode.lanes * mode.length

    def sample(self) -> Any:
        return self.runner.sample(num_timesteps=self.steps)


@contextlib.contextmanager
def collecting(runners: list[Any], task: str, mode: Mode) -> Iterator[host_harness.Wait]:
    configured = [runner.configure.remote(index, task, mode) for index, runner in enumerate(runners)]
    from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer

    ray.get(configured, timeout=PATIENCE_S)
    buffer = EpisodeReplayBuffer(capacity=CAPACITY[task])
    asked = {runner.sample.remote(): runner for runner in runners * 2}

    def wait() -> int:
        (ready,), _ = ray.wait(list(asked), timeout=PATIENCE_S)
        # A runner's oldest, since the pieces of an episode must be added in order.
        answer = next(each for each, runner in asked.items() if runner is asked[ready])
        runner = asked.pop(answer)
        asked[runner.sample.remote()] = runner
        episodes = ray.get(answer)
        steps = sum(map(len, episodes))
        buffer.add(episodes)
        return steps

    yield wait


def main() -> None:
    (task,) = harness.TASKS
    ray.init("local", num_cpus=CORES, include_dashboard=False)
    runners = [Runner.remote() for _ in range(CORES)]
    modes = {str(mode): functools.partial(collecting, runners, task, mode) for mode in MODES[task]}
    host_harness.serve(task, modes, 20_000 if task == "cartpole" else None)


if __name__ == "__main__":
    main()
