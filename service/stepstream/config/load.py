"""From a file, a dict or a Config, and overrides, to a checked Config."""

import glob
import operator
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from stepstream.config.checks import replay_faults, with_enough_capacity, with_env_defaults, worker_faults
from stepstream.config.containers import map_leaves
from stepstream.config.merge import MergedSettings, SettingsSource, assign
from stepstream.config.messages import Key, broken_rule, dotted, show
from stepstream.config.schema import Config
from stepstream.errors import ConfigError
from stepstream_workers.loading.ids import Kind, check_id

ConfigSource = str | os.PathLike[str] | Mapping[str, object] | Config | None
Overrides = Mapping[str, object] | Sequence[str] | None

_MAX_FAULTS_SHOWN = 5
_FOLDERS = ("replay", "prefill"), ("replay", "offline", "data"), ("record", "dir"), ("checkpoint", "dir")
"""The paths that start at the working directory, not at the config's file."""


def load_config(
    source: ConfigSource = None,
    overrides: Overrides = None,
    *,
    replay: bool = True,
    suites: bool = True,
    relative: bool = True,
) -> Config:
    """Reads and checks a config, without starting anything. Neither argument is changed.

    Args:
        source: A YAML or JSON file, nested dicts, a Config, or None for the defaults. A file may be UTF-8 or
            UTF-16, with a BOM and any line ending. It may take 16 MB, or 64 MB with its aliases written out.
        overrides: Nested dicts, dotted keys, or `key=value` strings. They win over `source`.
        replay: False skips the rules that only a run with replay needs.
        suites: False accepts an environment suite that is not installed on this machine.
        relative: False refuses a relative folder for data or checkpoints, as it means nothing on a cluster.

    Returns:
        The settings, with every path made absolute.

    Raises:
        ConfigError: Naming the key, its value, the rule and the fix.

    Example:
        ```python
        config = stepstream.load_config({"env": "pendulum-control"}, ["replay.capacity=500k"])
        ```
    """
    merged = MergedSettings()
    settings, base = _read(map_leaves(_from_omegaconf, source))
    merged.add(settings, base)
    for layer in _override_layers(map_leaves(_from_omegaconf, overrides)):
        merged.add(layer, SettingsSource(base.folders[::-1]))

    _resolve_references(_validate(merged), merged, suites=suites, relative=relative)
    config = with_env_defaults(_validate(merged))
    faults = list(worker_faults(config, has_replay=replay))
    if replay:
        config = with_enough_capacity(config)
        faults += replay_faults(config)
    if faults:
        key, message = faults[0]
        raise merged.error(tuple(key.split(".")), message)
    return config


def text_ids(config: Config) -> list[tuple[Key, str, Kind]]:
    """Each id that is given as text, with its key and the kind of thing that it names."""
    ids: list[tuple[Key, object, Kind]] = [(("policy", "id"), config.policy.id, "policy")]
    for at, env in ((("env",), config.env), (("eval", "env"), config.eval.env)):
        ids += [
            ((*at, "id"), env.id if "id" in env.model_fields_set else None, "env"),
            ((*at, "obs_to_array"), env.obs_to_array, "function"),
            ((*at, "randomize"), env.randomize, "function"),
            *(
                ((*at, "wrappers", index, "id"), each.id, "function")
                for index, each in enumerate(env.wrappers)
            ),
        ]
    return [(key, id, kind) for key, id, kind in ids if isinstance(id, str)]


def weight_files(config: Config) -> tuple[str, ...]:
    """`policy.weights`, however many it names."""
    weights = config.policy.weights or ()
    return (weights,) if isinstance(weights, str) else weights


def _from_omegaconf(value: object) -> object:
    """Hydra's DictConfig or ListConfig as plain containers, and anything else as it is."""
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except omegaconf.errors.OmegaConfBaseException as error:
            raise ConfigError(f"the DictConfig cannot be resolved: {' '.join(str(error).split())}") from None
    return value


def _read(given: object) -> tuple[object, SettingsSource]:
    """The settings that a ConfigSource holds, and where they came from."""
    if isinstance(given, Mapping | Config | None):
        return given, SettingsSource((Path.cwd(),))
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(f"a config is a path, a dict or a Config, not {show(given)}")
    from stepstream.config.parse import read_file  # Only text needs YAML, which is slow to import.

    return read_file(Path(os.path.expanduser(given)))


def _override_layers(overrides: object) -> list[object]:
    if isinstance(overrides, Mapping | None):
        return [overrides]
    settings = [overrides] if isinstance(overrides, str) else overrides
    if not isinstance(settings, Sequence) or not all(isinstance(setting, str) for setting in settings):
        raise ConfigError(f"overrides are a dict or a list of key=value strings, not {show(overrides)}")
    from stepstream.config.parse import parse_override

    return list(map(parse_override, settings))


def _validate(merged: MergedSettings) -> Config:
    try:
        return Config.model_validate(merged.data)
    except ValidationError as error:
        faults = error.errors()[:_MAX_FAULTS_SHOWN]
    raise ConfigError("\n".join(str(merged.error(fault["loc"], broken_rule(fault))) for fault in faults))


def _resolve_references(config: Config, merged: MergedSettings, *, suites: bool, relative: bool) -> None:
    """Checks the ids, and makes the paths in `merged` absolute, so that any process can follow them."""
    for key, id, kind in text_ids(config):
        file, _, function = id.rpartition(":")
        if file.endswith(".py"):
            id = f"{_find(file, key, merged)[0]}:{function}"
            assign(merged.data, key, id)
        try:
            # A runtime_env may bring the workers a suite that is not installed here.
            check_id(id, kind, extras=suites and not config.runtime_env)
        except ValueError as error:
            raise merged.error(key, f"{dotted(key)}: {error}") from None
    if files := [
        file for each in weight_files(config) for file in _find(each, ("policy", "weights"), merged)
    ]:
        merged.data["policy"]["weights"] = files[0] if len(files) == 1 else files
    for key in _FOLDERS:
        if (path := operator.attrgetter(dotted(key))(config)) and "://" not in path:
            if not (relative or os.path.isabs(path)):
                raise merged.error(
                    key,
                    f"{dotted(key)}={path} is relative to this machine, and the job runs on the cluster; "
                    "give an absolute path that every node shares",
                )
            assign(merged.data, key, os.path.abspath(os.path.expanduser(path)))


def _find(path: str, key: Key, merged: MergedSettings) -> list[str]:
    """The file or folder of that name. Weights may also be all that match it, in order, with 2 before 10."""
    folders, name = merged.source_of(key).folders, os.path.expanduser(path)
    for pattern in (glob.escape(name), name) if key[-1] == "weights" else (glob.escape(name),):
        for folder in folders:
            if found := [os.path.join(folder, each) for each in glob.glob(pattern, root_dir=folder)]:
                found.sort(key=lambda each: re.sub(r"[0-9]+", lambda number: number[0].zfill(32), each))
                return [os.path.realpath(each) if ".." in each else os.path.abspath(each) for each in found]
    places = " and ".join(dict.fromkeys(show(os.path.join(folder, name)) for folder in folders))
    raise merged.error(
        key, f"{dotted(key)}: there is no file {show(path)} (looked for {places}); fix the path"
    )
