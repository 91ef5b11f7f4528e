"""What one copy of a host environment shows of itself: its spaces, and what its steps hold."""

from __future__ import annotations

import copy
import fnmatch
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from stepstream_proto import tree
from stepstream_proto.spaces import Space, as_space
from stepstream_proto.spec import MASK_NAME
from stepstream_proto.tree import Tree
from stepstream_workers.envs.environment import unpack
from stepstream_workers.envs.hosted import SIZE, HostEnv
from stepstream_workers.host.simulators import FirstLane, runs_in_background
from stepstream_workers.host.vectors import why_one_lane
from stepstream_workers.loading import ids
from stepstream_workers.loading.job import JobError, as_job_error

_SEARCH_STEPS = 10_000
"""How long it plays to find an entry of `info` that `env.info` names, if no episode ends before."""
_NUMERIC = "biuf"


class Sample(NamedTuple):
    space: Space
    frame: Tree
    """A first observation, as it is stored."""
    reward_shape: tuple[int, ...]
    info: dict[Any, Tree]
    """The entries that are numbers, as arrays."""
    is_vector: bool = False
    size: int = 1
    """How many lanes the copy had."""
    lanes_at_a_time: int = 1
    """A worker's lanes must be a multiple of this."""
    why_one_lane: str | None = None
    in_background: bool = False


def take_sample(host: HostEnv, made: Any) -> Sample:
    """Resets and steps `made`. The seed is fixed, so that every worker finds the same."""
    is_vector = isinstance(made, gymnasium.vector.VectorEnv)
    env = FirstLane(made) if is_vector else made
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise JobError(f"{host.name} has no {name}; set it to one of gymnasium.spaces")
    with as_job_error():
        space = as_space(env.action_space)
    obs, given = unpack("env.reset", env.reset(seed=0), "obs, info")
    frame = _frame(host, env.observation_space, obs)
    (actions := copy.deepcopy(env.action_space)).seed(0)
    info: dict[Any, Tree] = {}
    for _ in range(_SEARCH_STEPS):
        action = _legal_action(actions, obs, given)
        stepped = unpack("env.step", env.step(action), "obs, reward, terminated, truncated, info")
        obs, reward, terminated, truncated, given = stepped
        _check_step(frame, _frame(host, env.observation_space, obs), reward, terminated, truncated)
        info = _numbers(given if isinstance(given, Mapping) else {}, host.info or ()) | info
        names = list(map(str, info))
        if terminated or truncated or all(n in names or fnmatch.filter(names, n) for n in host.info or ()):
            break
    sample = Sample(space, frame, np.shape(reward), info)
    if not is_vector:
        return sample
    why = why_one_lane(made, has_limit=host.max_steps is not None)
    return sample._replace(
        is_vector=True,
        size=made.num_envs,
        lanes_at_a_time=1 if why or host.takes(SIZE) else made.num_envs,
        why_one_lane=why,
        in_background=not why and runs_in_background(made),
    )


def _legal_action(space: gymnasium.Space[Any], *holders: Any) -> Any:
    """A random one, within the `action_mask` of the observation or the `info`, if either has one."""
    if isinstance(space, gymnasium.spaces.Discrete):
        for holder in holders:
            if isinstance(holder, Mapping) and np.shape(mask := holder.get(MASK_NAME, 0)) == (space.n,):
                return space.sample((np.asarray(mask) != 0).astype(np.int8))
    return space.sample()


def _frame(host: HostEnv, space: gymnasium.Space[Any], obs: Any) -> Tree:
    if host.obs_to_array is None:
        return _in_space("obs", space, obs)
    ids.check_id(host.obs_to_array, "function")
    frame = tree.map_leaves(np.array, ids.load(host.obs_to_array)(obs))
    for path, leaf in tree.items(frame):
        if leaf.dtype.kind not in _NUMERIC:
            raise JobError(f"env.obs_to_array returned {leaf.dtype} at {tree.label(path)}; return numbers")
    return frame


def _in_space(name: str, space: gymnasium.Space[Any], obs: Any) -> Tree:
    """The observation in the dtypes of its space, which is how Gymnasium's own vectors store it."""
    if isinstance(space, gymnasium.spaces.Dict):
        if not isinstance(obs, Mapping) or set(obs) != set(space.keys()):
            found = f"has {list(obs)}" if isinstance(obs, Mapping) else f"is a {type(obs).__name__}"
            raise JobError(f"{name} {found}, but its space is a Dict of {list(space.keys())}")
        return {key: _in_space(f"{name}[{key!r}]", space[key], obs[key]) for key in space}
    if isinstance(space, gymnasium.spaces.Tuple):
        if not isinstance(obs, tuple | list | np.ndarray) or len(obs) != len(space):
            raise JobError(f"{name} is {obs!r}, but its space is a Tuple of {len(space)}")
        return tuple(_in_space(f"{name}[{i}]", member, obs[i]) for i, member in enumerate(space))
    if space.shape is None or space.dtype is None or space.dtype.kind not in _NUMERIC:
        raise JobError(
            f"{name} is in a {type(space).__name__} space, which is no array of numbers; set "
            "env.obs_to_array to a function that returns the arrays to keep"
        )
    array = np.asarray(obs)
    is_cut = array.dtype.kind not in ("biu" if space.dtype.kind in "biu" else _NUMERIC)
    if array.shape != space.shape or is_cut:
        raise JobError(
            f"{name} is {array.dtype}{list(array.shape)}, but its space is of "
            f"{space.dtype}{list(space.shape)}; correct the observation_space"
        )
    return array.astype(space.dtype)


def _check_step(first: Tree, frame: Tree, reward: Any, terminated: Any, truncated: Any) -> None:
    shapes = [
        tree.map_leaves(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", each) for each in (first, frame)
    ]
    if shapes[0] != shapes[1]:
        raise JobError(f"the observation is {shapes[0]} from env.reset but {shapes[1]} from env.step")
    if np.asarray(reward).dtype.kind not in _NUMERIC:
        raise JobError(
            f"env.step returned a {type(reward).__name__} for reward; it must be one number, or an array "
            "with one for each agent"
        )
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if np.shape(flag) or np.asarray(flag).dtype.kind not in _NUMERIC:
            raise JobError(
                f"env.step returned {flag!r} for {name}; it must be one bool, since a lane is one game and "
                "ends as a whole"
            )


def _numbers(info: Mapping[Any, Any], named: Container[str] = ()) -> dict[Any, Tree]:
    """A list often changes its length, so it counts only if it is `named`."""
    found: dict[Any, Tree] = {}
    for name, value in info.items():
        if not isinstance(name, str):
            continue
        if isinstance(value, Mapping):
            found |= {name: inner} if (inner := _numbers(value)) else {}
        elif isinstance(value, int | float | np.generic | np.ndarray) or (
            name in named and isinstance(value, list | tuple)
        ):
            found |= {name: array} if (array := np.array(value)).dtype.kind in _NUMERIC else {}
    return found
