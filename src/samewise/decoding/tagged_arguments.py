"""The grammar of a tool's arguments in a format that is not JSON. Numbers, and any JSON within, are llguidance's."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from samewise.decoding.json_schema import Schema
from samewise.decoding.lark import ANY_TEXT, LarkWriter, pattern
from samewise.errors import brief
from samewise.tokenization.replies.calls import referent
from samewise.tokenization.replies.formats import ArgumentSyntax

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}
_UNENFORCED = {
    "string": ("format", "not"),
    "array": ("uniqueItems", "contains", "not"),
    "object": (
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "dependentRequired",
        "if",
        "not",
    ),
}
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"


class TaggedArguments:
    """An object has only the keys that its schema lists, if it lists any."""

    def __init__(self, writer: LarkWriter, syntax: ArgumentSyntax, root: Schema) -> None:
        self._writer, self._syntax, self._root = writer, syntax, root
        self._rules: dict[str, str] = {}

    def write(self) -> str:
        return self._writer.rule(*(self._object(each) for each in self._branches({**self._root, "type": "object"})))

    def _value(self, schema: Any) -> str:
        """With what follows each value."""
        if (key := json.dumps(schema)) not in self._rules:
            name = self._rules[key] = self._writer.declare()
            if not (branches := [self._branch(each) for each in self._branches(schema)]):
                raise ValueError("a schema allows no value")
            self._writer.define(name, " | ".join(branches))
        return self._rules[key]

    def _branches(self, schema: Any, references: tuple[str, ...] = ()) -> Iterator[Schema]:
        """Schemas that each have one constant or one type."""
        if not isinstance(schema, dict):
            yield from self._branches({}) if schema else ()
            return
        keyword = next((each for each in ("$ref", "anyOf", "oneOf", "allOf", "enum") if each in schema), None)
        rest = {key: value for key, value in schema.items() if key != keyword}
        if keyword == "$ref":
            if not isinstance(found := referent(schema, self._root), dict) or schema["$ref"] in references:
                raise ValueError(f"the reference {brief(schema['$ref'])} leads to no schema")
            yield from self._branches(found | rest, (*references, schema["$ref"]))
        elif keyword == "allOf":
            self._writer.unenforced += ["allOf"] * (len(schema["allOf"]) > 1)
            yield from self._branches(rest | schema["allOf"][0], references)
        elif keyword == "enum":
            yield from ({"const": each} for each in schema["enum"])
        elif keyword:
            self._writer.unenforced += ["oneOf, which is read as anyOf"] * (keyword == "oneOf")
            for each in schema[keyword]:
                yield from self._branches(rest | each if isinstance(each, dict) else each, references)
        elif "const" in schema:
            yield schema
        else:
            yield from (schema | {"type": kind} for kind in self._types(schema))

    def _types(self, schema: Schema) -> list[str]:
        stated = schema.get("type") or next((kind for key, kind in _IMPLIED_TYPES.items() if key in schema), None)
        if stated is None:  # Without quotes, only a stated type tells a number from a text.
            return list(_ALL_TYPES) if self._syntax.quote else ["string"]
        return [stated] if isinstance(stated, str) else stated

    def _branch(self, schema: Schema) -> str:
        writer, syntax = self._writer, self._syntax
        if "const" in schema:
            return f"{self._constant(schema['const'])} {writer.marks(syntax.after_value)}"
        if schema["type"] == "string":
            self._note_unenforced(schema)
            end = syntax.quote or syntax.after_value
            return f"{writer.marks(syntax.quote)} {writer.text_until(end, within=self._string(schema))}"
        if syntax.nests and schema["type"] in ("object", "array"):
            return self._object(schema) if schema["type"] == "object" else self._array(schema)
        definitions = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        return f"{writer.json(schema | definitions)} {writer.marks(syntax.after_value)}"

    def _constant(self, value: Any) -> str:
        writer, syntax = self._writer, self._syntax
        if isinstance(value, str):
            return f"{writer.marks(syntax.quote)} {writer.plain(value)} {writer.marks(syntax.quote)}"
        if syntax.nests and isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if syntax.nests and isinstance(value, dict):
            entries = (f"{self._key(key)} {self._constant(each)}" for key, each in value.items())
            return '"{" ' + ' "," '.join(entries) + ' "}"'
        return writer.plain(json.dumps(value, ensure_ascii=False))

    def _string(self, schema: Schema) -> str:
        forms = [ANY_TEXT]
        if schema.keys() & {"minLength", "maxLength"}:
            forms = [pattern(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")]
        if isinstance(regex := schema.get("pattern"), str):
            # It need match only a part, unless it is anchored.
            start, end = "" if regex.startswith("^") else ".*", "" if re.search(r"(?<!\\)\$\Z", regex) else ".*"
            form = pattern(f"{start}(?:{regex.removeprefix('^')[: None if end else -1]}){end}")
            if LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {form}")):
                self._writer.unenforced.append(f"the pattern {brief(regex)}")
            else:
                forms.append(form)
        return " & ".join(forms)

    def _array(self, schema: Schema) -> str:
        self._note_unenforced(schema)
        if first := schema.get("prefixItems"):
            return '"[" ' + ' "," '.join(map(self._value, first)) + ' "]"'
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        self._note_unenforced(schema)
        writer, syntax = self._writer, self._syntax
        separator, required = writer.marks(syntax.separator), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        if not properties and others is not False:
            entry = (
                f"{writer.marks(syntax.before_key)} {_ANY_KEY} {writer.marks(syntax.after_key)} {self._value(others)}"
            )
            entries = f"({entry} ({separator} {entry})*)?"
        else:
            # From the last key back: the rest of the entries when none has come yet, and when one has.
            entries = later = ""
            for key in reversed(self._ordered(properties, schema)):
                entry = f"{self._key(key)} {self._value(properties[key])}"
                is_optional = key not in required
                entries = writer.rule(f"{entry} {later}", *[entries] * is_optional)
                later = writer.rule(f"{separator} {entry} {later}", *[later] * is_optional)
        return f'"{{" {entries} "}}"' if syntax.nests else entries

    def _ordered(self, properties: Schema, schema: Schema) -> list[str]:
        """As the format's templates write them."""
        keys = dict.fromkeys([*schema.get("properties", ()), *properties])
        return sorted(keys, key=str.lower) if self._syntax.sorts_keys else list(keys)

    def _key(self, key: str) -> str:
        return self._writer.plain(self._syntax.before_key + key + self._syntax.after_key)

    def _note_unenforced(self, schema: Schema) -> None:
        self._writer.unenforced += [keyword for keyword in _UNENFORCED[schema["type"]] if schema.get(keyword)]
