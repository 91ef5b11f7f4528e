"""YAML or JSON text to nested dicts, with the line of each key.

Values stay text, for each key's own rule to read: so `name: 007` and `envs: 010` mean what they say. Only in
free-form sections, which have no rules, is a value's type taken from its spelling.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from stepstream.config.values import FLAGS
from stepstream.errors import ConfigError

Key = tuple[str | int, ...]

_MAX_BYTES = 16 << 20
_MAX_VALUES = 1_000_000  # Aliases multiply, so the file's size does not bound this.
_PLAIN = "plain"
_YAML_TAG = "tag:yaml.org,2002:"
_NULLS = ("", "~", "null", "Null", "NULL")
_INT = re.compile(r"[-+]?[0-9][0-9_]*")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?")


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


def read_file(path: Path) -> tuple[Any, dict[Key, int]]:
    """The file's content, and the line on which each key stands."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigError(f"{path} is over {_MAX_BYTES >> 20} MB, too large for a config; check the path")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    reader = _Reader(str(path), has_lines=True)
    return reader.read(text, ()), reader.lines


def read_setting(setting: str) -> tuple[str, Any]:
    """The dotted key and the value of one `key=value`."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not key:
        raise ConfigError(f"the override {setting!r} is not key=value; write it like workers.count=4")
    path: Key = tuple(key.split("."))
    # Only brackets and quotes bring in YAML: `name=run #2: retry` is text.
    if text.startswith(("{", "[", '"', "'")):
        try:
            value = _Reader(f"the override {setting!r}", has_lines=False).read(text, path)
        except ConfigError:
            if path != ("name",):
                raise
            return key, text
        return key, text if path == ("name",) and not isinstance(value, str) else value
    return key, _scalar(text, path)


def _scalar(text: str, key: Key) -> Any:
    if text in _NULLS:
        return None
    free_form = "kwargs" in key or key[:1] == ("runtime_env",)
    return _by_spelling(text) if free_form and key[:2] != ("runtime_env", "env_vars") else text


def _by_spelling(text: str) -> Any:
    word = text.lower()
    if text == "None":
        return None
    if word in FLAGS:
        return FLAGS[word]
    if _INT.fullmatch(text):
        return int(text.replace("_", ""))
    if re.fullmatch(r"[-+]?0x[0-9a-f]+", word):
        return int(word, 16)
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    if word in (".inf", "+.inf", "-.inf", ".nan"):
        return float(word.replace(".", ""))
    return text


def _likely_fix(text: str, mark: Any) -> str:
    """From the line where parsing failed and the one before, which is often the cause."""
    near = "\n".join(text.splitlines()[max(mark.line - 1, 0) : mark.line + 1]) if mark else ""
    causes = {
        r"^ *\t": "indent with spaces",
        r"^```": "remove the ``` lines",
        r"^\s*//": "start a comment with #",
        "\u00a0": "replace the no-break space, here or on the line above, with a plain one",
    }
    fixes = (fix for pattern, fix in causes.items() if re.search(pattern, near, re.MULTILINE))
    return next(fixes, "check indents, colons and quotes")


class _Composer(yaml.BaseLoader):
    """Marks the scalars that have neither quotes nor a tag."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return _PLAIN
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


class _Reader:
    def __init__(self, label: str, *, has_lines: bool) -> None:
        self._label = label
        self._has_lines = has_lines
        self._values = 0
        self.lines: dict[Key, int] = {}

    def read(self, text: str, key: Key) -> Any:
        if text.lstrip().startswith("{"):  # JSON may be indented with tabs, which YAML forbids.
            text = text.replace("\t", " ")
        try:
            documents = [
                node
                for node in yaml.compose_all(text, _Composer)
                if not (node.tag == _PLAIN and node.value == "")
            ]
            if len(documents) > 1:
                raise self._error(
                    documents[1].start_mark, "a second document starts; remove the --- above it"
                )
            return self._convert(documents[0], key) if documents else None
        except yaml.MarkedYAMLError as error:
            problem = f"not valid YAML: {error.problem}; {_likely_fix(text, error.problem_mark)}"
            raise self._error(error.problem_mark, problem) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConfigError(
                f"{self._label}, line {line}: YAML does not allow character {error.character:#06x}; remove it"
            ) from None
        except RecursionError:
            raise ConfigError(f"{self._label} nests without end; does an alias contain itself?") from None

    def _error(self, mark: Any, problem: str) -> ConfigError:
        line = f", line {mark.line + 1}" if self._has_lines and mark else ""
        return ConfigError(f"{self._label}{line}: {problem}")

    def _convert(self, node: yaml.Node, key: Key) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise self._error(node.start_mark, f"over {_MAX_VALUES:_} values; keep data in a file of its own")
        tag = node.tag.removeprefix(_YAML_TAG)
        if isinstance(node, yaml.MappingNode) and tag == "map":
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode) and tag in ("seq", "python/tuple"):
            for index, item in enumerate(node.value):
                self.lines[(*key, index)] = item.start_mark.line + 1
            return [self._convert(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            if tag == "str":  # JSON writes a rare character as a pair of escapes.
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            if tag in (_PLAIN, "int", "float", "bool", "null"):
                value = _scalar(node.value, key)
                return float(value) if tag == "float" and isinstance(value, int) else value
        raise self._error(node.start_mark, f"{dotted(key)} has the tag {tag}; write a plain value instead")

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        seen: dict[Any, int] = {}
        for name_node, value_node in node.value:
            mark = name_node.start_mark
            if not isinstance(name_node, yaml.ScalarNode):
                raise self._error(mark, "a key must be plain text; remove its brackets")
            name, plain = name_node.value, name_node.tag == _PLAIN
            if plain and name == "<<":
                bases = self._convert(value_node, key)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self._error(mark, "<< merges mappings only; point it at one")
                    inherited = base | inherited
                continue
            child = (*key, *name.split("."))
            if plain and "kwargs" in key[:-1] and _INT.fullmatch(name):
                name = _by_spelling(name)
            if name in seen:
                first = f" (first on line {seen[name]})" if self._has_lines else ""
                raise self._error(mark, f"{dotted(child)} is given twice{first}; keep one")
            seen[name] = self.lines[child] = mark.line + 1
            own[name] = self._convert(value_node, child)
        return inherited | own
