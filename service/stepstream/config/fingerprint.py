"""Fingerprints: the settings that give stored steps their meaning, by dotted key.

A run may resume a checkpoint or a dataset if their fingerprints have no changes between them. `backend` is in
none, so either backend resumes what the other stored.

In kwargs a NaN equals a NaN, and a function counts by its name. An object counts by its `repr` or, where that
holds an address or leaves something out, by the state that pickle would send; inside a set, by its `repr`.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stepstream.config.messages import clip
from stepstream.config.plain import ADDRESS, HASHED, unordered
from stepstream.config.schema import Config

Fingerprint = dict[str, object]

STEP_KEYS = (
    *("seed", "env", "frame_stack", "policy.id", "policy.kwargs"),
    *("workers.count", "workers.envs", "workers.unroll"),
)
"""The keys and sections that decide which steps workers make. Each kind of store adds its own."""
_UNSET = object()


class SettingChange(NamedTuple):
    """A setting that differs, with both values as text for a message."""

    key: str
    now: str
    before: str


def fingerprint(config: Mapping[str, object], keys: tuple[str, ...]) -> Fingerprint:
    """The settings at or under `keys`, out of what `Config.to_dict` gave."""
    prefixes = tuple(f"{key}." for key in keys)
    return {key: value for key, value in _flatten(config, "") if f"{key}.".startswith(prefixes)}


def changes(stored: Mapping[str, object], current: Mapping[str, object]) -> list[SettingChange]:
    """The settings that differ. A key that is newer than `stored` counts only once it leaves its default."""
    defaults = dict(_flatten(Config().to_dict(), ""))
    before, now = ({ADDRESS.sub("", key): value for key, value in side.items()} for side in (stored, current))
    keys = [key for key in before | now if key in before or now[key] != defaults.get(key, _UNSET)]
    found = (_first_change(key, now.get(key, _UNSET), before.get(key, _UNSET)) for key in keys)
    return [change for change in found if change]


def _flatten(value: object, prefix: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping) or (isinstance(value, list) and prefix == "env.wrappers."):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, f"{prefix}{key}.")
    else:
        yield prefix[:-1], value


def _first_change(key: str, now: object, before: object) -> SettingChange | None:
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        inner = ((f"{key}[{index}]", *pair) for index, pair in enumerate(zip(now, before, strict=True)))
    elif isinstance(now, dict) and isinstance(before, dict):
        inner = ((f"{key}.{k}", now.get(k, _UNSET), before.get(k, _UNSET)) for k in before | now)
    else:
        return None if _is_same(now, before) else SettingChange(key, _show(now), _show(before))
    return next(filter(None, (_first_change(*each) for each in inner)), None)


def _is_same(now: object, before: object) -> bool:
    """Whether two values from `plain` mean the same, whichever release stored the older."""
    now, before = _comparable(now), _comparable(before)
    if not (isinstance(now, str) and isinstance(before, str)):
        return type(now) is type(before) and now == before
    if not (new := HASHED.fullmatch(now)):
        return before in (now, ADDRESS.sub("", now))  # The first release's datasets drop all addresses.
    if old := HASHED.fullmatch(before):
        return new[2] == old[2]
    # The first release stored only the `repr`: with its addresses, or with the end of one in capitals.
    before = re.sub(r"(?<=\))[A-F][0-9A-F]*$", "", ADDRESS.sub("", before))
    return unordered(new[1]) == unordered(before)


def _comparable(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # A manifest has these as text, and NaN would not equal itself.
    if isinstance(value, str) and ".py:" in value and not HASHED.fullmatch(value):
        return os.path.basename(value)  # Each Ray job unpacks the user's files in a folder of its own.
    return value


def _show(value: object) -> str:
    return "unset" if value is _UNSET else clip(json.dumps(value, ensure_ascii=False), most=120)
