"""What one copy of a host environment shows of itself: its spaces, and what its steps hold."""

from __future__ import annotations

import copy
import fnmatch
from collections.abc import Callable, Collection, Mapping

import gymnasium
import numpy as np

from stepstream_proto import tree
from stepstream_proto.last_info import SCORE
from stepstream_proto.spaces import Space
from stepstream_proto.spec import MASK_NAME
from stepstream_proto.tree import Tree
from stepstream_workers import masks
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.environment import read_space, unpack
from stepstream_workers.simulators.fields import NUMERIC, numbers
from stepstream_workers.simulators.native import NativeVector
from stepstream_workers.simulators.stepping import FirstLane, runs_in_background
from stepstream_workers.simulators.vectors import why_one_lane
from stepstream_workers.simulators.wrappers import has_attribute, restarts_at_lost_life, running_statistics

_SEARCH_STEPS, _SEARCH_EPISODES = 10_000, 20
"""How long it plays to find an entry of `info` that `env.info` names. A game may be several episodes."""


class Sample:
    """What a copy of a host environment shows in its first steps, under a seed that every worker shares.

    Args:
        made: A copy that is used for nothing else.
        name: What errors call it.
        convert: `env.obs_to_array`.
        wanted: `env.info`. It is played until it has shown these entries.
        has_limit: Whether the worker ends episodes too.
        takes_size: Whether its factory can be told how many lanes to make.
    """

    def __init__(
        self,
        made: gymnasium.Env | gymnasium.vector.VectorEnv,
        name: str,
        convert: Callable[[Tree], Tree] | None,
        wanted: Collection[str],
        *,
        has_limit: bool,
        takes_size: bool,
    ) -> None:
        base, self.is_vector = made.unwrapped, isinstance(made, gymnasium.vector.VectorEnv)
        self.why_one_lane = why_one_lane(made, has_limit) if self.is_vector else None
        """Why only one lane of each VectorEnv can be used, if so."""
        self.size: int = made.num_envs if self.is_vector else 1
        """How many lanes the copy had."""
        self.lanes_at_a_time = 1 if self.why_one_lane or takes_size else self.size
        """A worker's lanes must be a multiple of this."""
        self.in_background = not self.why_one_lane and runs_in_background(made)
        """Whether it can step while the policy acts."""
        self.native = type(base) if isinstance(base, NativeVector) else None
        """The kind of NativeVector that it is, under any wrappers."""
        self.has_fixed_info = isinstance(made, NativeVector)
        self.loads_to_seed = bool(self.native) or has_attribute(made, "load_game")
        """Whether a seed makes it load its game anew, as Atari's environments and EnvPool's do."""
        if restarts_at_lost_life(made):
            raise JobError(
                f"{name} has terminal_on_life_loss=True, under which AtariPreprocessing starts a new "
                "game at each lost life, so no game's score is ever known. Set it to False; or, to give the "
                "learner lives, use ale/GAME with episodic_life"
            )
        self._play(FirstLane(made) if self.is_vector else made, name, convert, wanted)
        self.has_score = self.info.pop(SCORE, None) is not None
        """Whether its `info` gives a true score, apart from the rewards."""
        self.drifting: str | None = None
        """The wrapper whose running statistics would make a score depend on all earlier steps, if any."""
        if running_statistics(made, "obs_rms"):
            self.drifting = "NormalizeObservation"
        elif running_statistics(made, "return_rms") and not self.has_score:
            self.drifting = "NormalizeReward"

    def _play(
        self,
        env: gymnasium.Env | FirstLane,
        name: str,
        convert: Callable[[Tree], Tree] | None,
        wanted: Collection[str],
    ) -> None:
        for attribute in ("observation_space", "action_space"):
            if not isinstance(getattr(env, attribute, None), gymnasium.Space):
                raise JobError(f"{name} has no {attribute}; set it to one of gymnasium.spaces")
        self.space = read_space(env.action_space)
        """Its action space."""
        obs, given = unpack("env.reset", env.reset(seed=0), "obs, info")
        self.frame = _frame(convert, env.observation_space, obs)
        """A first observation, as it is stored."""
        self.info: dict[str, Tree] = {}
        """The entries that are numbers, as arrays."""
        (actions := copy.deepcopy(env.action_space)).seed(0)
        episodes = 0
        for _ in range(_SEARCH_STEPS):
            stepped = env.step(_legal_action(actions, self.space, obs, given))
            obs, reward, *flags, given = unpack(
                "env.step", stepped, "obs, reward, terminated, truncated, info"
            )
            _check_step(self.frame, _frame(convert, env.observation_space, obs), reward, *flags)
            self.info = (
                copy.deepcopy(numbers(given if isinstance(given, Mapping) else {}, wanted)) | self.info
            )
            episodes += any(flags)
            if episodes == _SEARCH_EPISODES or all(
                each in self.info or fnmatch.filter(self.info, each) for each in wanted
            ):
                break
            if any(flags):
                obs, given = env.reset(seed=None)
        self.reward_shape = np.shape(reward)


def _legal_action(actions: gymnasium.Space, space: Space, *holders: Tree) -> Tree:
    """A random action, within the `action_mask` of the observation or the `info`, if either has one."""
    given = [holder[MASK_NAME] for holder in holders if isinstance(holder, Mapping) and MASK_NAME in holder]
    if not given or (choices := masks.choices(space)) is None:
        return actions.sample()
    first, options = choices
    mask = np.hstack(given[0]) if isinstance(given[0], tuple) else np.asarray(given[0])
    chances = (mask != 0) * (1 + actions.np_random.random(mask.shape))
    if masks.is_of_combinations(mask.shape, options, has_agents=False):
        chosen = np.array(np.unravel_index(chances.argmax(), mask.shape))
    elif (places := masks.option_places(mask.shape, options)) is not None:
        chosen = (chances.ravel()[places] * (places >= 0)).argmax(axis=1)
    else:
        return actions.sample()
    return (first + chosen.reshape(first.shape)).astype(actions.dtype)[()]


def _frame(convert: Callable[[Tree], Tree] | None, space: gymnasium.Space, obs: Tree) -> Tree:
    if convert is None:
        return _in_space("obs", space, obs)
    frame = tree.map_leaves(np.array, convert(obs))
    for path, leaf in tree.items(frame):
        if leaf.dtype.kind not in NUMERIC:
            raise JobError(f"env.obs_to_array returned {leaf.dtype} at {tree.label(path)}; return numbers")
    return frame


def _in_space(name: str, space: gymnasium.Space, obs: Tree) -> Tree:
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
    if space.shape is None or space.dtype is None or space.dtype.kind not in NUMERIC:
        raise JobError(
            f"{name} is in a {type(space).__name__} space, which is no array of numbers; set "
            "env.obs_to_array to a function that returns the arrays to keep"
        )
    array = np.asarray(obs)
    is_cut = array.dtype.kind not in ("biu" if space.dtype.kind in "biu" else NUMERIC)
    if array.shape != space.shape or is_cut:
        raise JobError(
            f"{name} is {array.dtype}{list(array.shape)}, but its space is of "
            f"{space.dtype}{list(space.shape)}; correct the observation_space"
        )
    return array.astype(space.dtype)


def _check_step(first: Tree, frame: Tree, reward: Tree, terminated: Tree, truncated: Tree) -> None:
    shapes = [
        tree.map_leaves(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", each) for each in (first, frame)
    ]
    if shapes[0] != shapes[1]:
        raise JobError(f"the observation is {shapes[0]} from env.reset but {shapes[1]} from env.step")
    if np.asarray(reward).dtype.kind not in NUMERIC:
        raise JobError(
            f"env.step returned a {type(reward).__name__} for reward; it must be one number, or an array "
            "with one for each agent"
        )
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if np.size(flag) != 1 or np.asarray(flag).dtype.kind not in NUMERIC:
            raise JobError(
                f"env.step returned {flag!r} for {name}; it must be one bool, since a lane is one game and "
                "ends as a whole"
            )
