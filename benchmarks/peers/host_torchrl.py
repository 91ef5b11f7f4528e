"""TorchRL: a collector process for each core, writing to a replay buffer in shared memory.

Each has one batched environment, TorchRL's fastest kind, which is a thin shell around Gymnasium's, ALE's or
EnvPool's vector environment. With `compact_obs`, a step stores no next observation.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from ale_py import AtariVectorEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import data
from torchrl.collectors import MultiAsyncCollector
from torchrl.envs import EnvBase

from benchmarks.host.tasks import ATARI, CORES, LANDER
from benchmarks.peers import harness, host_harness
from benchmarks.peers.host_policy import Network
from benchmarks.peers.host_pool import Pool

MODES = {
    "cartpole": [(2048, 16), (8192, 4)],
    "lander": [(64, 32), (128, 16)],
    "pong": [(16, 32), (32, 16)],
}
"""Lanes in a collector, and the steps of each in one write."""
POLL_S = 0.02


class Vector(EnvBase):
    def __init__(self, task: str, lanes: int) -> None:
        super().__init__(batch_size=[lanes])
        torch.set_num_threads(1)
        if task == "cartpole":
            self.vector = Pool(lanes)
        elif task == "lander":
            options = {"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
            self.vector = gymnasium.make_vec(LANDER, lanes, "sync", options, disable_env_checker=True)
        else:  # an ended game is reset below, before it would reset itself
            self.vector = AtariVectorEnv("pong", lanes, num_threads=1, **ATARI)
        space, dtype = self.vector.observation_space, torch.uint8 if task == "pong" else torch.float32
        self.observation_spec = data.Composite(obs=data.Unbounded(space.shape, dtype=dtype), shape=[lanes])
        self.action_spec = data.Categorical(int(self.vector.single_action_space.n), (lanes,))
        self.reward_spec, flag = data.Unbounded((lanes, 1)), data.Categorical(2, (lanes, 1), dtype=torch.bool)
        self.full_done_spec = data.Composite(done=flag, terminated=flag, truncated=flag, shape=[lanes])

    def _set_seed(self, seed: int) -> None:
        self.vector.reset(seed=seed)

    def _reset(self, tensordict: Any, **_: Any) -> Any:
        ended = None if tensordict is None else tensordict.get("_reset", None)
        obs, _ = self.vector.reset(options=None if ended is None else {"reset_mask": ended.numpy()[:, 0]})
        return TensorDict({"obs": torch.from_numpy(obs)}, self.batch_size)

    def _step(self, tensordict: Any) -> Any:
        obs, reward, terminated, truncated, _ = self.vector.step(tensordict["action"].numpy())
        columns = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        columns["reward"] = reward.astype(np.float32)
        result = {name: torch.from_numpy(column[:, None]) for name, column in columns.items()}
        return TensorDict(result | {"obs": torch.from_numpy(obs)}, self.batch_size)


@contextlib.contextmanager
def collecting(task: str, lanes: int, length: int) -> Iterator[host_harness.Wait]:
    storage = data.LazyTensorStorage(host_harness.capacity(task), ndim=2)
    buffer, counted = data.ReplayBuffer(storage=storage, shared=True), 0
    collector = MultiAsyncCollector(
        [functools.partial(Vector, task, lanes)] * CORES,
        TensorDictModule(Network(task), ["obs"], ["action"]),
        frames_per_batch=lanes * length,
        total_frames=-1,
        replay_buffer=buffer,
        extend_buffer=True,
        compact_obs=True,
    )

    def wait() -> int:
        nonlocal counted
        before = counted
        while (counted := int(buffer.write_count)) == before:
            time.sleep(POLL_S)
        return (counted - before) * lanes  # it counts rows, each of one step in every lane

    collector.start()
    try:
        yield wait
    finally:
        collector.async_shutdown()


def main() -> None:
    (task,) = harness.TASKS
    modes = {
        f"{lanes} lanes × {length} steps": functools.partial(collecting, task, lanes, length)
        for lanes, length in MODES[task]
    }
    host_harness.serve(task, modes)


if __name__ == "__main__":
    main()
