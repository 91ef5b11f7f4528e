"""Which simulator suits a VectorEnv, so that every autoreset mode gives the same exact steps.

    The factory returns            Ended lanes are reset          Seeded
    a bare Sync- or AsyncVectorEnv at once, by the worker         each episode
    another, in DISABLED mode      through `reset_mask`           each episode over one of those; else once
    another, in SAME_STEP mode     by itself, with `final_obs`    once
    another, in NEXT_STEP mode     through `reset_mask`           as in DISABLED mode

In NEXT_STEP mode a lane would spend a step on its reset while the others go on, so the reset is done at once.
That works for Gymnasium's and ALE's vectors, unless a wrapper has a `reset` of its own: the vector
RecordEpisodeStatistics would clear every lane's totals. Then each lane gets a copy of its own, which can be
reset whole. So does a SAME_STEP vector whose episodes the worker may cut. An AsyncVectorEnv in SAME_STEP
mode, without shared memory, or with wrappers to score at, is made again from its `env_fns`.
"""

from __future__ import annotations

import copy
import sys

import gymnasium
import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.wrappers.vector import NormalizeReward

from stepstream_proto.tree import Tree
from stepstream_workers.loading.job import JobError
from stepstream_workers.simulators.fields import Fields
from stepstream_workers.simulators.native import NativeVector
from stepstream_workers.simulators.stepping import (
    Masked,
    Native,
    SameStep,
    Simulator,
    Singles,
    autoreset_mode,
    has_sub_envs,
    is_threaded,
)
from stepstream_workers.simulators.wrappers import VectorTally, layers, remade

_STATELESS_RESETS = VectorWrapper.reset, VectorObservationWrapper.reset, VectorTally.reset
_STEP_WAIT_S = 5
"""How long closing waits for a step that has begun."""


def why_one_lane(env: VectorEnv, has_limit: bool) -> str | None:
    """Why only one of its lanes can be used, if so. `has_limit`: the worker ends episodes too."""
    base, mode = env.unwrapped, autoreset_mode(env)
    if isinstance(base, getattr(sys.modules.get("envpool.python.envpool"), "EnvPoolMixin", ())):
        raise JobError(
            "a pool of EnvPool's cannot be seeded once it is made, so every worker would play the same "
            "episodes; write envpool/ID, with its settings in env.kwargs"
        )
    if type(env) in (SyncVectorEnv, AsyncVectorEnv) or mode is AutoresetMode.DISABLED:
        return None
    if mode is AutoresetMode.SAME_STEP:
        return "env.max_episode_steps cannot reset single lanes in SAME_STEP mode" if has_limit else None
    if isinstance(base, AsyncVectorEnv) and not base.shared_memory:
        raise JobError(
            "under a wrapper, an AsyncVectorEnv without shared memory would give a reset as a step; make it "
            "with autoreset_mode=AutoresetMode.DISABLED"
        )
    if not (has_sub_envs(base) or is_threaded(base)):
        return f"{type(base).__name__} cannot reset single lanes in NEXT_STEP mode"
    for wrapper in layers(env):
        if type(wrapper).reset not in _STATELESS_RESETS:
            return f"{type(wrapper).__name__} cannot reset single lanes in NEXT_STEP mode"
    return None


def made_exact(env: VectorEnv) -> VectorEnv:
    """The vector, or one in its place, in which no reset overwrites a final value or counts as a step."""
    base, mode = env.unwrapped, autoreset_mode(env)
    if type(env) is AsyncVectorEnv:
        is_ready = mode is AutoresetMode.DISABLED or (mode is AutoresetMode.NEXT_STEP and env.shared_memory)
        return env if is_ready else remade(env, lambda each: each, AutoresetMode.DISABLED)
    if mode is AutoresetMode.DISABLED and _normalizers(env):
        return _KeepsReturns(env)
    if mode is not AutoresetMode.SAME_STEP or type(env) is SyncVectorEnv:
        return env
    if isinstance(base, SyncVectorEnv):
        base.envs = list(map(_KeepsFinal, base.envs))
    elif type(base) is AsyncVectorEnv:
        return remade(env, _KeepsFinal, mode)
    return env


def simulator_for(env: VectorEnv, fields: Fields) -> Simulator:
    """The simulator of a VectorEnv that has been `made_exact`, and whose lanes can all be used."""
    if type(env) is SyncVectorEnv:
        return Singles(env.envs, fields)
    if isinstance(env, NativeVector) and not fields.converts:
        return Native(env, fields)
    return (SameStep if autoreset_mode(env) is AutoresetMode.SAME_STEP else Masked)(env, fields)


def close(env: gymnasium.Env | VectorEnv) -> None:
    """Closes any environment. An AsyncVectorEnv's processes close theirs, unless one has died or hangs."""
    if not isinstance(base := env.unwrapped, AsyncVectorEnv):
        env.close()
    elif all(process.is_alive() for process in base.processes):
        env.close(timeout=_STEP_WAIT_S)
    else:
        env.close(terminate=True)


def _normalizers(env: VectorEnv) -> list[NormalizeReward]:
    return [layer for layer in layers(env) if isinstance(layer, NormalizeReward)]


class _KeepsReturns(VectorWrapper):  # type: ignore[misc]
    """Keeps the running lanes' discounted returns, which NormalizeReward clears when any lane is reset."""

    def reset(self, *, seed: Tree = None, options: dict[str, Tree] | None = None) -> Tree:
        is_running = np.logical_not((options or {}).get("reset_mask", True))
        kept = [(layer, layer.accumulated_reward * is_running) for layer in _normalizers(self.env)]
        first = self.env.reset(seed=seed, options=options)
        for layer, returns in kept:
            layer.accumulated_reward = returns
        return first


class _KeepsFinal(gymnasium.Wrapper):  # type: ignore[misc]
    """Copies an episode's last values, which Gymnasium's vectors hold on to while they reset."""

    def step(self, action: Tree) -> Tree:
        stepped = self.env.step(action)
        return copy.deepcopy(stepped) if stepped[2] or stepped[3] else stepped
