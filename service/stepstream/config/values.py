"""The types of settings. Each takes a Python value, or text as people type it, and pydantic checks it.

A type also carries its JSON schema, which has those spellings, for `json_schema` to put together.
"""

import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
)

from stepstream.config import spellings
from stepstream.config.messages import broken_rule
from stepstream.config.parse import FLAGS
from stepstream.support.units import parse_count, parse_duration, parse_real

T = TypeVar("T")
MAX_COUNT = 2**63 - 1


def must_be(what: str) -> WrapValidator:
    """Gives one message for all the ways in which a value can break its type's constraints."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {what}") from None

    return WrapValidator(validate)


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _null_words(value: Any) -> Any:
    return None if isinstance(value, str) and _word(value) in ("none", "null", "") else value


def _ratio(value: Any) -> Any:
    match = re.fullmatch(r"(\d{1,4}) ?/ ?([1-9]\d{0,3})", value) if isinstance(value, str) else None
    return int(match[1]) / int(match[2]) if match else _word(value)


def _flag_words(value: Any) -> Any:
    """Reads `yes`, `off` and the like as flags, with false as null."""
    flag = FLAGS.get(_word(value), value) if isinstance(value, str) else value
    return None if flag is False else flag


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else value


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ValueError("must be a path")
    return os.fsdecode(value)


def _text_env_vars(settings: dict[str, Any]) -> dict[str, Any]:
    if isinstance(variables := settings.get("env_vars"), Mapping):  # Ray takes only text here.
        settings["env_vars"] = {str(k): "" if v is None else str(v) for k, v in variables.items()}
    return settings


Nullable = Annotated[T | None, BeforeValidator(_null_words), spellings.Also(spellings.NULL_WORDS)]
Choice = Annotated[T, BeforeValidator(_word), spellings.AnyCase()]
Flag = Annotated[Choice[bool], must_be("true or false"), spellings.Also(spellings.FLAG)]
Whole = Annotated[int, BeforeValidator(parse_count), spellings.Number(spellings.COUNT)]
Natural = Annotated[Whole, Field(ge=0, le=MAX_COUNT)]
Count = Annotated[Whole, Field(ge=1, le=MAX_COUNT)]
CountOrZero = Annotated[
    Count,
    WrapValidator(lambda v, check: 0 if _null_words(v) is None else check(v)),
    spellings.Also({"type": "null"}, spellings.NULL_WORDS),
]
Real = Annotated[
    float, Field(allow_inf_nan=False), BeforeValidator(parse_real), spellings.Number(spellings.REAL)
]
Fraction = Annotated[Real, Field(ge=0, le=1), must_be("a number from 0 to 1, written like 0.5 or 1e-3")]
Share = Annotated[Real, Field(gt=0, lt=1), must_be("a number above 0 and below 1, such as 0.5")]
Duration = Annotated[
    float, Field(allow_inf_nan=False), BeforeValidator(parse_duration), spellings.Number(spellings.DURATION)
]
GpuShare = Annotated[  # Ray counts resources in ten-thousandths.
    Literal["auto"] | Annotated[Real, Field(ge=0, le=0)] | Annotated[Real, Field(ge=0.0001, le=1)],
    BeforeValidator(_ratio),
    must_be("auto, 0, or a worker's share of one GPU, 0.0001 to 1; raise workers.count to use more GPUs"),
    spellings.Also(spellings.words("auto"), spellings.RATIO),
]
Name = Annotated[
    str,
    Field(max_length=200, pattern=r"^\P{Cc}*[^\s\p{Cc}]\P{Cc}*$"),
    BeforeValidator(_number_as_text),
    must_be("one line of 1 to 200 characters, or null for a unique name"),
    WithJsonSchema(spellings.TEXT),
]
PathText = Annotated[str, BeforeValidator(_path), WithJsonSchema(spellings.TEXT)]
Paths = Annotated[
    Nullable[PathText | Annotated[tuple[PathText, ...], Field(min_length=1)]],
    must_be("a path, a pattern such as weights/*.bin, or a list of those"),
]
Folder = Annotated[
    str,
    Field(pattern=re.compile(r"(?s)^(?!.*://)")),
    must_be("a folder, not a URL; on a cluster, mount one on every node"),
    BeforeValidator(_path),
    WithJsonSchema(spellings.TEXT | {"pattern": "^(?!.*://)"}),
]
Id = Annotated[
    Callable[..., Any] | Annotated[PathText, AfterValidator(str.strip), Field(min_length=1, max_length=8192)],
    must_be("a name, module:function, file.py:function or, from Python, a function"),
    WithJsonSchema({"type": "string", "minLength": 1}),
]
Randomizer = Annotated[
    Nullable[Annotated[Literal[True] | Id, must_be("true, false or the id of a function")]],
    BeforeValidator(_flag_words),
    spellings.Also({"type": "boolean"}),
]
InfoNames = Annotated[
    Nullable[Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]],
    must_be("a list of names in the environment's info, such as [success], or null"),
    WithJsonSchema({"anyOf": [{"type": "array", "items": spellings.TEXT}, spellings.TEXT, {"type": "null"}]}),
]
Kwargs = Annotated[
    dict[str, Any],
    BeforeValidator(lambda value: {} if value is None else value),
    must_be("a mapping of names to values, such as {size: 8}"),
    WithJsonSchema({"type": ["object", "null"]}),
]
RuntimeEnv = Annotated[Kwargs, AfterValidator(_text_env_vars)]


def count(low: int, high: int = MAX_COUNT) -> Callable[[Any], int]:
    """A reader of a count that is given outside a config. It raises the broken rule as a ValueError."""
    adapter: TypeAdapter[int] = TypeAdapter(Annotated[Whole, Field(ge=low, le=high)])

    def read(value: Any) -> int:
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            raise ValueError(broken_rule(error.errors()[0])) from None

    return read
