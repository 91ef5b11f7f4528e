"""The environments that a script has registered, here or with a suite, in a form that a worker can repeat.

Every registry is a dict in some module, and only those of modules that are imported already are read. An
entry is left out only where the suite shows it to be one of its own. All others go, even those that came with
the suite, since a script may have given one of the suite's classes a new name or new settings.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from stepstream_workers.loading.job import Function
from stepstream_workers.loading.versions import package_of

_IN_SCRIPT = "__main__:"
_HOME = "stepstream_script"
"""The module in which a worker keeps the classes of the script."""

registered: dict[str, Function] = {}
"""What `register_env` was given."""


class Registry(NamedTuple):
    """Where a suite keeps its environments by name: a module's dict, or a function that gives it."""

    suite: str
    module: str
    attribute: str

    def entries(self) -> dict[str, Any]:
        """The dict itself. An old release of the suite may have none."""
        found = getattr(importlib.import_module(self.module), self.attribute, {})
        return found() if callable(found) else found


_OWN = Registry("", __name__, "registered")
_REGISTRIES = (
    _OWN,
    Registry("brax", "brax.envs", "_envs"),
    Registry("gymnasium", "gymnasium", "registry"),
    Registry("gymnax", "gymnax.registration", "_registry"),
    Registry("jumanji", "jumanji.registration", "_REGISTRY"),
    Registry("myriad", "myriad.envs.registration", "_ENV_REGISTRY"),
    Registry("navix", "navix", "registry"),
    Registry("xminigrid", "xminigrid.registration", "_REGISTRY"),
    *(
        Registry("playground", f"mujoco_playground._src.{group}", attribute)
        for group in ("dm_control_suite", "locomotion", "manipulation")
        for attribute in ("_envs", "_cfgs")
    ),
)


class Registration(NamedTuple):
    """One entry of a registry."""

    registry: Registry
    name: str
    entry: Any
    constructor: object = None
    """The script's class, if the entry names it by the text `__main__:Class`."""

    @property
    def id(self) -> str:
        return self.name if self.registry == _OWN else f"{self.registry.suite}/{self.name}"

    def repeat(self) -> None:
        """Puts it in this process's registry, in place of any entry of that name."""
        entry = self.entry
        if self.constructor is not None:
            attribute = entry.entry_point.removeprefix(_IN_SCRIPT)
            setattr(sys.modules.setdefault(_HOME, ModuleType(_HOME)), attribute, self.constructor)
            entry = dataclasses.replace(entry, entry_point=f"{_HOME}:{attribute}")
        self.registry.entries()[self.name] = entry


def registrations(env_id: object = None) -> Iterator[Registration]:
    """Those that a worker might lack, which runs `env_id`."""
    for registry in _REGISTRIES:
        if registry.module in sys.modules:
            for name, entry in registry.entries().items():
                registration = Registration(registry, name, entry, _constructor(entry))
                if not _came_with_suite(registration, env_id):
                    yield registration


def _constructor(entry: object) -> object:
    text = str(getattr(entry, "entry_point", ""))
    is_the_scripts = text.startswith(_IN_SCRIPT)
    return getattr(sys.modules["__main__"], text.removeprefix(_IN_SCRIPT), None) if is_the_scripts else None


def _came_with_suite(registration: Registration, env_id: object) -> bool:
    registry, name, entry, _ = registration
    if registry.suite == "gymnax":
        return sys.modules[registry.module]._builtins.get(name) is entry
    if registry.suite == "brax":  # each has a module of its name
        return getattr(entry, "__module__", "").replace("_", "") == f"brax.envs.{name}".replace("_", "")
    if registry.suite == "navix":  # each is a lambda, which no script can name
        return inspect.isfunction(entry) and package_of(entry) == "navix"
    # Atari's are hundreds, and a worker has them once it imports ale_py.
    return str(getattr(entry, "entry_point", "")).startswith("ale_py") and registration.id != env_id
