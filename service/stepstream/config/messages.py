"""How keys, values and broken rules are worded in a config error. No value makes a message long or slow."""

import difflib
import re
import reprlib
from collections.abc import Iterable

from pydantic_core import ErrorDetails

Key = tuple[str | int, ...]
"""The path to a setting: `env.wrappers[0].id` is `("env", "wrappers", 0, "id")`."""
_RULES = {
    "missing": "{key} is missing and has no default; add it",
    "greater_than_equal": "{key}={value} must be at least {ge:g}",
    "greater_than": "{key}={value} must be above {gt:g}",
    "less_than_equal": "{key}={value} must be at most {le:_}",
    "value_error": "{key}={value} {error}",
}
"""The wording of Pydantic's errors, by their type."""


def clip(text: str, most: int = 200) -> str:
    """`text`, without its middle if it has over `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def dotted(key: Key) -> str:
    """A key as users write it."""
    return clip("".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip("."))


def show(value: object) -> str:
    """A value on one short line, spelled as in YAML."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return clip(
        value if isinstance(value, str) and value.isprintable() and value.strip() else reprlib.repr(value)
    )


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` most likely misspells, if any is `cutoff` alike, from 0 to 1."""
    return next(iter(difflib.get_close_matches(clip(word).lower().replace("-", "_"), known, 1, cutoff)), None)


def broken_rule(fault: ErrorDetails) -> str:
    """One of Pydantic's errors, as a sentence that gives the key, its value and the rule."""
    key, value, context = dotted(fault["loc"]), show(fault["input"]), fault.get("ctx", {})
    if fault["type"] in _RULES:
        return _RULES[fault["type"]].format(key=key, value=value, **context)
    if fault["type"] != "literal_error":
        return f"{key}={value} {fault['msg'].replace('Input should', 'must')}"
    words = re.findall(r"'(\w+)'", context["expected"])
    near = nearest(value, words)
    return f"{key}={value} must be one of {', '.join(words)}" + (f"; did you mean {near}?" if near else "")
