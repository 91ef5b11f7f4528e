"""What every side shares: the tasks, and their policy's weights. Only NumPy is used, for the peers' sake.

The policy draws its action from the logits of two hidden layers of 64. On Pong it reads every fourth row and
column of a stack of 4 frames. It is untrained, so its episodes are about as long as those of random actions.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

CORES = 2
N_FRAMES, SIDE, STRIDE = 4, 84, 4
CARTPOLE, LANDER = "CartPole-v1", "LunarLander-v3"
ATARI = {"repeat_action_probability": 0.25, "reward_clipping": False}
"""Where `ale/pong` differs from ALE's own defaults, which skip 4 frames and make them gray and 84×84."""


class Task(NamedTuple):
    n_inputs: int
    n_actions: int
    capacity: int
    """Steps in replay. Every side stores this many before it is timed."""


TASKS = {
    "cartpole": Task(4, 2, 262_144),
    "lander": Task(8, 4, 32_768),
    "lander-envpool": Task(8, 4, 32_768),
    "pong": Task(N_FRAMES * (SIDE // STRIDE) ** 2, 6, 8192),
}


def layers(task: str) -> list[tuple[Any, Any]]:
    """Each layer's weights `f32[inputs, outputs]` and biases."""
    rng, sizes = np.random.default_rng(0), (TASKS[task].n_inputs, 64, 64, TASKS[task].n_actions)
    return [
        (rng.normal(0, n_in**-0.5, (n_in, n_out)).astype(np.float32), np.zeros(n_out, np.float32))
        for n_in, n_out in itertools.pairwise(sizes)
    ]


def inputs(task: str, obs: Any) -> Any:
    """The network's inputs `[batch, n_inputs]`, from a batch of observations in JAX or PyTorch."""
    return obs if task != "pong" else obs[..., ::STRIDE, ::STRIDE].reshape(len(obs), -1) / 255
