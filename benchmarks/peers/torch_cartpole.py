"""CartPole as one batched TorchRL environment, which is that library's fastest kind."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import CatFrames, EnvBase

from benchmarks.peers.harness import N_FRAMES

GRAVITY, MASS, POLE_MASS, POLE_LENGTH, FORCE, DT = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02


class CartPole(EnvBase):
    def __init__(self, envs: int) -> None:
        super().__init__(batch_size=[envs])
        self.observation_spec = Composite(observation=Unbounded((envs, 4)), shape=[envs])
        self.action_spec, self.reward_spec = Categorical(2, (envs,)), Unbounded((envs, 1))
        flag = Categorical(2, (envs, 1), dtype=torch.bool)
        self.full_done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=[envs])
        self.poles, self.ages = torch.zeros(envs, 4), torch.zeros(envs, 1)

    def _set_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def _reset(self, tensordict: Any, **_: Any) -> Any:
        ended = None if tensordict is None else tensordict.get("_reset", None)
        ended = torch.ones_like(self.ages, dtype=torch.bool) if ended is None else ended
        self.poles = torch.where(ended, torch.empty_like(self.poles).uniform_(-0.05, 0.05), self.poles)
        self.ages = self.ages.masked_fill(ended, 0)
        return TensorDict({"observation": self.poles}, self.batch_size)

    def _step(self, tensordict: Any) -> Any:
        _, x_dot, theta, theta_dot = self.poles.unbind(1)
        sin, cos, lever = theta.sin(), theta.cos(), POLE_MASS * POLE_LENGTH / MASS
        push = (tensordict["action"] - 0.5) * (2 * FORCE / MASS) + lever * theta_dot.square() * sin
        theta_acc = (GRAVITY * sin - cos * push) / (POLE_LENGTH * 4 / 3 - lever * cos.square())
        change = torch.stack([x_dot, push - lever * theta_acc * cos, theta_dot, theta_acc], 1)
        self.poles, self.ages = self.poles.add(change, alpha=DT), self.ages + 1
        terminated = (self.poles[:, 0:1].abs() > 2.4) | (self.poles[:, 2:3].abs() > math.radians(12))
        truncated = self.ages >= 500
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        result = {"observation": self.poles, "reward": torch.ones_like(self.ages)}
        return TensorDict(result | flags, self.batch_size)


def stacked_cartpole(envs: int) -> Any:
    torch.set_num_threads(1)
    return CartPole(envs).append_transform(CatFrames(N_FRAMES, dim=-1, in_keys=["observation"]))
