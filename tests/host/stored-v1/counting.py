"""The environment of the checkpoint and the dataset that an earlier release stored beside it."""

import gymnasium as gym
import numpy as np


class Counting(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,), np.float32), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), 1.0, self.t == 3, False, {"t": self.t}
