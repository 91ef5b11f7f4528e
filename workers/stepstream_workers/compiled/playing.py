"""The Player of a JAX environment, which draws its states with the environment's `render`."""

from __future__ import annotations

import jax

from stepstream_proto.tree import Tree
from stepstream_workers.compiled.unroll import Unroll
from stepstream_workers.keys import Purpose, lane_keys
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import Job, JobError
from stepstream_workers.player import Player, job_to_play
from stepstream_workers.protocol.environment import Environment
from stepstream_workers.stepping import LaneStep


class JaxPlayer(Player):
    """Plays a job whose environment is `env`. It keeps states, and draws them afterwards."""

    def __init__(self, job: Job, env: Environment) -> None:
        if env.render is None:
            raise JobError(
                f"{ids.describe(job.env)} has no `render`, so there is nothing to draw; give its Environment "
                "one: env._replace(render=...), a function (state, params, config) -> uint8[height, width, 3]"
            )
        self._render, self._config = env.render, env.config
        self.source = source = Unroll(job_to_play(job, 1), env=env, watch=True)
        self._params = source.rules.env_params
        if (randomize := source.rules.randomize) and not job.randomize_on_reset:
            self._params = jax.jit(randomize)(lane_keys(job.seed, 0, 0, 1, Purpose.PARAMS)[0], self._params)

    def _states(self, step: LaneStep) -> tuple[Tree, Tree]:
        watched = step.watched
        return (watched.state, watched.env_params), (watched.next_state, watched.env_params)

    def _draw(self, state: Tree) -> object:
        state, drawn = jax.tree.map(lambda leaf: leaf[0], state)
        return self._render(state, self._params if drawn is None else drawn, self._config)
