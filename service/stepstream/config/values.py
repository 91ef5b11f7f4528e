"""The types of settings. Each takes a Python value, or text as people type it, and Pydantic checks it.

A type also carries those spellings as JSON schema, since an editor reads `8` as a number but `1M` as text.
Its patterns keep to what JavaScript and Python both understand.
"""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetJsonSchemaHandler,
    GetPydanticSchema,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from stepstream.config.containers import map_leaves
from stepstream.config.messages import show
from stepstream.support.units import parse_count, parse_duration, parse_real

T = TypeVar("T")
MAX_COUNT = 2**63 - 1
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d{1,3})?"
_RATIO = r"(\d{1,4}) ?/ ?([1-9]\d{0,3})"
_BYTES = r"[\d.] ?([kKmMgGtT]i?)?[bB]\s*$"
_TEXT = {"type": ["string", "number", "boolean"]}
"""In a config file `007` and `no` are text wherever text is expected, whatever an editor takes them for."""


class Unquoted(str):
    """A value that was written without quotes, in a file or an override."""


def must_be(what: str) -> WrapValidator:
    """An annotation that gives one message for all the ways in which a value can break its type."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        with contextlib.suppress(ValidationError):
            return handler(value)
        raise ValueError(f"must be {what}")

    return WrapValidator(validate)


def also(*others: JsonSchemaValue) -> GetPydanticSchema:
    """An annotation that tells an editor of the other forms that a type takes."""
    return GetPydanticSchema(None, lambda core, handler: {"anyOf": [handler(core), *others]})


def words(*known: str) -> JsonSchemaValue:
    """The schema of text that is one of these words, in any case."""
    return _text("|".join(re.sub("[a-z]", lambda c: f"[{c[0].upper()}{c[0]}]", word) for word in known))


def _text(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}


def _in_any_case(core: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
    """A Literal's schema. Its words stay listed, for an editor to offer."""
    return {"anyOf": [handler(core), words(*handler(core)["enum"])]}


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _null_words(value: object) -> object:
    return None if isinstance(value, str) and _word(value) in ("none", "null", "") else value


def _ratio(value: object) -> object:
    match = re.fullmatch(_RATIO, value) if isinstance(value, str) else None
    return int(match[1]) / int(match[2]) if match else _word(value)


def _flag_words(value: object) -> object:
    """Reads `yes`, `off` and the like as flags, with false as null."""
    flag = _FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value
    return None if flag is False else flag


def _not_bytes(value: object) -> object:
    if isinstance(value, str) and re.search(_BYTES, value):
        raise ValueError(
            "reads as bytes, but is a number of steps; write it like 500k, 2M or 5e9. "
            "`stepstream check` prints the bytes of a step"
        )
    return value


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ValueError("must be a path")
    return os.fsdecode(value)


def _by_spelling(value: object) -> object:
    """The number, flag or text that an Unquoted spells."""
    if not isinstance(value, Unquoted):
        return value
    word = value.lower()  # No YAML schema will do: 1.1 reads `1e-3` as text and `010` as 8, 1.2 `no` as text.
    if re.fullmatch(r"[-+]?(\.?[0-9][-+0-9_.e]*|0x[0-9a-f]+|\.inf)|\.nan", word):
        with contextlib.suppress(ValueError):
            return int(word.replace("_", ""), 16 if "x" in word else 10)
        with contextlib.suppress(ValueError):
            return float(re.sub(r"_|\.(?=inf|nan)", "", word))
    return None if value == "None" else _FLAGS.get(word, str(value))


def _text_env_vars(settings: dict[str, object]) -> dict[str, object]:
    if isinstance(variables := settings.get("env_vars"), Mapping):  # Ray takes only text here.
        settings["env_vars"] = {
            str(name): "" if value is None else show(value) if isinstance(value, bool) else str(value)
            for name, value in variables.items()
        }
    return settings


Nullable = Annotated[T | None, BeforeValidator(_null_words), also(words("none", "null", ""))]
Choice = Annotated[T, BeforeValidator(_word), GetPydanticSchema(None, _in_any_case)]
Flag = Annotated[
    bool, BeforeValidator(_word), must_be("true or false"), also({"enum": [0, 1]}, words(*_FLAGS, *"tfyn01"))
]
Whole = Annotated[
    int,
    BeforeValidator(parse_count),
    also(_text(_DIGITS + r" ?[kKmMGB]?|[1-9]\d{0,2}([,' \u00a0\u202f]\d{3})+")),
]
Natural = Annotated[Whole, Field(ge=0, le=MAX_COUNT)]
Count = Annotated[Whole, Field(ge=1, le=MAX_COUNT)]
NotBytes = Annotated[  # A count of steps that could be taken for memory, so its `B` is no billion.
    T,
    BeforeValidator(_not_bytes),
    GetPydanticSchema(None, lambda core, own: own(core) | {"not": {"type": "string", "pattern": _BYTES}}),
]
Real = Annotated[
    float, Field(allow_inf_nan=False), BeforeValidator(parse_real), also(_text(f"{_DIGITS} ?[kKmMGB]?"))
]
Fraction = Annotated[Real, Field(ge=0, le=1), must_be("a number from 0 to 1, written like 0.5 or 1e-3")]
Share = Annotated[Real, Field(gt=0, lt=1), must_be("a number above 0 and below 1, such as 0.5")]
Duration = Annotated[
    float, Field(allow_inf_nan=False), BeforeValidator(parse_duration), also(_text(f"{_DIGITS} ?[smhkKGB]?"))
]
CountOrZero = Annotated[
    Count,
    WrapValidator(lambda value, check: 0 if _null_words(value) is None else check(value)),
    also({"type": "null"}, words("none", "null", "")),
]
GpuShare = Annotated[  # Ray counts resources in ten-thousandths.
    Literal["auto"] | Annotated[Real, Field(ge=0, le=0)] | Annotated[Real, Field(ge=0.0001, le=1)],
    BeforeValidator(_ratio),
    must_be("auto, 0, or a worker's share of one GPU, 0.0001 to 1; raise workers.count to use more GPUs"),
    also(words("auto"), _text(_RATIO)),
]
Name = Annotated[
    str,
    Field(max_length=200, pattern=r"^\P{Cc}*[^\s\p{Cc}]\P{Cc}*$", coerce_numbers_to_str=True),
    must_be("one line of 1 to 200 characters, or null for a unique name"),
    WithJsonSchema(_TEXT),
]
PathText = Annotated[str, BeforeValidator(_path), WithJsonSchema(_TEXT)]
Paths = Annotated[
    Nullable[PathText | Annotated[tuple[PathText, ...], Field(min_length=1)]],
    must_be("a path, a pattern such as weights/*.bin, or a list of those"),
]
Folder = Annotated[
    str,
    Field(pattern=re.compile(r"(?s)^(?!.*://)")),
    must_be("a folder, not a URL; on a cluster, mount one on every node"),
    BeforeValidator(_path),
    WithJsonSchema({**_TEXT, "pattern": "^(?!.*://)"}),
]
Id = Annotated[
    Callable[..., object]
    | Annotated[PathText, AfterValidator(str.strip), Field(min_length=1, max_length=8192)],
    must_be("a name, module:function, file.py:function or, from Python, a function"),
    WithJsonSchema({"type": "string", "minLength": 1}),
]
Randomizer = Annotated[
    Nullable[Annotated[Literal[True] | Id, must_be("true, false or the id of a function")]],
    BeforeValidator(_flag_words),
    also({"type": "boolean"}),
]
_Names = Annotated[
    Nullable[Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]],
    WithJsonSchema({"anyOf": [{"type": "array", "items": _TEXT}, _TEXT, {"type": "null"}]}),
]
InfoNames = Annotated[
    _Names, must_be("a list of names in the environment's info, such as [success], or null")
]
LeafNames = Annotated[_Names, must_be("a list of the observation's leaves, such as [pixels], or null")]
AutoFlag = Annotated[
    Literal["auto"] | Flag, BeforeValidator(_word), must_be("true, false or auto"), also(words("auto"))
]
_SPELLED = AfterValidator(lambda mapping: map_leaves(_by_spelling, mapping))
_Mapping = Annotated[
    dict[str, T],
    BeforeValidator(lambda value: {} if value is None else value),
    must_be("a mapping of names to values, such as {size: 8}"),
    WithJsonSchema({"type": ["object", "null"]}),
]
Kwargs = Annotated[_Mapping[object], _SPELLED]
RuntimeEnv = Annotated[_Mapping[Any], AfterValidator(_text_env_vars), _SPELLED]
