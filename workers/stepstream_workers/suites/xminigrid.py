"""XLand-MiniGrid, without its auto-reset wrappers."""

from __future__ import annotations

from typing import Any

import xminigrid
from xminigrid import wrappers
from xminigrid.environment import EnvParams
from xminigrid.types import TimeStep

from stepstream_proto.spaces import Discrete
from stepstream_workers.envs.drawing import find_state
from stepstream_workers.envs.environment import Environment
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep
from stepstream_workers.suites.arguments import check_name, field_names, pop_limit, with_fields


def names() -> list[str]:
    return list(xminigrid.registered_environments())


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes the fields of the environment's EnvParams, such as `view_size` or `ruleset`."""
    id = check_name("xminigrid", name, names())
    limit = pop_limit(id, kwargs)
    env, params = xminigrid.make(name)
    check_kwargs(id, kwargs, field_names(params))
    return XMiniGridAdapter(env, with_fields(id, params, kwargs)).environment(limit)


def adapt(env: Any, params: Any) -> Environment:
    return XMiniGridAdapter(env, params).environment()


class XMiniGridAdapter(Adapter):
    suite, n_arguments, limit_shapes_reward = "xminigrid", (2, 3), True
    resetting = wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper

    def __init__(self, env: Any, params: Any = None) -> None:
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

    def _reset(self, env: Any, key: Any, params: Any, config: Any) -> tuple[Any, Any]:
        timestep = env.reset(params.replace(max_steps=config.max_steps), key)
        return timestep.observation, self._lean(timestep)

    def _step(self, env: Any, key: Any, state: Any, action: Any, params: Any, config: Any) -> SuiteStep:
        new = env.step(params.replace(max_steps=config.max_steps), state, action)
        terminated = new.discount == 0
        return SuiteStep(
            new.observation, self._lean(new), new.reward, terminated, {}, new.last() & ~terminated
        )

    def _render(self, state: Any, params: Any, config: Any) -> Any:
        return self.bare.render(params.replace(render_mode="rgb_array"), find_state(state, TimeStep))

    def _lean(self, timestep: Any) -> Any:
        """Only a wrapper might read the last observation."""
        return timestep if self.layers else timestep.replace(observation=None)
