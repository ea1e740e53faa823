"""From what a region of tool calls holds to names and arguments, with the types that each tool's schema gives them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from samewise.settings.kinds import MAX_JSON_DEPTH, is_text, nests_deeper
from samewise.tokenization.conversation import function_of

Schema = Mapping[str, Any]

_MOST_REFERENCES = 8
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Some templates print a value with `str`.
_JSON_TYPES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object",
}  # fmt: skip


class ParsedCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


def read_calls(value: Any, schemas: Mapping[str, Schema], *, has_types: bool) -> list[ParsedCall]:
    """Raises ValueError. Unless the format `has_types`, it writes 5 and "5" alike."""
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        raise ValueError("it holds no calls")
    return [_read_call(function_of(item), schemas, has_types) for item in items]


def check_tags_closed(calls: list[ParsedCall], schemas: Mapping[str, Schema], key_tag: str | None) -> None:
    """Raises ValueError if an argument is missing, and its tag lies within another: a closing tag was left out."""
    for call in calls if key_tag else ():
        given, properties = json.loads(call.arguments), schemas.get(call.name, {}).get("properties")
        missing = [key for key in properties if key not in given] if isinstance(properties, dict) else []
        if any(str(key_tag).replace("KEY", key) in str(value) for key in missing for value in given.values()):
            raise ValueError("an argument is not closed")


def _read_call(call: Mapping[str, Any], schemas: Mapping[str, Schema], has_types: bool) -> ParsedCall:
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    arguments = json.loads(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
    if not (name and is_text(name) and isinstance(arguments, dict)) or nests_deeper(arguments, MAX_JSON_DEPTH):
        raise ValueError("a call needs a name, and an object of arguments")
    root = schemas.get(str(name), {})
    properties = root.get("properties")
    for key, schema in properties.items() if isinstance(properties, dict) else ():
        if isinstance(arguments.get(key), str):
            arguments[key] = _typed(arguments[key], set(_types_of(schema, root)), has_types)
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ParsedCall(str(name), text if is_text(text) else json.dumps(arguments))


def _typed(text: str, types: set[str], has_types: bool) -> Any:
    if has_types and "string" in types:
        return text
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text), strict=False)
        kind = _JSON_TYPES[type(value)]
        is_number = kind in ("integer", "number") and not types.isdisjoint(("integer", "number"))
        if kind == "number" and "number" not in types and "string" in types:
            return text
        if is_number or (kind in types and kind != "string"):
            return value
    return text


def _types_of(schema: Any, root: Schema, depth: int = 0) -> Iterator[str]:
    if not isinstance(schema, dict) or depth > _MOST_REFERENCES:
        return
    yield from (each for each in _as_list(schema.get("type")) if isinstance(each, str))
    constants = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    yield from (_JSON_TYPES.get(type(each), "string") for each in constants)
    yield from ["null"] * bool(schema.get("nullable"))
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in _as_list(schema.get(keyword))]
    for part in (*parts, referent(schema, root)):
        yield from _types_of(part, root, depth + 1)


def referent(schema: Schema, root: Schema) -> Any:
    """What its `$ref` names within the root, or None."""
    if not isinstance(reference := schema.get("$ref"), str) or not reference.startswith("#"):
        return None
    found: Any = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
