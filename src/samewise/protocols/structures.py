"""OpenAI's `response_format` and TGI's `grammar`, in each form that their clients send, as `structured_outputs`."""

from contextlib import suppress
from typing import Any

from samewise.errors import InputError, brief
from samewise.protocols.dialect import Json, RequestBody, merge_setting
from samewise.settings.kinds import MAX_JSON_DEPTH, load_json

_TYPES = ("text", "json_object", "json_schema", "json", "regex")
# OpenAI's key, TGI's and InferenceClient's, llama.cpp's, and the one beside a type of the same name.
_CONTENT_KEYS = ("json_schema", "value", "schema", "regex")
_LABELS = ("name", "description", "strict")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "$defs", "definitions")


def merge_structure(settings: Json, field: str, given: Json | None, notices: list[str]) -> None:
    if not given:
        return
    parts = RequestBody(given)
    kind = parts.take("type", object)
    if kind not in _TYPES:
        raise InputError(f"The type of {field} is {brief(kind)}, but must be one of {', '.join(_TYPES)}.")
    contents = {key: value for key in _CONTENT_KEYS if (value := parts.take(key, object)) is not None}
    parts.drop(*_LABELS)
    parts.ignore_rest(notices, within=field)
    if len(contents) > 1:
        raise InputError(f"{field} has both {' and '.join(contents)}. Give only one.")
    if contents and kind == "text":
        raise InputError(f"{field} has {next(iter(contents))}, but the type text. Give it the type json_schema.")
    if not contents and kind in ("json_schema", "regex"):
        raise InputError(f"{field} has the type {kind}, but no value. Give the schema or the pattern as value.")
    if kind != "text":
        merge_setting(settings, "structured_outputs", _structure(kind, next(iter(contents.values()), None)), field)


def _structure(kind: object, content: Any) -> Json:
    if kind == "regex":
        return {"regex": content}
    if content is None:
        return {"json_object": True}
    if isinstance(content, str):
        with suppress(ValueError, RecursionError):  # The setting's own check says what is wrong with the text.
            content = load_json(content, MAX_JSON_DEPTH)
    # OpenAI wraps a schema with its name. JSON Schema itself has neither key.
    if isinstance(content, dict) and content.keys() & {"schema", "name"}:
        content = content.get("schema", {key: value for key, value in content.items() if key not in _LABELS})
    return {"json": _with_object_types(content)}


def _with_object_types(schema: Any) -> Any:
    """To TGI, what has properties and no type is an object. To the standard it may as well be a string."""
    if isinstance(schema, list):
        return list(map(_with_object_types, schema))
    if not isinstance(schema, dict):
        return schema
    typed = schema | {key: _with_object_types(schema[key]) for key in _SUBSCHEMAS if key in schema}
    for key in _NAMED_SUBSCHEMAS:
        if isinstance(schema.get(key), dict):
            typed[key] = {name: _with_object_types(each) for name, each in schema[key].items()}
    if schema.keys() & {"properties", "required"} and not schema.keys() & {"type", "enum", "const"}:
        typed["type"] = "object"
    return typed
