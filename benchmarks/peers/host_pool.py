"""EnvPool's CartPole for the peers of `benchmarks.host`."""

from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from benchmarks.host.tasks import CARTPOLE


class Pool(gymnasium.vector.VectorEnv):
    """A pool on one thread, with the batched spaces and whole resets that a peer expects, and no `info`."""

    def __init__(self, num_envs: int) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(CARTPOLE, num_envs=num_envs, num_threads=1)
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = self.pool.observation_space
        self.single_action_space = self.pool.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        fresh, _ = self.pool.reset(options=options or None)
        if not options:
            self.obs = fresh
            return fresh, {}
        obs = self.obs.copy()
        obs[options["reset_mask"]] = fresh
        return obs, {}

    def step(self, actions: Any) -> Any:
        self.obs, *results, _ = self.pool.step(actions)
        return self.obs, *results, {}
