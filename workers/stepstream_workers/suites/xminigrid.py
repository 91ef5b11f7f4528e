"""XLand-MiniGrid, without its auto-reset wrappers."""

from __future__ import annotations

import jax
import numpy as np
import xminigrid
from xminigrid import wrappers
from xminigrid.environment import Environment as Grid
from xminigrid.environment import EnvParams
from xminigrid.types import TimeStep

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, Observation
from stepstream_proto.spaces import Discrete
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.environment import Environment, find_state
from stepstream_workers.protocol.settings import field_names
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep
from stepstream_workers.suites.arguments import check_name, pop_limit, with_fields


def names() -> list[str]:
    return list(xminigrid.registered_environments())


def make(name: str, /, **kwargs: object) -> Environment:
    """The environment of that name. It takes the fields of its EnvParams, such as `view_size`."""
    id = check_name("xminigrid", name, names())
    limit = pop_limit(id, kwargs)
    env, params = xminigrid.make(name)
    check_kwargs(id, kwargs, field_names(params))
    return XMiniGridAdapter(env, with_fields(id, params, kwargs)).environment(limit)


class XMiniGridAdapter(Adapter[Grid]):
    """xminigrid's adapter. Its params are the suite's own, less the time limit, which is static."""

    suite, n_arguments, limit_shapes_reward = "xminigrid", (2, 3), True
    resetting = wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper

    def __init__(self, env: Grid, params: EnvParams = None) -> None:
        super().__init__(env, params)
        if not isinstance(params, EnvParams):
            found = "missing" if params is None else f"a {type(params).__name__}"
            raise JobError(
                f"params is {found}, but an xminigrid environment has its size and task in its EnvParams; "
                "pass both of what xminigrid.make returns"
            )
        self.config = SuiteConfig(params.max_steps)
        self.params = params.replace(max_steps=None)
        self.action_space = Discrete(self.env.num_actions(params))

    def _reset(
        self, env: Grid, key: jax.Array, params: EnvParams, config: SuiteConfig
    ) -> tuple[Observation, TimeStep]:
        timestep = env.reset(params.replace(max_steps=config.max_steps), key)
        return timestep.observation, self._lean(timestep)

    def _step(
        self,
        env: Grid,
        key: jax.Array,
        state: TimeStep,
        action: Action,
        params: EnvParams,
        config: SuiteConfig,
    ) -> SuiteStep:
        new = env.step(params.replace(max_steps=config.max_steps), state, action)
        terminated = new.discount == 0
        return SuiteStep(
            new.observation, self._lean(new), new.reward, terminated, {}, new.last() & ~terminated
        )

    def _render(self, state: TimeStep, params: EnvParams, config: SuiteConfig) -> Array:
        timestep = find_state(state, TimeStep)
        return np.asarray(self.bare.render(params.replace(render_mode="rgb_array"), timestep))

    def _lean(self, timestep: TimeStep) -> TimeStep:
        """The timestep without its observation, unless a wrapper might read that."""
        return timestep if self.layers else timestep.replace(observation=None)
