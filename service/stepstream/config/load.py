"""From a file, a dict or a Config, and overrides, to a checked Config."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stepstream.config.checks import replay_faults, with_enough_capacity, worker_faults
from stepstream.config.draft import Draft, Origin, show
from stepstream.config.parse import dotted, read_file, read_setting
from stepstream.config.references import resolve_references
from stepstream.config.schema import Config
from stepstream.errors import ConfigError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None
Overrides = Mapping[str, Any] | Sequence[str] | None


def load_config(
    source: ConfigSource = None, overrides: Overrides = None, *, replay: bool = True, suites: bool = True
) -> Config:
    """Reads and checks a config. Its paths come back absolute, and neither argument is changed.

    Args:
        source: a YAML or JSON file, nested dicts, a Config, or None for the defaults.
        overrides: nested dicts, dotted keys, or `key=value` strings. They win over `source`.
        replay: False skips the rules that only a run with replay needs.
        suites: False accepts an environment suite that is not installed on this machine.

    Raises:
        ConfigError: naming the key, its value, the rule and the fix.
    """
    draft, cwd = Draft(), Path.cwd()
    folders: tuple[Path, ...] = (cwd,)
    if isinstance(source, str | os.PathLike):
        file = Path(os.path.expanduser(source))
        folders = (file.absolute().parent, cwd)
        settings, lines = read_file(file)
        if not isinstance(settings, dict | None):
            raise ConfigError(f"{file} must hold `key: value` lines, but holds {show(settings)}")
        draft.merge(settings or {}, Origin(folders, file, lines))
    elif isinstance(source, Mapping | Config):
        draft.merge(source, Origin(folders))
    elif source is not None:
        raise ConfigError(f"a config is a path, a dict or a Config, not {show(source)}")
    for layer in _layers(overrides):
        draft.merge(layer, Origin(folders[::-1]))

    config = resolve_references(_validate(draft), draft, suites=suites)
    faults = list(worker_faults(config))
    if replay:
        config = with_enough_capacity(config)
        faults += replay_faults(config)
    if faults:
        raise draft.error(*faults[0])
    return config


def _layers(overrides: Overrides) -> list[Mapping[str, Any]]:
    if overrides is None:
        return []
    if isinstance(overrides, Mapping):
        return [overrides]
    settings = [overrides] if isinstance(overrides, str) else overrides
    if not isinstance(settings, Sequence) or not all(isinstance(setting, str) for setting in settings):
        raise ConfigError(f"overrides are a dict or a list of key=value strings, not {show(overrides)}")
    return [dict([read_setting(setting)]) for setting in settings]


def _validate(draft: Draft) -> Config:
    try:
        return Config.model_validate(draft.data)
    except ValidationError as error:
        messages = []
        for fault in error.errors()[:5]:
            key = fault["loc"]
            if fault["type"] == "missing":
                message = f"{dotted(key)} is missing and has no default; add it"
            else:
                rule = fault.get("ctx", {}).get("error", fault["msg"])
                message = f"{dotted(key)}={show(fault['input'])} {rule}"
            messages.append(str(draft.error(key, message)))
        raise ConfigError("\n".join(messages)) from None
