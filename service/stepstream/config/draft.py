"""Settings merged from a file and overrides, before validation, remembering where each came from."""

import reprlib
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepstream.config.parse import Key, dotted
from stepstream.config.schema import Config, Section
from stepstream.config.values import nearest
from stepstream.errors import ConfigError

_FREE_FORM = ("kwargs", "runtime_env")


@dataclass(frozen=True)
class Origin:
    """One source of settings."""

    folders: tuple[Path, ...]  # Where its relative paths are looked for, in order.
    file: Path | None = None
    lines: Mapping[Key, int] = field(default_factory=dict)

    def error(self, key: Key, message: str) -> ConfigError:
        if self.file is None:
            return ConfigError(message)
        line = next((self.lines[part] for part in _prefixes(key) if part in self.lines), None)
        return ConfigError(f"{self.file}{f', line {line}' if line else ''}: {message}")


def show(value: Any) -> str:
    """A value in a message: short, on one line, and spelled as in YAML."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, str) and value.isprintable() and value.strip() and len(value) <= 200:
        return value
    return reprlib.repr(value)


class Draft:
    """Later sources win, key by key. Unknown keys, and a key that one source gives twice, are refused."""

    def __init__(self) -> None:
        self.data: dict[str, Any] = {}
        self._origins: dict[Key, Origin] = {}

    def merge(self, settings: Mapping[Any, Any] | Config, origin: Origin) -> None:
        self._merge_section(self.data, Config, (), settings, origin)

    def origin(self, key: Key) -> Origin | None:
        """The source that set `key`, or None where it has its default."""
        return next((self._origins[part] for part in _prefixes(key) if part in self._origins), None)

    def error(self, key: Key, message: str) -> ConfigError:
        origin = self.origin(key)
        return origin.error(key, message) if origin else ConfigError(message)

    def _merge_section(
        self, into: dict[str, Any], model: type[Section], key: Key, given: Any, origin: Origin
    ) -> None:
        if isinstance(given, Section):
            given = {name: value for name, value in given if name in given.model_fields_set}
        elif given is None:
            given = {}
        elif not isinstance(given, Mapping):
            # `envs:8`, without its space, is read by YAML as one piece of text.
            run_on = isinstance(given, str) and given.startswith(tuple(f"{k}:" for k in model.model_fields))
            if model.main_key is None or isinstance(given, list) or run_on:
                keys = ", ".join(model.model_fields)
                problem = f"{dotted(key)}={show(given)} must be a section of `key: value` lines, from: {keys}"
                raise origin.error(key, problem)
            given = {model.main_key: given}
        for spelled, value in given.items():
            name, _, rest = str(spelled).partition(".")
            if name not in model.model_fields:
                written = (*key, *str(spelled).split("."))
                raise origin.error(written, _unknown(model, key, name))
            self._merge_key(into, model, (*key, name), rest, value, origin)

    def _merge_key(
        self, into: dict[str, Any], model: type[Section], key: Key, rest: str, value: Any, origin: Origin
    ) -> None:
        name = str(key[-1])
        inner = _section_of(model, name)
        for part in reversed(rest.split(".") if rest else []):
            value = {part: value}
        if inner is None:
            if name in _FREE_FORM:
                value = _overlay(into.get(name), value)
            elif self._origins.get(key) is origin:
                raise origin.error(key, f"{dotted(key)} is given twice; keep one")
            into[name] = value
            self._origins[key] = origin
        elif name == "wrappers":
            if rest:
                raise origin.error(key, f"{dotted(key)} is a list, so it has no key {rest}; set it whole")
            items = value if isinstance(value, list | tuple) else [] if value is None else [value]
            into[name] = [{} for _ in items]
            for index, item in enumerate(items):
                self._merge_section(into[name][index], inner, (*key, index), item, origin)
            self._origins[key] = origin
        elif name == "sequence" and (value is None or (isinstance(value, str) and value.lower() == "none")):
            into[name] = None
        else:
            into[name] = into.get(name) or {}
            self._merge_section(into[name], inner, key, value, origin)
            if name == "sequence":
                self._origins[key] = origin


def _prefixes(key: Key) -> Iterator[Key]:
    return (key[:size] for size in range(len(key), 0, -1))


def _overlay(old: Any, new: Any) -> Any:
    """`new` over `old`, changing neither. An empty mapping replaces, so that it can clear."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping) and new):
        return new
    return {**old, **{key: _overlay(old.get(key), value) for key, value in new.items()}}


def _section_of(model: type[Section], name: str) -> type[Section] | None:
    annotation = model.model_fields[name].annotation
    for candidate in (annotation, *typing.get_args(annotation)):
        if Section in getattr(candidate, "__bases__", ()):
            return typing.cast(type[Section], candidate)
    return None


def _all_keys(model: type[Section], key: Key) -> Iterator[Key]:
    for name in model.model_fields:
        yield (*key, name)
        if (inner := _section_of(model, name)) and name != "wrappers":
            yield from _all_keys(inner, (*key, name))


def _unknown(model: type[Section], key: Key, name: str) -> str:
    problem = f"unknown key {show(dotted((*key, name)))}"
    if ":" in name and name.partition(":")[0] in model.model_fields:
        return f"{problem}; put a space after the colon"
    everywhere = list(_all_keys(Config, ()))
    same = [dotted(other) for other in everywhere if other[-1] == name]
    near_here = nearest(name, model.model_fields)
    near_anywhere = nearest(name, {str(other[-1]) for other in everywhere})
    guesses = (
        same
        or ([dotted((*key, near_here))] if near_here else [])
        or [dotted(other) for other in everywhere if other[-1] == near_anywhere]
    )
    if guesses:
        return f"{problem}; did you mean {' or '.join(guesses)}?"
    fix = f"; the factory's own arguments go under {dotted((*key, 'kwargs'))}" * (
        "kwargs" in model.model_fields
    )
    return f"{problem}; known here: {', '.join(model.model_fields)}{fix}"
