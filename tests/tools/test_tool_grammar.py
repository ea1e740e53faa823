"""A required, named or strict call is held to its schema, and nothing that the schema allows is shut out."""

import json
import random
from enum import Enum
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from samewise import GenerationError, InputError, SamplingParams
from tests.support.tools import QUESTION, STYLES, WEATHER, as_written, function

Short = Annotated[str, pydantic.Field(max_length=4)]


class Unit(Enum):
    METRIC = "metric"
    METRES = "met"


class Stop(pydantic.BaseModel, extra="forbid"):
    name: Annotated[str, pydantic.Field(pattern=r"^[A-Z][a-z]{1,3}$")]
    next: "Stop | None" = None


class Trip(pydantic.BaseModel):
    days: Annotated[int, pydantic.Field(ge=1, le=14)]
    note: Short | None = None
    pair: tuple[bool, Short] = (True, "")
    route: Annotated[list[Stop], pydantic.Field(min_length=1, max_length=2)]
    size: Literal[1, "big", None] = None
    unit: Unit = Unit.METRIC


TRIP = {
    "type": "function",
    "function": {"name": "trip", "description": "Plans.", "parameters": Trip.model_json_schema()},
}
CLOCK = {"type": "function", "function": {"name": "trip_clock", "description": "Tells the time."}}
CLOCK["function"]["parameters"] = {"type": "object", "properties": {}}
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in (TRIP, CLOCK)}
CALL = ("weather", {"city": "Oslo", "days": 2})


def strict(tool):
    return {**tool, "function": {**tool["function"], "strict": True}}


def plainly(name):
    return {"enable_thinking": False} if STYLES[name].reasons else {}


def calls_of(result):
    return [(call.function.name, json.loads(call.function.arguments)) for call in result.outputs[0].tool_calls]


@pytest.mark.parametrize(
    ("name", "family"), [*((name, "gpt2") for name in STYLES), ("mistral list", "llama"), ("gemma4", "llama")]
)
def test_a_model_that_draws_at_random_makes_only_valid_calls(chatty, name, family):
    model, rng = chatty(name, family), random.Random(name)
    options = {"tools": [TRIP, CLOCK], "chat_template_kwargs": plainly(name)}
    params = SamplingParams(n=12, temperature=30, top_k=-1, max_tokens=4000, seed=rng.randrange(99))
    names = set()
    for choice, parallel in [("required", True), ("required", False), ({"function": {"name": "trip"}}, True)]:
        [result] = model.llm.chat(QUESTION, params, tool_choice=choice, parallel_tool_calls=parallel, **options)
        for output in result.outputs:
            assert (output.finish_reason, output.content) == ("tool_calls", ""), output.text
            assert len(output.tool_calls) == 1 or (parallel and choice == "required")
            for call in output.tool_calls:
                jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
                assert json.loads(call.function.arguments).keys() <= SCHEMAS[call.function.name]["properties"].keys()
                assert choice == "required" or call.function.name == "trip"
                names.add(call.function.name)
        assert not [notice for notice in result.notices if notice.code in ("not_parsed", "not_applied", "ignored")]
    assert names == SCHEMAS.keys()


@pytest.mark.parametrize("name", STYLES)
def test_the_grammar_allows_what_the_template_writes(chatty, script, name):
    model, style = chatty(name), STYLES[name]
    route = [{"name": "Oslo", "next": {"name": "Moss"}}, {"name": "Ski"}]
    trips = [
        {"days": 14, "route": route[1:]},
        {"days": 1, "note": 'a"\n<', "pair": [False, "é"], "route": route, "size": 1, "unit": "met"},
    ]
    calls = [*(("trip", trip) for trip in trips), ("trip_clock", {})]
    variables = {"enable_thinking": True} if style.reasons else {}
    for some in [calls] if style.has_parallel_calls else [[call] for call in calls]:
        text = as_written(model, [TRIP, CLOCK], some, "", "No <tool_call> yet." if style.reasons else None, **variables)
        for choice in ("required", "auto"):
            script.says(text)
            tools = [strict(TRIP), CLOCK]
            [result] = model.llm.chat(QUESTION, tools=tools, tool_choice=choice, chat_template_kwargs=variables)
            assert calls_of(result) == some
            assert result.outputs[0].reasoning == ("No <tool_call> yet." if style.reasons else None)


@pytest.mark.parametrize("name", STYLES)
def test_under_auto_a_strict_tool_leaves_the_text_free_and_holds_the_call(chatty, script, name):
    model, variables = chatty(name), plainly(name)

    def chat(text, tool):
        script.says(text)
        return model.llm.chat(QUESTION, tools=[tool], tool_choice="auto", chat_template_kwargs=variables)[0]

    def written(arguments):
        return as_written(model, [WEATHER], [("weather", arguments)], **variables)

    for text in ("", 'It {"may"} <rain> [today].'):
        [output] = chat(text, strict(WEATHER)).outputs
        assert (output.content, output.finish_reason) == (text, "stop")
    result = chat(f"Let me look. {written(CALL[1])}", strict(WEATHER))
    assert (result.outputs[0].content, calls_of(result)) == ("Let me look.", [CALL])
    for wrong in ({"city": "Oslo"}, {"city": "Oslo", "days": "two"}, {"city": "Oslo", "days": 2, "hours": "all"}):
        assert calls_of(chat(written(wrong), WEATHER)) == [("weather", wrong)]
        with pytest.raises(GenerationError):
            chat(written(wrong), strict(WEATHER))


@pytest.mark.parametrize("name", STYLES)
def test_with_a_structure_the_reply_is_either_calls_or_that_structure(chatty, script, name):
    model, variables = chatty(name), plainly(name)
    schema = {"properties": {"name": {"type": "string"}, "rain": {"type": "boolean"}}, "required": ["rain"]}

    def chat(text):
        script.says(text)
        options = {"tools": [WEATHER], "tool_choice": "auto", "chat_template_kwargs": variables}
        return model.llm.chat(QUESTION, structured_outputs={"json": schema}, **options)[0]

    assert calls_of(chat(as_written(model, [WEATHER], [CALL], **variables))) == [CALL]
    for answer in ('{"rain": true}', '{"name": "Oslo", "rain": true}'):
        [output] = chat(answer).outputs
        assert (output.content, output.tool_calls) == (answer, [])
    with pytest.raises(GenerationError):
        chat("It will.")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("qwen3", "<think>\nHm {\n</think>\n\n"),
        ("qwen3.5", "Hm {\n</think>\n\n"),
        ("gemma4", "<|channel>thought\nHm {<channel|>"),
        ("mistral", "[THINK]Hm {[/THINK]"),
    ],
)
@pytest.mark.parametrize(
    ("structure", "answer"),
    [({"json_object": True}, '{"a": "</think>"}'), ({"choice": ["yes", "no"]}, "no"), ({"regex": r"\d+"}, "12")],
)
def test_structured_output_starts_after_the_reasoning(chatty, script, name, start, structure, answer):
    def chat(text):
        script.says(text)
        return chatty(name).llm.chat(
            QUESTION, structured_outputs=structure, chat_template_kwargs={"enable_thinking": True}
        )[0]

    [output] = chat(start + answer).outputs
    assert (output.reasoning, output.content, output.text) == ("Hm {", answer, answer)
    for wrong in (f"{start}maybe", start[:-9]):
        with pytest.raises(GenerationError):
            chat(wrong)
    if name != "qwen3.5":  # Whose template has opened the reasoning.
        assert chat(answer).outputs[0].content == answer


def test_no_reasoning_may_come_once_the_template_has_closed_it(chatty, script):
    options = {"structured_outputs": {"choice": ["yes"]}, "chat_template_kwargs": {"enable_thinking": False}}
    script.says("<think>a</think>yes")
    with pytest.raises(GenerationError):
        chatty("qwen3").llm.chat(QUESTION, **options)
    assert chatty("qwen3").llm.chat(QUESTION, **options)[0].outputs[0].text == "yes"


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "gemma4"])
def test_a_schemas_faults_are_refused_and_its_unenforced_demands_named(chatty, name):
    def chat(schema):
        tools = [WEATHER, function("odd", value=schema)]
        return chatty(name).llm.chat(QUESTION, tools=tools, tool_choice="required", max_tokens=1)[0]

    for schema in (
        {"type": "strin"},
        {"$ref": "#/$defs/absent"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"enum": []},
    ):
        with pytest.raises(InputError, match="tool odd"):
            chat(schema)
    for schema, demand in [
        ({"type": "string", "pattern": "(?=a)a"}, "pattern"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ]:
        assert any(notice.code == "not_applied" and demand in notice for notice in chat(schema).notices)
