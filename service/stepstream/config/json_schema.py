"""The JSON schema of a config file, for editors.

Pydantic makes it from the models, so a new key appears by itself. This adds the short forms that `merge`
takes: a bare value for a section, an empty section, dotted keys, and one wrapper for a list. It knows nothing
of ids, files or the rules that span keys.
"""

import json

from pydantic.json_schema import JsonSchemaValue

from stepstream.config.schema import Config, Section, ShortSection
from stepstream.config.values import words

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
"""Pydantic leaves a bound under its own name where a validator comes before it."""


def json_schema() -> JsonSchemaValue:
    """The schema, in draft 7, the newest that editors all support."""
    schema: JsonSchemaValue = json.loads(
        json.dumps(Config.model_json_schema()),
        object_hook=lambda each: {_BOUNDS.get(key, key): value for key, value in each.items()},
    )
    sections = schema["$defs"]
    _add_short_forms(Config, schema, sections)
    wrappers = sections["EnvConfig"]["properties"]["wrappers"]
    sections["EnvConfig"]["properties"]["wrappers"] = {"anyOf": [wrappers, wrappers["items"]]}
    sections["ReplayConfig"]["properties"]["sequence"]["anyOf"].append(words("none", "null"))
    about = {"title": "A stepstream config", "description": "A run's settings. Each key has a default."}
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | schema | about


def _add_short_forms(model: type[Section], schema: JsonSchemaValue, sections: JsonSchemaValue) -> None:
    schema.pop("required", None)  # Such a key may be given elsewhere, dotted.
    is_short = issubclass(model, ShortSection)
    schema["type"] = ["object", "null", *(["string", "number", "boolean"] if is_short else [])]
    if is_short:
        schema |= {"if": {"type": ["object", "null"]}, "else": _ref(model, next(iter(model.model_fields)))}
    keys = {r"\.".join(key): _ref(section, key[-1]) for key, section in model.all_keys()}
    keys |= {rf"{key}\..+": {} for key in keys if key.endswith(("kwargs", "runtime_env"))}
    # As patterns, dotted keys are checked but not offered beside the plain ones.
    schema["patternProperties"] = {f"^{key}$": each for key, each in keys.items() if r"\." in key}
    for inner in model.sections().values():
        _add_short_forms(inner, sections[inner.__name__], sections)


def _ref(model: type[Section], name: str) -> JsonSchemaValue:
    return {"$ref": f"#/$defs/{model.__name__}/properties/{name}"}
