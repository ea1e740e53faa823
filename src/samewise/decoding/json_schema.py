"""Turns a JSON schema into a grammar, and says which of its demands the grammar does not enforce."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from samewise.errors import InputError, Notice, brief, some

Schema = dict[str, Any]

MAX_OPTIONAL_KEYS = 4096  # The time to compile an object grows with the square of their number.
_MAX_SPELT_OUT = 1 << 18  # Characters. Each key gets its own copy of the values' schema.
_MOST_NAMED = 8
_OPTIONS: Any = {
    # Without a bound on blanks, a small model fills its whole length with them.
    "whitespace_pattern": r"[ \n]{1,2}",
    "whitespace_flexible": True,
    "lenient": True,  # What llguidance cannot enforce is then a warning.
}
# The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_APPLICATORS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("type", "title", "description")


def to_grammar(schema: Schema) -> tuple[dict[str, Any], list[str]]:
    """An entry of llguidance's list of grammars, and the demands that it does not enforce."""
    root = json.loads(json.dumps(schema))  # A copy to rewrite.
    unenforced: list[str] = []
    for part in subschemas(root):
        _restate(part, root)
        _check_size(part)
        unenforced += _drop_unenforceable(part)
    grammar = _compile(root)
    is_invalid, warnings = LLMatcher.validate_grammar_with_warnings(grammar)
    unenforced += [] if is_invalid else [demand for warning in warnings for demand in _demands_in(warning)]
    return json.loads(grammar)["grammars"][0], unenforced


def describe_unenforced(subject: str, demands: list[str]) -> list[Notice]:
    named = some(dict.fromkeys(demands), _MOST_NAMED)
    return [Notice("not_applied", f"{subject} enforces the schema but for {named}. Check the text.")] * bool(demands)


def subschemas(schema: Any) -> Iterator[Schema]:
    """Each before its own parts, so that the caller may rewrite it. A constant or a key's name is not a schema."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            parts = list(value.values())
        else:
            parts = (value if isinstance(value, list) else [value]) if keyword in _APPLICATORS else []
        for part in parts:
            yield from subschemas(part)


def _compile(schema: Schema) -> str:
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), _OPTIONS)


def _restate(schema: Schema, root: Schema) -> None:
    """In the form that llguidance enforces."""
    # The standard would let it be a string as well, but to TGI, and to whoever wrote it, it is an object.
    if schema.keys() & {"properties", "required"} and not schema.keys() & {"type", "enum", "const"}:
        schema["type"] = "object"
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if "propertyNames" in schema:
        _spell_out_names(schema, root)
    if (keys := _only_keys(schema)) and schema.get("minProperties") == len(keys):
        schema.setdefault("required", keys)


def _drop_unenforceable(schema: Schema) -> Iterator[str]:
    """Takes out and names the sound demands for which llguidance would refuse the whole schema."""
    if _is_beyond_llguidance(schema.get("pattern")):
        yield f"the pattern {brief(schema.pop('pattern'))}"
    patterns = schema.get("patternProperties")
    are_sound = isinstance(patterns, dict) and all(map(_is_sound, patterns))
    # It also refuses patterns that overlap.
    if patterns and are_sound and _is_refused({"type": "object", "patternProperties": dict.fromkeys(patterns, True)}):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)  # It would now apply to their keys too.
        yield "patternProperties"
    least, required = schema.get("minProperties"), schema.get("required", [])
    if isinstance(least, int) and isinstance(required, list) and len(required) + 1 < least <= len(_only_keys(schema)):
        del schema["minProperties"]
        yield "minProperties"


def _only_keys(schema: Schema) -> list[str]:
    """Those of an object that may have no others."""
    keys = schema.get("properties")
    return list(keys) if isinstance(keys, dict) and schema.get("additionalProperties") is False else []


def _spell_out_names(schema: Schema, root: Schema) -> None:
    """Says with `properties` or `patternProperties` what `propertyNames` says, where they can."""
    names = _dereferenced(schema["propertyNames"], root)
    if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties"}:
        return
    demands = {keyword: value for keyword, value in names.items() if keyword not in _ANNOTATIONS}
    listed = [demands["const"]] if "const" in demands else demands.get("enum")
    values = schema.get("additionalProperties", True)
    if len(demands) == 1 and isinstance(listed, list):
        # pydantic lists an IntEnum's members as numbers, and reads them from texts.
        keys = (name if isinstance(name, str) else json.dumps(name) for name in listed)
        if len(listed) * len(json.dumps(values)) > _MAX_SPELT_OUT:
            return
        schema |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
    elif demands.keys() == {"pattern"} and not _is_beyond_llguidance(demands["pattern"]):
        schema |= {"patternProperties": {str(demands["pattern"]): values}, "additionalProperties": False}
    elif demands:
        return
    del schema["propertyNames"]


def _dereferenced(schema: Any, root: Schema) -> Any:
    """Follows a reference to one of the root's definitions, which is how pydantic names an enum."""
    match schema:
        case {"$ref": str(reference), **rest} if not rest and reference.count("/") == 2:
            origin, section, name = reference.split("/")
            if origin == "#" and isinstance(definitions := root.get(section), dict):
                return definitions.get(name, schema)
    return schema


def _is_beyond_llguidance(pattern: Any) -> bool:
    """A sound pattern that looks around or refers back. A broken one stays, and is refused."""
    return isinstance(pattern, str) and _is_refused({"type": "string", "pattern": pattern}) and _is_sound(pattern)


def _is_refused(schema: Schema) -> bool:
    return LLMatcher.validate_grammar_with_warnings(_compile(schema))[0]


def _is_sound(pattern: str) -> bool:
    try:
        return bool(re.compile(pattern))
    except (re.error, RecursionError, OverflowError):
        return False


def _check_size(schema: Schema) -> None:
    keys, required = schema.get("properties"), schema.get("required")
    if not isinstance(keys, dict):
        return
    optional = len(keys) - (len(required) if isinstance(required, list) else 0)
    if optional > MAX_OPTIONAL_KEYS:
        raise InputError(
            f"An object of the schema has {optional} optional keys, and the limit is {MAX_OPTIONAL_KEYS}. "
            "Require some of them, or split it."
        )


def _demands_in(warning: str) -> list[str]:
    """A warning of llguidance's, in the schema's own words."""
    if name := re.match(r"Unknown format: (.*?)(?: \(\d+ times\))?$", warning, re.DOTALL):
        return [f"the format {brief(name[1])}"]
    if warning.startswith("Unimplemented keys"):
        return re.findall(r'"([\w$]+)"', warning)
    if warning.startswith("oneOf"):
        return ["oneOf, which is read as anyOf"]
    return ["minProperties and maxProperties" if warning.startswith("min/maxProperties") else brief(warning)]
