"""MuJoCo Playground, without its auto-reset wrapper, which replaces an episode's final observation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import math
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
from brax.envs.wrappers import training
from ml_collections import ConfigDict

from stepstream_proto.spaces import Box
from stepstream_workers.envs.drawing import find_state
from stepstream_workers.envs.environment import Environment
from stepstream_workers.envs.settings import time_limit
from stepstream_workers.loading.ids import check_kwargs
from stepstream_workers.loading.job import JobError
from stepstream_workers.suites import playground_physics as physics
from stepstream_workers.suites.adapter import Adapter, SuiteConfig, SuiteStep, own_copy
from stepstream_workers.suites.arguments import blaming_kwargs, check_name, pop_limit
from stepstream_workers.suites.brax_episodes import episode_limit, step_of, with_episode_limit
from stepstream_workers.suites.layers import Layer, copy_with, put_together
from stepstream_workers.suites.mujoco_pictures import FREE_CAMERA, draw

DEFAULT_EPISODE_LENGTH = 1000  # that of wrap_for_brax_training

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
    """Those that can be made without a download."""
    robots = _robot_tasks() if MENAGERIE.exists() else ()
    return [name for name in (*playground.dm_control_suite.ALL_ENVS, *robots) if name not in REFUSED]


def make(name: str, /, **kwargs: Any) -> Environment:
    """Takes the entries of the task's config. A nested one is given as a dict, or as `outer.inner`."""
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
    overrides = dict(_flat(kwargs))
    check_kwargs(id, overrides, ["max_steps", *dict(_flat(config.to_dict()))])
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


def adapt(env: Any, params: Any) -> Environment:
    return PlaygroundAdapter(env, params).environment()


class PlaygroundAdapter(Adapter):
    """As for Brax, it has params only where they are asked for. `params` may be a randomiser of its kind."""

    suite, n_arguments, borrows_from = "playground", (1, 2), ("brax",)
    resetting = playground.wrapper.BraxAutoResetWrapper, training.AutoResetWrapper
    batching = (training.VmapWrapper,)

    def __init__(self, env: Any, params: Any = None) -> None:
        super().__init__(env, params)
        name, model = type(self.bare).__name__, self.bare.mjx_model
        if any(
            issubclass(one.cls, playground.wrapper.BraxDomainRandomizationVmapWrapper) for one in self.layers
        ):
            raise JobError(
                "the wrapper BraxDomainRandomizationVmapWrapper batches the environment; leave it out, give "
                "stepstream (env, randomizer), and set env.randomize to true"
            )
        if model.impl.value != "jax":
            raise JobError(
                f"{name} was made with impl={model.impl.value!r}, which is not supported: {_NO_WARP}; "
                "load it with config_overrides={'impl': 'jax'}"
            )
        limit, self._repeat = episode_limit(self.layers), 1
        self._has_timer = limit is not None
        if limit is None:
            configs = (one for one in vars(self.bare).values() if isinstance(one, ConfigDict))
            settings: Any = next(configs, {})
            self._repeat = _count(name, settings, "action_repeat", 1)
            limit = math.ceil(_count(name, settings, "episode_length", DEFAULT_EPISODE_LENGTH) / self._repeat)
        self.config = SuiteConfig(time_limit(name, limit))
        self.action_space = Box(-1, 1, (self.env.action_size,))
        if params is not None and not callable(params):
            self.params = physics.params_of(model, params)

    def environment(self, max_steps: int | None = None) -> Environment:
        env, model = super().environment(max_steps), self.bare.mjx_model
        if not callable(randomizer := self.given_params):
            return env._replace(
                sample_params_fn=physics.sample_scaled, optional_params=physics.params_of(model, {})
            )
        return env._replace(
            sample_params_fn=functools.partial(physics.sample_by, randomizer, model),
            optional_params=physics.params_of(model, physics.varied_by(randomizer, model)),
        )

    def _layers(self, max_steps: Any) -> list[Layer]:
        return with_episode_limit(self.layers, max_steps)

    def _running(self, params: Any, config: Any) -> Any:
        if not physics.are_params(params):  # None, or the params of a wrapper that passes them on
            return super()._running(params, config)
        bare = _with_model(self.bare, physics.model_with(self.bare.mjx_model, params))
        return put_together(bare, self._layers(config.max_steps))

    def _reset(self, env: Any, key: Any, params: Any, config: Any) -> tuple[Any, Any]:
        state = env.reset(key)
        return state.obs, state

    def _step(self, env: Any, key: Any, state: Any, action: Any, params: Any, config: Any) -> SuiteStep:
        stepped = (
            env.step(state, action) if self._repeat == 1 else _repeated(env, state, action, self._repeat)
        )
        return step_of(stepped, self._has_timer)

    def _render(self, state: Any, params: Any, config: Any) -> Any:
        state = jax.device_get(find_state(state, playground.State))
        if type(self.bare).render is not playground.MjxEnv.render:
            return self.bare.render([state])[0]
        model, data = self.bare.mj_model, state.data
        return draw(model, data.qpos, data.qvel, data, camera=0 if model.ncam else FREE_CAMERA)


def _repeated(env: Any, state: Any, action: Any, times: int) -> Any:
    """The state after that many steps, or after the first that is done, with the sum of their rewards."""

    def once(before: Any, _: None) -> tuple[Any, Any]:
        after, ended = env.step(own_copy(before), action), before.done != 0
        kept = jax.tree.map(lambda old, new: jnp.where(ended, old, new), before, after)
        return kept, jnp.where(ended, 0, after.reward)

    state, rewards = jax.lax.scan(once, state.replace(done=jnp.zeros_like(state.done)), length=times)
    return state.replace(reward=rewards.sum())


def _with_model(bare: Any, model: Any) -> Any:
    """A copy that steps another model. Tasks keep some of their own methods as attributes: those follow."""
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


def _flat(entries: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in entries.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _count(task: str, settings: Any, name: str, default: int) -> int:
    value = settings.get(name, default)
    if not value >= 1 or value % 1:
        raise JobError(f"{task}: {name}={value!r} is no number of steps; give a whole number, 1 or more")
    return int(value)
