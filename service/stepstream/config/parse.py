"""From YAML or JSON text to nested dicts.

An unquoted value stays text, as `Unquoted`, for its key's own type to read. So `name: 007` and `envs: 010`
mean what they say, which they would not under any of YAML's schemas.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from stepstream.config.merge import SettingsSource
from stepstream.config.messages import Key, clip, dotted, show
from stepstream.config.values import Unquoted
from stepstream.errors import ConfigError

_MAX_BYTES = 16 << 20
_MAX_EXPANDED_BYTES = 4 * _MAX_BYTES
_BYTES_PER_VALUE = 32
_MAX_KEY_PARTS = 16  # Of a deeper key, only the start is tracked.
_INT = r"[-+]?[0-9][0-9_]{0,999}"
_TAGS: dict[type[yaml.Node], tuple[str, ...]] = {
    yaml.ScalarNode: ("?", "str", "int", "float", "bool", "null"),
    yaml.SequenceNode: ("seq", "python/tuple"),
    yaml.MappingNode: ("map",),
}
_FIXES = {
    r"^ *\t": "indent with spaces",
    r"^```": "remove the ``` lines",
    r"^\s*//": "start a comment with #",
    "\u00a0": "replace the no-break space, here or just above, with a plain one",
}


class _TextError(Exception):
    """A fault in a config's text: the problem, and then its line, from 1, if that is known."""


class _Loader(yaml.BaseLoader):
    """PyYAML's reader of nodes. It gives the tag `?` to a scalar that has neither quotes nor a tag."""


_Loader.add_implicit_resolver("?", re.compile(""), None)


def read_file(path: Path) -> tuple[object, SettingsSource]:
    """The settings in a file, and their source. Raises ConfigError."""
    source = SettingsSource((path.absolute().parent, Path.cwd()), path, lambda: _key_lines(data))
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigError(f"{path} is over {_MAX_BYTES >> 20} MB, too large for a config; check the path")
        settings = _parse(data)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}; check the path") from None
    except _TextError as error:
        raise source.error((), *error.args) from None
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{path} must hold `key: value` lines, but holds {show(settings)}")
    return settings, source


def parse_override(setting: str) -> dict[str, object]:
    """The setting in `key=value`. Only quotes and brackets bring in YAML, so `run #2: retry` is text."""
    name, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not name:
        raise ConfigError(f"the override {clip(setting)!r} is not key=value; write it like workers.count=4")
    is_yaml = re.fullmatch(r"(?s)'.*'|\".*\"", text) or (text.startswith(("{", "[")) and name != "name")
    try:
        return {name: _parse(text.encode(errors="surrogateescape")) if is_yaml else _unquoted(text)}
    except _TextError as error:
        raise ConfigError(f"the override {clip(setting)!r}: {error.args[0]}") from None


def _parse(data: bytes) -> object:
    # A key that is given twice is left to YAML too, which can name its line.
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(data, parse_int=Unquoted, parse_float=Unquoted, object_pairs_hook=_unique)
    return _parse_yaml(data, {})


def _key_lines(data: bytes) -> dict[Key, int]:
    """The line on which each key stands, for messages."""
    lines: dict[Key, int] = {}
    with contextlib.suppress(_TextError):
        _parse_yaml(data, lines)
    return lines


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return mapping


def _unquoted(text: str) -> Unquoted | None:
    return None if text in ("", "~", "null", "Null", "NULL") else Unquoted(text)


def _parse_yaml(data: bytes, lines: dict[Key, int]) -> object:
    if re.match(rb"(\xef\xbb\xbf)?\s*{", data):  # YAML allows tabs between braces, but PyYAML does not.
        data = data.expandtabs(1)
    try:
        documents = [node for node in yaml.compose_all(data, _Loader) if node.value or node.tag != "?"]
        if len(documents) > 1:
            raise _error(documents[1], "a second document starts; remove the --- above it")
        if sum(map(_expanded_bytes, documents)) > _MAX_EXPANDED_BYTES:
            raise _TextError(
                f"with its aliases written out it is over {_MAX_EXPANDED_BYTES >> 20} MB; keep data in a file"
            )
        return _value(documents[0], (), lines) if documents else None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        assert mark is not None and mark.buffer is not None
        # The cause may be above.
        near = "\n".join(mark.buffer.splitlines()[max(mark.line - 2, 0) : mark.line + 1])
        fixes = (fix for cause, fix in _FIXES.items() if re.search(cause, near, re.MULTILINE))
        fix = next(fixes, "check indents, colons and quotes")
        raise _TextError(f"not valid YAML: {clip(str(error.problem))}; {fix}", mark.line + 1) from None
    except (OverflowError, ValueError) as error:  # PyYAML lets these out for an escape such as \U99999999.
        raise _TextError(f"not valid YAML: {error}") from None
    except yaml.reader.ReaderError as error:
        problem = "this is not UTF-8 text; save the file as UTF-8"
        if error.encoding == "unicode" and error.character:
            problem = f"YAML does not allow character {error.character:#06x}; remove it"
        raise _TextError(problem, data.count(b"\n", 0, error.position) + 1) from None
    except RecursionError:
        raise _TextError("it nests without end; does an alias contain itself?") from None


def _expanded_bytes(root: yaml.Node) -> int:
    """About the memory that a document takes once every alias in it is a copy."""

    @functools.cache
    def size(node: yaml.Node | tuple[yaml.Node, yaml.Node]) -> int:
        parts = node if isinstance(node, tuple) else node.value
        return _BYTES_PER_VALUE + (len(parts) if isinstance(parts, str) else sum(map(size, parts)))

    return size(root)


def _value(node: yaml.Node, key: Key, lines: dict[Key, int]) -> object:
    """The value of a node at `key`. Each key below it is noted in `lines`."""
    lines.setdefault(key, node.start_mark.line + 1)
    if (tag := node.tag.removeprefix("tag:yaml.org,2002:")) not in _TAGS[type(node)]:
        raise _error(node, f"{dotted(key)} has the tag {clip(tag)}; write a plain value instead")
    if isinstance(node, yaml.MappingNode):
        return dict(_pairs(node, key, lines))
    if not isinstance(node, yaml.ScalarNode):
        return [_value(item, (*key, index), lines) for index, item in enumerate(node.value)]
    if re.search("[\ud800-\udbff]", node.value):
        raise _error(node, f"{dotted(key)} has a pair of \\u escapes, as only JSON may; type the character")
    if tag == "str":
        return node.value
    return _unquoted(re.sub(f"^{_INT}$", r"\g<0>.0", node.value) if tag == "float" else node.value)


def _pairs(node: yaml.Node, key: Key, lines: dict[Key, int]) -> Iterator[tuple[str | int, object]]:
    """A mapping's keys and values, of which the later win. Those of its `<<` come first, in reverse."""
    if not isinstance(node, yaml.MappingNode) or any(
        type(name) is not yaml.ScalarNode for name, _ in node.value
    ):
        raise _error(node, "a key must be plain text, and << takes only mappings; check the brackets")
    merges = [(name, value) for name, value in node.value if name.value == "<<" and not name.style]
    for _, bases in reversed(merges):
        for base in reversed(bases.value) if isinstance(bases, yaml.SequenceNode) else [bases]:
            yield from _pairs(base, key, lines)
    seen: dict[str, int] = {}
    for name, value in (pair for pair in node.value if pair not in merges):
        if node.flow_style and name.value.isdecimal() and name.end_mark.index == value.end_mark.index:
            raise _error(name, "between braces a comma ends a value; write numbers as 1_000 or 0.5")
        is_int = not name.tag.endswith(":str") and re.fullmatch(_INT, name.value)
        read = int(name.value.replace("_", "")) if is_int else name.value
        child = (*key, *name.value.split("."))[:_MAX_KEY_PARTS]
        if str(read) in seen:
            raise _error(name, f"{dotted(child)} is given twice (first on line {seen[str(read)]}); keep one")
        seen[str(read)] = lines[child] = name.start_mark.line + 1
        yield read, _value(value, child, lines)


def _error(node: yaml.Node, problem: str) -> _TextError:
    return _TextError(problem, node.start_mark.line + 1)
