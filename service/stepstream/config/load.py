"""From a file, a dict or a Config, and overrides, to a checked Config."""

import functools
import glob
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from stepstream.config.checks import replay_faults, with_enough_capacity, with_host_lanes, worker_faults
from stepstream.config.merge import MergedSettings, SettingsSource
from stepstream.config.messages import Key, broken_rule, clip, dotted, show
from stepstream.config.parse import MAX_BYTES, TextError, parse, parse_override
from stepstream.config.schema import Config
from stepstream.errors import ConfigError
from stepstream_workers.loading.ids import Kind, check_id

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None
Overrides = Mapping[str, Any] | Sequence[str] | None

_MAX_FAULTS_SHOWN = 5
_OWN_PATHS = ("replay", "prefill"), ("replay", "offline", "data"), ("record", "dir"), ("checkpoint", "dir")
"""Paths that are relative to the working directory, not to the config's file."""


def load_config(
    source: ConfigSource = None,
    overrides: Overrides = None,
    *,
    replay: bool = True,
    suites: bool = True,
    relative: bool = True,
) -> Config:
    """Reads and checks a config. Its paths come back absolute, and neither argument is changed.

    Args:
        source: a YAML or JSON file, nested dicts, a Config, or None for the defaults.
        overrides: nested dicts, dotted keys, or `key=value` strings. They win over `source`.
        replay: False skips the rules that only a run with replay needs.
        suites: False accepts an environment suite that is not installed on this machine.
        relative: False refuses a relative folder for data or checkpoints, as it means nothing on a cluster.

    Raises:
        ConfigError: naming the key, its value, the rule and the fix.
    """
    merged, source, overrides = MergedSettings(), _without_omegaconf(source), _without_omegaconf(overrides)
    if isinstance(source, str | os.PathLike):
        settings, base = _read_file(Path(os.path.expanduser(source)))
    elif isinstance(source, Mapping | Config | None):
        settings, base = source, SettingsSource((Path.cwd(),))
    else:
        raise ConfigError(f"a config is a path, a dict or a Config, not {show(source)}")
    merged.add(settings, base)
    for layer in _override_layers(overrides):
        merged.add(layer, SettingsSource(base.folders[::-1]))

    _resolve_references(_validate(merged), merged, suites=suites, relative=relative)
    config = with_host_lanes(_validate(merged))
    faults = list(worker_faults(config))
    if replay:
        config = with_enough_capacity(config)
        faults += replay_faults(config)
    if faults:
        raise merged.error(*faults[0])
    return config


def _without_omegaconf(value: Any) -> Any:
    """`value` with Hydra's DictConfig and ListConfig as plain containers, wherever they are in it."""
    if (omegaconf := sys.modules.get("omegaconf")) is None:
        return value
    if omegaconf.OmegaConf.is_config(value):
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except omegaconf.errors.OmegaConfBaseException as error:
            raise ConfigError(f"the DictConfig cannot be resolved: {' '.join(str(error).split())}") from None
    if type(value) is dict:
        return {key: _without_omegaconf(item) for key, item in value.items()}
    return type(value)(map(_without_omegaconf, value)) if type(value) in (list, tuple) else value


def _read_file(path: Path) -> tuple[Any, SettingsSource]:
    try:
        with path.open("rb") as file:
            source = SettingsSource((path.absolute().parent, Path.cwd()), path, file.read(MAX_BYTES + 1))
        if len(source.text) > MAX_BYTES:
            raise ConfigError(f"{path} is over {MAX_BYTES >> 20} MB, too large for a config; check the path")
        settings = parse(source.text)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}; check the path") from None
    except TextError as error:
        raise source.error_on_line(error.line, str(error)) from None
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{path} must hold `key: value` lines, but holds {show(settings)}")
    return settings, source


def _override_layers(overrides: Overrides) -> Iterator[Mapping[str, Any] | None]:
    if isinstance(overrides, Mapping | None):
        yield overrides
        return
    settings = [overrides] if isinstance(overrides, str) else overrides
    if not isinstance(settings, Sequence) or not all(isinstance(setting, str) for setting in settings):
        raise ConfigError(f"overrides are a dict or a list of key=value strings, not {show(overrides)}")
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        label = f"the override {clip(setting)!r}"
        if not equals or not name:
            raise ConfigError(f"{label} is not key=value; write it like workers.count=4")
        try:
            yield {name: parse_override(name, text)}
        except TextError as error:
            raise ConfigError(f"{label}: {error}") from None


def _validate(merged: MergedSettings) -> Config:
    try:
        return Config.model_validate(merged.data)
    except ValidationError as error:
        messages = []
        for fault in error.errors()[:_MAX_FAULTS_SHOWN]:
            key, problem = fault["loc"], f"={show(fault['input'])} {broken_rule(fault)}"
            problem = " is missing and has no default; add it" if fault["type"] == "missing" else problem
            messages.append(str(merged.error(key, dotted(key) + problem)))
        raise ConfigError("\n".join(messages)) from None


def _resolve_references(config: Config, merged: MergedSettings, *, suites: bool, relative: bool) -> None:
    """Checks the ids, and makes the paths in `merged` absolute, so that any process can follow them."""
    env, data = config.env, merged.data
    ids: list[tuple[Key, Any, Kind]] = [
        *((("env", "wrappers", index, "id"), each.id, "function") for index, each in enumerate(env.wrappers)),
        (("env", "id"), env.id, "env"),
        (("env", "obs_to_array"), env.obs_to_array, "function"),
        (("env", "randomize"), env.randomize, "function"),
        (("policy", "id"), config.policy.id, "policy"),
    ]
    for key, id, kind in ids:
        if not isinstance(id, str):
            continue
        file, _, function = id.rpartition(":")
        if file.endswith(".py"):
            section: Any = functools.reduce(operator.getitem, key[:-1], cast(Any, data))
            id = section[key[-1]] = f"{_existing_file(file, key, merged)}:{function}"
        try:
            # A runtime_env may bring the workers a suite that is not installed here.
            check_id(id, kind, extras=suites and not config.runtime_env)
        except ValueError as error:
            raise merged.error(key, f"{dotted(key)}: {error}") from None
    if weights := config.policy.weights:
        patterns = (weights,) if isinstance(weights, str) else weights
        files = [file for pattern in patterns for file in _matching(pattern, ("policy", "weights"), merged)]
        data["policy"]["weights"] = files[0] if len(files) == 1 else files
    for key in _OWN_PATHS:
        if (path := functools.reduce(getattr, key, cast(Any, config))) and "://" not in path:
            if not (relative or os.path.isabs(path)):
                raise merged.error(
                    key,
                    f"{dotted(key)}={path} is relative to this machine, and the job runs on the cluster; "
                    "give an absolute path that every node shares",
                )
            section = functools.reduce(operator.getitem, key[:-1], cast(Any, data))
            section[key[-1]] = os.path.abspath(os.path.expanduser(path))


def _matching(pattern: str, key: Key, merged: MergedSettings) -> list[str]:
    """The file or folder of that name, or else all that match it, in order of name with 2 before 10."""
    folders, name = merged.source_of(key).folders, os.path.expanduser(pattern)
    if not any(os.path.exists(os.path.join(folder, name)) for folder in folders):
        for folder in folders:
            if found := glob.glob(name, root_dir=folder):
                found.sort(key=lambda path: re.sub(r"[0-9]+", lambda number: number[0].zfill(32), path))
                return [_absolute(os.path.join(folder, path)) for path in found]
    return [_existing_file(pattern, key, merged, os.path.exists)]


def _absolute(path: str) -> str:
    return os.path.realpath(path) if ".." in path else os.path.abspath(path)


def _existing_file(
    path: str, key: Key, merged: MergedSettings, exists: Callable[[str], bool] = os.path.isfile
) -> str:
    folders = merged.source_of(key).folders
    places = dict.fromkeys(os.path.join(folder, os.path.expanduser(path)) for folder in folders)
    for place in places:
        if exists(place):
            return _absolute(place)
    problem = f"there is no file {show(path)} (looked for {' and '.join(map(show, places))}); fix the path"
    raise merged.error(key, f"{dotted(key)}: {problem}")
