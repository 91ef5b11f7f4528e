"""A suite's environment, taken apart into its wrappers and the bare environment inside them.

An adapter puts copies of the wrappers back around a bare environment that never resets itself. So every
wrapper still runs, and the user's own objects are left as they were.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

Env = TypeVar("Env")
"""A suite's class of environments. A wrapper counts as one, since it has the same methods."""

_BASE_CLASSES = {
    "brax.envs.base.Env": "brax",
    "craftax.environment_base.environment_bases.EnvironmentAutoReset": "craftax",
    "craftax.environment_base.environment_bases.EnvironmentNoAutoReset": "craftax",
    "gymnax.environments.environment.Environment": "gymnax",
    "jaxmarl.environments.multi_agent_env.MultiAgentEnv": "jaxmarl",
    "jumanji.env.Environment": "jumanji",
    "mujoco_playground._src.mjx_env.MjxEnv": "playground",
    "myriad.envs.environment.Environment": "myriad",
    "navix.environments.environment.Environment": "navix",
    "pgx.core.Env": "pgx",
    "xminigrid.environment.Environment": "xminigrid",
}
_WRAPPER_CLASSES = {
    "brax.envs.base.Wrapper",
    "jumanji.wrappers.Wrapper",
    "mujoco_playground._src.wrapper.Wrapper",
    "xminigrid.wrappers.Wrapper",
}


class Layer(NamedTuple):
    """A wrapper without what it wraps. Unlike a wrapper that forwards by `__getattr__`, it can be pickled."""

    cls: type
    attributes: dict[str, Any]
    slot: str
    """The attribute that holds the wrapped environment."""

    @property
    def name(self) -> str:
        return self.cls.__name__

    def around(self, inner: Env) -> Env:
        """A copy of the wrapper, around `inner`."""
        return cast(Env, _instance_of(self.cls, self.attributes | {self.slot: inner}))


@dataclass(eq=False)
class Proxy:
    """An object that is another in all that a subclass does not define."""

    _target: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def take_apart(env: Env) -> tuple[Env, list[Layer]]:
    """The bare environment, and its wrappers from the innermost to the outermost."""
    layers: list[Layer] = []
    seen = [env]
    while _suite_of_bare(env) is None and (slot := _slot(env, seen)) is not None:
        attributes = dict(vars(env))
        seen.append(inner := attributes.pop(slot))
        layers.insert(0, Layer(type(env), attributes, slot))
        env = inner
    return env, layers


def put_together(bare: Env, layers: Sequence[Layer]) -> Env:
    """Copies of the wrappers, around `bare`."""
    for layer in layers:
        bare = layer.around(bare)
    return bare


def suite_of(env: object) -> str | None:
    """The suite whose environment this is or wraps, told without importing any."""
    return _suite_of_bare(take_apart(env)[0])


def copy_with(env: Env, **changes: object) -> Env:
    """A shallow copy with other attributes."""
    return _instance_of(type(env), vars(env) | changes)


def _instance_of(cls: type[Env], attributes: dict[str, object]) -> Env:
    """An object with those attributes, made without calling its constructor."""
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def _suite_of_bare(env: object) -> str | None:
    classes = [f"{cls.__module__}.{cls.__qualname__}" for cls in type(env).__mro__]
    if _WRAPPER_CLASSES.intersection(classes):
        return None
    return next((_BASE_CLASSES[name] for name in classes if name in _BASE_CLASSES), None)


def _slot(wrapper: object, seen: Sequence[object]) -> str | None:
    """The attribute in which a wrapper holds an environment, if it has one."""
    attributes = getattr(wrapper, "__dict__", {})
    for name in ("_env", "env", *attributes):  # the usual names first
        value = attributes.get(name)
        begins = hasattr(value, "reset") or hasattr(value, "init")  # pgx's name for it
        if begins and hasattr(value, "step") and not any(value is other for other in seen):
            return name
    return None
