"""The schemas that pydantic writes, and large ones."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from samewise import InputError


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Tricky(pydantic.BaseModel):
    """Its keys and constants look like keywords."""

    propertyNames: bool
    pattern: Literal["(?=x)"]


def answers(tiny, schema, **settings):
    llm = tiny("gpt2").llm
    # Closing marks are favoured, so that a random model comes to an end.
    bias = dict.fromkeys((llm.get_tokenizer().encode(mark)[0] for mark in '"]}'), 4)
    [result] = llm.generate(
        "one",
        structured_outputs={"json": schema},
        **{"n": 6, "seed": 0, "max_tokens": 200, "logit_bias": bias, **settings},
    )
    return [json.loads(output.text) for output in result.outputs], result.notices


@pytest.mark.parametrize(
    ("kind", "unenforced"),
    [
        (set[Colour], "uniqueItems"),
        (frozenset[bool], "uniqueItems"),
        (pathlib.Path, "the format 'path'"),
        (tuple[pathlib.Path, pathlib.Path, bytes], "the format 'binary', the format 'path'"),
        (pydantic.SecretStr, "the format 'password'"),
        (pydantic.UUID4, "the format 'uuid4'"),
        (pydantic.IPvAnyAddress, "the format 'ipvanyaddress'"),
        (list[fractions.Fraction], "the format 'fraction'"),
        (dict[uuid.UUID, bool], "propertyNames"),
        (Annotated[str, pydantic.Field(pattern=r"\bno\b")], "the pattern"),
        (dict[Colour, bool], None),
        (Annotated[dict[Colour, bool], pydantic.Field(min_length=2)], None),
        (dict[Literal["a"], dict[Colour, bool]], None),
        (collections.OrderedDict[Colour, bool], None),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], None),
        (tuple[datetime.date, uuid.UUID, ipaddress.IPv4Address, decimal.Decimal], None),
        (Tricky, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_can_be_enforced_is_and_the_rest_is_named(tiny, kind, unenforced):
    schema = pydantic.TypeAdapter(kind).json_schema()
    found, notices = answers(tiny, schema)
    if unenforced:
        [notice] = notices
        assert (notice.code, f"but for {unenforced}" in notice) == ("not_applied", True), notice
        schema = {key: value for key, value in schema.items() if key not in ("uniqueItems", "pattern")}
    else:
        assert notices == []
    for value in found:
        jsonschema.validate(value, schema)


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (pydantic.TypeAdapter(dict[Colour, bool]).json_schema(), {"red", "blue"}),
        (pydantic.TypeAdapter(dict[Level, bool]).json_schema(), {"1", "2"}),
        ({"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": {"const": 0}}, {"a", "b"}),
    ],
    ids=["enum", "integers", "pattern"],
)
def test_a_mappings_keys_are_held_to_their_names(tiny, schema, keys):
    found, notices = answers(tiny, schema, n=40, logit_bias=None, temperature=9)
    assert ({key for value in found for key in value}, notices) == (keys, [])


@pytest.mark.parametrize(
    ("schema", "unenforced"),
    [
        ({"patternProperties": {"^(?!x)": {}}, "additionalProperties": False}, "patternProperties"),
        ({"patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
        ({"propertyNames": {"enum": ["a", "b", "c"]}, "minProperties": 2}, "minProperties"),
    ],
    ids=["look-around", "overlap", "minimum"],
)
def test_a_sound_object_is_not_called_invalid(tiny, schema, unenforced):
    found, [notice] = answers(tiny, {"type": "object", **schema}, n=1, temperature=1)
    assert (type(found[0]), f"but for {unenforced}." in notice) == (dict, True)


def test_what_has_properties_is_an_object(tiny):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    assert answers(tiny, schema) == ([{"a": 1}] * 6, [])


def optional_keys(count):
    keys = {f"key{number}": {"type": "boolean"} for number in range(count)}
    return {"type": "object", "properties": keys, "additionalProperties": False}


def test_many_optional_keys_or_alternatives(tiny):
    found, _ = answers(tiny, optional_keys(510), logit_bias=None)
    assert any(found)
    for value in found:
        jsonschema.validate(value, optional_keys(510))
    grammar = "start: " + " | ".join(f'"{number}"' for number in range(2500))
    assert int(tiny("gpt2").llm.generate("one", structured_outputs={"grammar": grammar})[0].outputs[0].text) < 2500


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (optional_keys(4097), "4097 optional keys, and the limit is 4096"),
        ({"type": "string", "pattern": "("}, "not a valid JSON schema"),
        ({"patternProperties": {"(": {}}}, "not a valid JSON schema"),
        ({"$ref": "#/$defs/missing"}, "not a valid JSON schema"),
    ],
    ids=["size", "pattern", "keys", "reference"],
)
def test_what_cannot_run_is_refused_at_once(tiny, schema, words):
    with pytest.raises(InputError, match=words):
        answers(tiny, schema)
