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
_SIGNS_OF_A_SCHEMA = {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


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
        structure = _structure(kind, next(iter(contents.values()), None), notices)
        merge_setting(settings, "structured_outputs", structure, field)


def _structure(kind: object, content: Any, notices: list[str]) -> Json:
    if kind == "regex":
        return {"regex": content}
    if content is None:
        return {"json_object": True}
    if isinstance(content, str):
        with suppress(ValueError, RecursionError):  # The setting's own check says what is wrong with the text.
            content = load_json(content, MAX_JSON_DEPTH)
    # OpenAI wraps a schema with its name. JSON Schema itself has neither key.
    if not (isinstance(content, dict) and content.keys() & {"schema", "name"}):
        return {"json": content}
    unlabelled = {key: value for key, value in content.items() if key not in _LABELS}
    if "schema" not in content:
        if not unlabelled.keys() & _SIGNS_OF_A_SCHEMA:
            notices.append("The json_schema has no schema, so the text may be any JSON.")
        return {"json": unlabelled}
    schema = unlabelled.pop("schema")
    RequestBody(unlabelled).ignore_rest(notices, within="json_schema")
    return {"json": schema}
