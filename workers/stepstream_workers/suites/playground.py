"""MuJoCo Playground, without its auto-reset wrapper, which replaces an episode's final observation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import types
from collections.abc import Mapping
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

from stepstream_proto.codec import Array
from stepstream_proto.pytrees import Action, EnvParams
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.protocol.environment import Environment, find_state
from stepstream_workers.suites import playground_physics
from stepstream_workers.suites.adapter import SuiteConfig, flat, own_copy
from stepstream_workers.suites.arguments import blaming_kwargs, check_name, pop_limit
from stepstream_workers.suites.layers import copy_with
from stepstream_workers.suites.mujoco_pictures import FREE_CAMERA, draw
from stepstream_workers.suites.physics import PhysicsAdapter

MENAGERIE = Path(playground.__file__).parent / "external_deps" / "mujoco_menagerie"
"""Where Playground clones the robots' models to, as it first loads a task that is not DM Control's."""

_NO_WARP = "MuJoCo Warp keeps buffers that all lanes share, and a worker resets each lane by itself"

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
    """The task of that name. It takes its config's entries; a nested one as a dict, or as `outer.inner`."""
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
    check_kwargs(id, overrides, ["max_steps", *dict(flat(config.to_dict(), "."))])
    if overrides.get("vision") or overrides.get("impl", "jax") != "jax":
        raise JobError(f"{id} runs only with impl='jax', and so without vision: {_NO_WARP}")
    with blaming_kwargs(id, overrides):
        config.update_from_flattened_dict(overrides | ({"impl": "jax"} if "impl" in config else {}))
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
        name, model = type(self.bare).__name__, self.bare.mjx_model
        if model.impl.value != "jax":
            raise JobError(
                f"{name} was made with impl={model.impl.value!r}, which is not supported: {_NO_WARP}; "
                "load it with config_overrides={'impl': 'jax'}"
            )
        if params is not None and not callable(params):
            self.params = playground_physics.params_of(model, params)

    def environment(self, max_steps: int | None = None) -> Environment:
        env, model = super().environment(max_steps), self.bare.mjx_model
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

    def _settings(self) -> Mapping[str, float]:
        return next((one for one in vars(self.bare).values() if isinstance(one, ConfigDict)), {})

    def _with_params(self, params: EnvParams) -> playground.MjxEnv | None:
        if not playground_physics.are_params(params):
            return None
        return _with_model(self.bare, playground_physics.model_with(self.bare.mjx_model, params))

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
        kept = jax.tree.map(lambda old, new: jnp.where(ended, old, new), before, after)
        return kept, jnp.where(ended, 0, after.reward)

    state, rewards = jax.lax.scan(once, state.replace(done=jnp.zeros_like(state.done)), length=times)
    return state.replace(reward=rewards.sum())


def _with_model(bare: playground.MjxEnv, model: mjx.Model) -> playground.MjxEnv:
    """A task's copy that steps another model. Its own methods that it keeps as attributes follow."""
    holders = [name for name, value in vars(bare).items() if value is bare.mjx_model]
    if not holders:
        raise JobError(
            f"{type(bare).__name__} cannot take params: no attribute holds its `mjx_model`; keep it in one"
        )
    copy = copy_with(bare, **dict.fromkeys(holders, model))
    for name, value in vars(bare).items():
        if inspect.ismethod(value) and value.__self__ is bare:
            vars(copy)[name] = types.MethodType(value.__func__, copy)
    return copy


def _robot_tasks() -> tuple[str, ...]:
    return (*playground.locomotion.ALL_ENVS, *playground.manipulation.ALL_ENVS)
