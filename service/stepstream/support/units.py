"""Counts, sizes and durations, as people type them and as they read them.

A parser takes text or a Python number. Its ValueError is the rest of a sentence that starts with the value.
"""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from rich import filesize

_COUNT_SUFFIXES = {"": 1, "k": 10**3, "K": 10**3, "m": 10**6, "M": 10**6, "G": 10**9, "B": 10**9}
_TIME_SUFFIXES = _COUNT_SUFFIXES | {"s": 1, "m": 60, "h": 3600}
_NUMBER = re.compile(r"([-+]?(?:\d[\d_]*+\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d{1,3})?) ?([a-zA-Z]*)")
_MAX_DIGITS = 400
_AGENTS_SHOWN = 8
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,' \u00a0\u202f]\d{3})+")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def parse_count(value: object, *, low: float = -math.inf, high: float = math.inf) -> int:
    """The whole number meant by `1000000`, `1_000_000`, `1,000,000`, `1e6` or `1M`. A bool is not one."""
    if isinstance(value, str):
        value = value.strip()
        if _AMBIGUOUS.fullmatch(value):
            raise ValueError(f"is ambiguous; write {value.replace('.', '_')} if the point marks thousands")
        if _GROUPED.fullmatch(value):
            value = re.sub(r"\D", "", value)
    number = _exact(value, _COUNT_SUFFIXES)
    if number is None or number != number.to_integral_value():
        raise ValueError("must be a whole number, such as 8, 100k or 1e6")
    if not low <= int(number) <= high:
        raise ValueError(f"must be at least {low:_}" if int(number) < low else f"must be at most {high:_}")
    return int(number)


def parse_real(value: object) -> float:
    """The number meant by `0.5`, `1e-3` or `2k`."""
    if (number := _exact(value, _COUNT_SUFFIXES)) is None:
        raise ValueError("must be a number, written like 0.5 or 1e-3")
    return float(number)


def parse_duration(value: object) -> float:
    """The seconds meant by `90`, `90s`, `1.5m` or `2h`."""
    if (seconds := _exact(value, _TIME_SUFFIXES)) is None:
        raise ValueError("must be a number of seconds, or a duration such as 30s, 5m or 1.5h")
    if str(value).rstrip().endswith("M"):
        raise ValueError("ends in M, which is ambiguous; write m for minutes, or e6 for millions of seconds")
    return float(seconds)


def _exact(value: object, suffixes: Mapping[str, int]) -> Decimal | None:
    """The number that `value` is or spells, or None if that is not a finite number."""
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return Decimal(int(value))
    if isinstance(value, numbers.Real):
        return Decimal(float(value)) if math.isfinite(value) else None
    match = _NUMBER.fullmatch(value.strip()) if isinstance(value, str) and len(value) < _MAX_DIGITS else None
    return Decimal(match[1].replace("_", "")) * suffixes[match[2]] if match and match[2] in suffixes else None


def short_count(number: float) -> str:
    """A count in a few characters, such as `1.25M`."""
    for scale, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:.2f}{unit}"
    return f"{number:.0f}"


def short_size(nbytes: int) -> str:
    """A size in a few characters, such as `1.3 MB`."""
    return filesize.decimal(nbytes)


def counted(number: float, noun: str) -> str:
    """A number with its noun, such as `1 lane` or `1,024 lanes`."""
    return f"{number:,.12g} {noun}{'' if number == 1 else 's'}"


def by_agent(returns: Sequence[float]) -> str:
    """Each agent's return, to follow their mean: ` (by agent 0.25, -0.25)`. Without agents it is empty."""
    shown = [f"{value:.4g}" for value in returns[:_AGENTS_SHOWN]] + ["..."] * (len(returns) > _AGENTS_SHOWN)
    return f" (by agent {', '.join(shown)})" if shown else ""
