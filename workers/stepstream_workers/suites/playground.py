"""MuJoCo Playground, without its auto-reset wrapper, which replaces an episode's final observation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import math
import numbers
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
import numpy as np
from brax.envs.wrappers import training
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground.config import dm_control_suite_params, locomotion_params, manipulation_params

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams, Observation
from stepstream_proto.tree import Tree
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.environment import Environment, StepResult, find_state
from stepstream_workers.suites import playground_physics
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteState, flat, own_copy
from stepstream_workers.suites.arguments import blaming_kwargs, check_name, pop_limit
from stepstream_workers.suites.layers import copy_with
from stepstream_workers.suites.mujoco_pictures import FREE_CAMERA, draw
from stepstream_workers.suites.physics import PhysicsAdapter
from stepstream_workers.suites.playground_warp import Results, Sizes, call_for_lane, is_data

MENAGERIE = Path(playground.__file__).parent / "external_deps" / "mujoco_menagerie"
"""Where Playground clones the robots' models to, as it first loads a task that is not DM Control's."""

_NO_VISION = "its renderer is made for one batch of a fixed size, and a worker resets only the lanes that end"
_FEWEST_LANES = 32
"""Contact buffers are for at least this many, since a lane may have far more contacts than the average."""

REFUSED: dict[str, str] = {}
_COMPARES_TEXT = '__version__ >= "3.3.0"' in inspect.getsource(playground.dm_control_suite.reacher)
if _COMPARES_TEXT and mujoco.__version__ < "3.3.0" and not hasattr(mujoco.MjSpec, "find_body"):
    REFUSED = dict.fromkeys(
        ("ReacherEasy", "ReacherHard"),
        f"Playground mistakes MuJoCo {mujoco.__version__} for one before 3.3, and calls what it lacks",
    )


def names() -> list[str]:
    """The tasks that can be made without a download."""
    robots = _robot_tasks() if MENAGERIE.exists() else ()
    return [name for name in (*playground.dm_control_suite.ALL_ENVS, *robots) if name not in REFUSED]


def make(name: str, /, **kwargs: object) -> Environment:
    """The task of that name. It takes its config's entries; a nested one as a dict, or as `outer.inner`.

    By default `impl` is the faster on this device, and `contacts_per_lane`, which sizes Warp's contact
    buffers, is what Playground's own training has.
    """
    id = check_name("playground", name, [*playground.dm_control_suite.ALL_ENVS, *_robot_tasks()], REFUSED)
    if name not in names():
        raise JobError(
            f"{id} needs the robots of MuJoCo Menagerie, which are not in {MENAGERIE}, and stepstream "
            "downloads nothing. On each worker's machine, with git and a network, run once: "
            f"python -c \"from mujoco_playground import registry; registry.load('{name}')\""
        )
    if "max_steps" in kwargs and "episode_length" in kwargs:
        raise JobError(f"{id}: max_steps and episode_length both set the time limit; give one")
    limit, config = pop_limit(id, kwargs), playground.registry.get_default_config(name)
    overrides = dict(flat(kwargs, "."))
    if "naconmax" in overrides and "contacts_per_lane" in overrides:
        raise JobError(f"{id}: naconmax and contacts_per_lane both size the contact buffers; give one")
    for size in "naconmax", "njmax":
        if not isinstance(value := overrides.get(size, 0), numbers.Integral) or value < 0:
            raise JobError(f"{id}: {size}={value!r} is no size; give a whole number, 0 or more")
    if config.get("naconmax") and "naconmax" not in overrides:
        config.contacts_per_lane = math.ceil(config.naconmax / _training_lanes(name))
    if "impl" in config:
        config.impl = "warp" if _is_on_cuda() else "jax"
    check_kwargs(id, overrides, ["max_steps", "contacts_per_lane", *dict(flat(config.to_dict(), "."))])
    if overrides.get("vision"):
        raise JobError(f"{id} runs only without vision: {_NO_VISION}")
    if overrides.get("impl", "jax") not in ("jax", "warp"):
        raise JobError(f"{id}: impl={overrides['impl']!r} is unknown; give 'jax' or 'warp'")
    with blaming_kwargs(id, overrides):
        config.update_from_flattened_dict(overrides)
        if limit is not None and "episode_length" in config:  # some tasks observe the time that is left
            config.episode_length = limit * config.get("action_repeat", 1)
        env = playground.registry.load(name, config)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints where there is none
        randomizer = playground.registry.get_domain_randomizer(name)
    return PlaygroundAdapter(env, randomizer).environment(limit)


class PlaygroundAdapter(PhysicsAdapter):
    """Playground's adapter. It is given a dict of the model's fields as params, or a domain randomiser."""

    suite, borrows_from = "playground", ("brax",)
    resetting = playground.wrapper.BraxAutoResetWrapper, training.AutoResetWrapper
    refused: ClassVar = {
        "BraxDomainRandomizationVmapWrapper": "give stepstream (env, randomizer), with env.randomize true"
    }

    def __init__(self, env: playground.MjxEnv, params: EnvParams = None) -> None:
        super().__init__(env, params)
        if self._settings().get("vision"):
            raise JobError(f"{type(self.bare).__name__} runs only without vision: {_NO_VISION}")
        model = self.bare.mjx_model
        self._is_warp = model.impl == mjx.Impl.WARP
        if self._is_warp:
            # It would print a line for each lane whose solver uses all its iterations. Overflows are raised.
            self.bare = _replacing(self.bare, model, model.tree_replace({"opt._impl.warn_overflow": 0}))
        if params is not None and not callable(params):
            self.params = playground_physics.params_of(model, params)

    def environment(self, max_steps: int | None = None) -> Environment:
        env = super().environment(max_steps)._replace(impl="warp" if self._is_warp else None)
        model = self.bare.mjx_model
        if not callable(randomizer := self.given_params):
            return env._replace(
                sample_params_fn=playground_physics.sample_scaled,
                optional_params=playground_physics.params_of(model, {}),
            )
        return env._replace(
            sample_params_fn=functools.partial(playground_physics.sample_by, randomizer, model),
            optional_params=playground_physics.params_of(
                model, playground_physics.varied_by(randomizer, model)
            ),
        )

    def reset(self, key: jax.Array, params: EnvParams, config: SuiteConfig) -> tuple[Observation, SuiteState]:
        return self._call(Adapter.reset, config, key, params)

    def step(
        self, key: jax.Array, state: SuiteState, action: Action, params: EnvParams, config: SuiteConfig
    ) -> StepResult:
        return self._call(Adapter.step, config, key, state, jnp.asarray(action), params)

    def _call(self, method: Callable[..., Results], config: SuiteConfig, *arguments: Tree) -> Results:
        """An adapter's method. On Warp, the task's config has the buffers' sizes for all the call's lanes."""
        if not self._is_warp:
            return method(self, *arguments, config)

        def sized(sizes: Sizes, *arguments: Tree) -> Results:
            own = self._settings()
            bare = _replacing(self.bare, own, ConfigDict({**own, **sizes})) if sizes else self.bare
            return method(copy_with(self, bare=bare, _built={}), *arguments, config)

        return call_for_lane(sized, self.bare.mj_model, self._sizes, *arguments)

    def _sizes(self, lanes: int) -> Sizes:
        if "contacts_per_lane" not in (settings := self._settings()):
            return {}
        size = self._count(settings, "contacts_per_lane", 1) * max(lanes, _FEWEST_LANES)
        return {"naconmax": size, "naccdmax": size}

    def _settings(self) -> Mapping[str, float]:
        return next((one for one in vars(self.bare).values() if isinstance(one, ConfigDict)), {})

    def _with_params(self, params: EnvParams) -> playground.MjxEnv | None:
        if not playground_physics.are_params(params):
            return None
        model = self.bare.mjx_model
        return _replacing(self.bare, model, playground_physics.model_with(model, params))

    def _stepped(self, env: playground.MjxEnv, state: playground.State, action: Action) -> playground.State:
        if self._has_timer or self._repeat == 1:  # an EpisodeWrapper does the repeating
            return env.step(state, action)
        return _repeated(env, state, action, self._repeat)

    def _render(self, state: playground.State, params: EnvParams, config: SuiteConfig) -> Array:
        state = jax.device_get(find_state(state, playground.State))
        if type(self.bare).render is not playground.MjxEnv.render:
            return np.asarray(self.bare.render([state])[0])
        model, data = self.bare.mj_model, state.data
        return draw(model, data.qpos, data.qvel, data, camera=0 if model.ncam else FREE_CAMERA)


def _repeated(
    env: playground.MjxEnv, state: playground.State, action: Action, times: int
) -> playground.State:
    """The state after that many steps, or after the first that is done, with the sum of their rewards."""

    def once(before: playground.State, _: None) -> tuple[playground.State, jax.Array]:
        after, ended = env.step(own_copy(before), action), before.done != 0

        def kept(old: Tree, new: Tree) -> Tree:
            return new.where(ended, old) if is_data(new) else jnp.where(ended, old, new)

        return jax.tree.map(kept, before, after, is_leaf=is_data), jnp.where(ended, 0, after.reward)

    state, rewards = jax.lax.scan(once, state.replace(done=jnp.zeros_like(state.done)), length=times)
    return state.replace(reward=rewards.sum())


def _replacing(bare: playground.MjxEnv, old: object, new: object) -> playground.MjxEnv:
    """A task's copy with another model or config. Its own methods that it keeps as attributes follow."""
    holders = [name for name, value in vars(bare).items() if value is old]
    if not holders:
        raise JobError(
            f"{type(bare).__name__} cannot take params or run on Warp: no attribute holds its `mjx_model`; "
            "keep it in one"
        )
    copy = copy_with(bare, **dict.fromkeys(holders, new))
    for name, value in vars(bare).items():
        if inspect.ismethod(value) and value.__self__ is bare:
            vars(copy)[name] = types.MethodType(value.__func__, copy)
    return copy


def _is_on_cuda() -> bool:
    return str(jax.devices()[0]).startswith("cuda")


def _training_lanes(name: str) -> int:
    """The lanes of Playground's own PPO on a task, for which its `naconmax` is meant."""
    settings = dm_control_suite_params
    if name in _robot_tasks():
        settings = locomotion_params if name in playground.locomotion.ALL_ENVS else manipulation_params
    return int(settings.brax_ppo_config(name).num_envs)


def _robot_tasks() -> tuple[str, ...]:
    return (*playground.locomotion.ALL_ENVS, *playground.manipulation.ALL_ENVS)
