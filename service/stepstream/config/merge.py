"""Merges the settings of a file and of overrides, and remembers where each came from for messages."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from stepstream.config.containers import MAX_DEPTH, overlay
from stepstream.config.messages import Key, dotted, nearest, show
from stepstream.config.schema import Config, EnvConfig, Section, ShortSection
from stepstream.errors import ConfigError

T = TypeVar("T")
_A_SLIP = 0.8
"""A key this like one of its own section is a typo, even if another section has it: `workers.env`."""
Settings = dict[str, Any]
"""Nested dicts and lists, as Pydantic takes and dumps them."""


class SettingsSource(NamedTuple):
    """Where some settings came from: a file, a dict or one override."""

    folders: tuple[Path, ...]
    """Where its relative paths are looked for, in order."""
    file: Path | None = None
    key_lines: Callable[[], Mapping[Key, int]] = dict
    """Finds the line of each key in the file."""

    def error(self, key: Key, message: str, line: int | None = None) -> ConfigError:
        """An error that names the file, and `line` or else that of `key`."""
        line = line or _innermost(self.key_lines(), key)
        place = f"{self.file}, line {line}" if line else self.file
        return ConfigError(f"{place}: {message}" if self.file else message)


class MergedSettings:
    """Nested dicts, not yet validated, in which later sources win key by key.

    Dotted keys and bare values are written out. An unknown key, or one that a source gives twice, is refused.
    """

    def __init__(self) -> None:
        self.data: Settings = {}
        self._sources: dict[Key, SettingsSource] = {}

    def source_of(self, key: Key) -> SettingsSource:
        return _innermost(self._sources, key) or SettingsSource(())

    def error(self, key: Key, message: str) -> ConfigError:
        return self.source_of(key).error(key, message)

    def add(self, given: object, source: SettingsSource, model: type[Section] = Config, at: Key = ()) -> None:
        """Lays what is `given` over the section `at`."""
        into = _at(self.data, at)
        for spelled, value in _as_mapping(model, at, given, source).items():
            name, *rest = str(spelled).removesuffix(".").split(".", 2 * MAX_DEPTH)  # A deeper one is refused.
            if name not in model.model_fields:
                raise source.error((*at, name, *rest), _unknown_key(model, at, name))
            for part in reversed(rest):
                value = {part: value}
            key, inner = (*at, name), model.sections().get(name)
            if name in ("kwargs", "runtime_env"):
                into[name] = overlay(into.get(name), value)
            elif inner is None:
                if self._sources.get(key) is source:
                    raise source.error(key, f"{dotted(key)} is given twice; keep one")
                into[name] = value
            elif name == "wrappers":
                if rest or (isinstance(value, Mapping) and any(str(part).isdecimal() for part in value)):
                    raise source.error(key, f"{dotted(key)} is a list, so it has no keys; set it whole")
                into[name] = [{} for _ in _items(value)]
                for index, item in enumerate(_items(value)):
                    self.add(item, source, inner, (*key, index))
            elif name == "sequence" and show(value).lower() in ("null", "none"):
                into[name] = None
            else:
                into[name] = into.get(name) or {}
                self.add(value, source, inner, key)
            if inner is None or name in ("wrappers", "sequence"):  # Other sections hold defaults too.
                self._sources[key] = source


def assign(settings: Settings, key: Key, value: object) -> None:
    """Sets a key whose section is there."""
    _at(settings, key[:-1])[str(key[-1])] = value


def _at(settings: Settings, key: Key) -> Settings:
    return functools.reduce(operator.getitem, key, settings)  # type: ignore[arg-type]


def _as_mapping(
    model: type[Section], key: Key, given: object, source: SettingsSource
) -> Mapping[str, object]:
    if isinstance(given, Section):
        return {name: value for name, value in given if name in given.model_fields_set}
    if given is None or isinstance(given, Mapping):
        return given or {}
    if model is EnvConfig and any(
        hasattr(each, "step") and not isinstance(each, type) for each in (given, *_items(given))
    ):
        raise source.error(
            key, f"{dotted(key)} is an environment itself; give a function that returns it: lambda: env"
        )
    # YAML reads `envs:8`, without its space, as one piece of text.
    lacks_space = isinstance(given, str) and given.startswith(tuple(f"{k}:" for k in model.model_fields))
    if not issubclass(model, ShortSection) or _items(given) is given or lacks_space:
        rule = f"must be a section of `key: value` lines, from: {', '.join(model.model_fields)}"
        raise source.error(key, f"{dotted(key)}={show(given)} {rule}")
    return {next(iter(model.model_fields)): given}


def _items(value: object) -> Sequence[object]:
    """A list as it is, None as an empty one, and anything else as a list of one."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return value
    return [] if value is None else [value]


def _innermost(by_key: Mapping[Key, T], key: Key) -> T | None:
    """The entry for `key`, or else for the nearest section around it."""
    return next((by_key[key[:size]] for size in range(len(key), 0, -1) if key[:size] in by_key), None)


def _unknown_key(model: type[Section], at: Key, name: str) -> str:
    """The message for a key that `model` lacks, with the keys that were most likely meant."""
    problem, known = f"unknown key {show(dotted((*at, name)))}", model.model_fields
    if ":" in name and name.partition(":")[0] in known:
        return f"{problem}; put a space after the colon"
    everywhere = [key for key, _ in Config.all_keys() if key[:2] != ("eval", "env")]
    near_here, near_anywhere = nearest(name, known), nearest(name, {key[-1] for key in everywhere})
    guesses = (
        [(*at, key) for key in known if at and key == nearest(name, known, _A_SLIP)]
        or [key for key in everywhere if key[-1] == name]
        or ([(*at, near_here)] if near_here else [])
        or [key for key in everywhere if key[-1] == near_anywhere]
    )
    if guesses:
        return f"{problem}; did you mean {' or '.join(map(dotted, guesses))}?"
    fix = f"; the factory's own arguments go under {dotted((*at, 'kwargs'))}" if "kwargs" in known else ""
    return f"{problem}; known here: {', '.join(known)}{fix}"
