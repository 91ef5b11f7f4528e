"""Which simulator suits a VectorEnv.

In NEXT_STEP mode a lane spends a step on its reset, while the others go on. Lanes must stay in step, so the
reset is done at once through `reset_mask`, where that is known to work. Elsewhere each lane gets a copy of
its own, which can be reset whole.
"""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import gymnasium
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)

from stepstream_proto.tree import Tree
from stepstream_workers.simulators.fields import Fields
from stepstream_workers.simulators.stepping import (
    FirstLane,
    Masked,
    SameStep,
    Simulator,
    Singles,
    autoreset_mode,
    is_atari,
)

_STATELESS_RESETS = VectorWrapper.reset, VectorObservationWrapper.reset

log = logging.getLogger("stepstream")


def why_one_lane(env: VectorEnv, has_limit: bool) -> str | None:
    """Why only one of its lanes can be used, if so. `has_limit`: the worker ends episodes too."""
    base, mode = env.unwrapped, autoreset_mode(env)
    if type(env) in (SyncVectorEnv, AsyncVectorEnv) or mode is AutoresetMode.DISABLED:
        return None
    if mode is AutoresetMode.SAME_STEP:
        return "env.max_episode_steps cannot reset single lanes in SAME_STEP mode" if has_limit else None
    # Without shared memory, an AsyncVectorEnv resets a lane again although it has been reset.
    is_masked = base.shared_memory if isinstance(base, AsyncVectorEnv) else isinstance(base, SyncVectorEnv)
    if not (is_masked or is_atari(base)):
        return f"{type(base).__name__} cannot reset single lanes in NEXT_STEP mode"
    for wrapper in _wrappers(env):
        if type(wrapper).reset not in _STATELESS_RESETS:
            return f"{type(wrapper).__name__} cannot reset single lanes in NEXT_STEP mode"
    return None


def simulator_for(env: VectorEnv, fields: Fields) -> Simulator:
    """The simulator of a VectorEnv whose lanes can all be used."""
    mode = autoreset_mode(env)
    if type(env) is SyncVectorEnv:
        return Singles(env.envs, fields, owner=env)
    if type(env) is AsyncVectorEnv:
        is_ready = mode is AutoresetMode.DISABLED or (mode is AutoresetMode.NEXT_STEP and env.shared_memory)
        return Masked(env if is_ready else _remade(env, env.env_fns, AutoresetMode.DISABLED), fields)
    return SameStep(_keeping_finals(env), fields) if mode is AutoresetMode.SAME_STEP else Masked(env, fields)


def first_lane(env: VectorEnv) -> FirstLane:
    """The single environment that stands for a VectorEnv of which only one lane can be used."""
    return FirstLane(_keeping_finals(env) if autoreset_mode(env) is AutoresetMode.SAME_STEP else env)


def _keeping_finals(env: VectorEnv) -> VectorEnv:
    """The same SAME_STEP vector, whose `final_obs` a reset cannot overwrite."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        base.envs = list(map(_KeepsFinal, base.envs))
    elif type(base) is AsyncVectorEnv and base is not env:
        [*_, innermost] = _wrappers(env)
        makers = [functools.partial(_make_keeping_final, make) for make in base.env_fns]
        innermost.env = _remade(base, makers, AutoresetMode.SAME_STEP)
    return env


class _KeepsFinal(gymnasium.Wrapper):  # type: ignore[misc]
    """Copies an episode's last values, which Gymnasium's vectors hold on to while they reset."""

    def step(self, action: Tree) -> Tree:
        stepped = self.env.step(action)
        return copy.deepcopy(stepped) if stepped[2] or stepped[3] else stepped


def _make_keeping_final(make: Callable[[], gymnasium.Env]) -> gymnasium.Env:
    return _KeepsFinal(make())


def _remade(
    env: AsyncVectorEnv, makers: Sequence[Callable[[], gymnasium.Env]], mode: AutoresetMode
) -> AsyncVectorEnv:
    log.warning(
        "an AsyncVectorEnv in %s mode is made again from its env_fns, so what set_attr or call has changed "
        "since is lost; in DISABLED mode it is used as it is",
        autoreset_mode(env).name,
    )
    env.close()
    names = "shared_memory", "copy", "context", "daemon", "worker", "observation_mode"
    return AsyncVectorEnv(makers, autoreset_mode=mode, **{name: getattr(env, name) for name in names})


def _wrappers(env: VectorEnv) -> Iterator[VectorWrapper]:
    while isinstance(env, VectorWrapper):
        yield env
        env = env.env
