"""Single values as people type them. Each rule takes text or a Python value, and raises what it expected."""

import difflib
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

Rule = Callable[[Any], Any]

FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SCALES = {"": 1, "k": 10**3, "K": 10**3, "m": 10**6, "M": 10**6, "G": 10**9, "B": 10**9}
_NUMBER = re.compile(r"([-+]?(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d{1,3})?) ?([kKmMGB]?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,' \u00a0\u202f]\d{3})+")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` most likely misspells, if any is close."""
    matches = difflib.get_close_matches(word.lower().replace("-", "_"), list(known), n=1)
    return matches[0] if matches else None


def _decimal(value: Any) -> Decimal | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return Decimal(int(value))
    if isinstance(value, numbers.Real):
        return Decimal(float(value)) if math.isfinite(value) else None
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value.strip())):
        return Decimal(match[1].replace("_", "")) * _SCALES[match[2]]
    return None


def parse_count(value: Any) -> int:
    """The whole number meant by `1000000`, `1_000_000`, `1,000,000`, `1e6` or `1M`. A bool is not one."""
    if isinstance(value, str):
        value = value.strip()
        if _AMBIGUOUS.fullmatch(value):
            raise ValueError(f"is ambiguous; write {value.replace('.', '_')} if the point marks thousands")
        if _GROUPED.fullmatch(value):
            value = re.sub(r"\D", "", value)
    number = _decimal(value)
    if number is None or number != number.to_integral_value():
        raise ValueError("must be a whole number, such as 8, 100k or 1e6")
    return int(number)


def count(low: int, high: int = 2**63 - 1) -> Rule:
    def rule(value: Any) -> int:
        number = parse_count(value)
        if number < low:
            raise ValueError(f"must be at least {low}")
        if number > high:
            raise ValueError(f"must be at most {high:_}")
        return number

    return rule


def real(low: float, high: float = math.inf, *, above: bool = False) -> Rule:
    """A finite number from `low` to `high`; with `above`, not `low` itself."""
    bounds = f"above {low:g}" if above else f"of at least {low:g}"
    if high < math.inf:
        bounds = f"from {low:g} to {high:g}"

    def rule(value: Any) -> float:
        exact = _decimal(value)
        if exact is None:
            raise ValueError(f"must be a number {bounds}, written like 0.5 or 1e-3")
        number = float(exact)
        if not (low <= number <= high and math.isfinite(number)) or (above and number == low):
            raise ValueError(f"must be a number {bounds}")
        return number

    return rule


def optional(inner: Rule) -> Rule:
    """Also takes null, and Python's spelling of it."""
    return lambda value: None if value is None or _is_word(value, "none", "null", "") else inner(value)


def choice(*words: str) -> Rule:
    def rule(value: Any) -> str:
        if _is_word(value, *words):
            return str(value).strip().lower()
        near = nearest(str(value), words)
        raise ValueError(f"must be one of {', '.join(words)}" + (f"; did you mean {near}?" if near else ""))

    return rule


def _is_word(value: Any, *words: str) -> bool:
    return isinstance(value, str) and value.strip().lower() in words


def flag(value: Any) -> bool:
    if _is_word(value, *FLAGS):
        return FLAGS[value.strip().lower()]
    if isinstance(value, str | int) and value in (0, 1, "0", "1"):
        return bool(int(value))
    raise ValueError("must be true or false")


def gpus(value: Any) -> str | float:
    if _is_word(value, "auto"):
        return "auto"
    fraction = re.fullmatch(r"(\d{1,4}) ?/ ?([1-9]\d{0,3})", value) if isinstance(value, str) else None
    share = _decimal(int(fraction[1]) / int(fraction[2]) if fraction else value)
    # Ray counts resources in ten-thousandths.
    if share is None or not (share == 0 or Decimal("0.0001") <= share <= 1):
        raise ValueError(
            "must be auto, 0, or each worker's share of one GPU, from 0.0001 to 1; "
            "raise workers.count to use more GPUs"
        )
    return float(share)


def name(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError("must be text, or null for a unique name")
    text = str(value)
    if not text.strip() or len(text) > 200 or any(unicodedata.category(c) in ("Cc", "Cs") for c in text):
        raise ValueError("must be one line of 1 to 200 characters, or null for a unique name")
    return text


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ValueError("must be a path")
    return os.fsdecode(value)


def folder(value: Any) -> str:
    if "://" in (text := path(value)):
        raise ValueError("must be a folder, not a URL; on a cluster, mount one on every node")
    return text


def identifier(value: Any) -> Any:
    if callable(value):
        return value
    if isinstance(value, str | os.PathLike) and os.fsdecode(value).strip():
        return path(value).strip()
    raise ValueError("must be a name, module:function, file.py:function or, from Python, a function")


def randomizer(value: Any) -> Any:
    if isinstance(value, bool) or _is_word(value, *FLAGS):
        return flag(value) or None
    return identifier(value)


def keywords(value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError("must map names to values, such as {size: 8}")
    return dict(value)


def runtime_env(value: Any) -> dict[str, Any]:
    settings = keywords(value)
    variables = settings.get("env_vars")
    if isinstance(variables, Mapping):  # Ray takes only text here.
        settings["env_vars"] = {str(k): "" if v is None else str(v) for k, v in variables.items()}
    return settings
