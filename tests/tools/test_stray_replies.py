"""Replies that only look like calls or reasoning, and calls that only nearly are. Nothing may be lost in silence."""

import json

import pytest
from trl import chat_template_utils

from samewise import LLM, InputError
from tests.support.tools import QUESTION, TEMPLATES, WEATHER, chat_model, function

AUTO = {"tools": [WEATHER], "tool_choice": "auto"}
CODER_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture
def reply(script):
    """The content, the calls and whether a notice says not_parsed. A stream must give the same."""

    def read(llm, text, messages=QUESTION, **options):
        script.says(text, text)
        [result], deltas = llm.chat(messages, **options), [each.outputs[0] for each in llm.stream(messages, **options)]
        [whole] = result.outputs
        assert "".join(delta.content for delta in deltas) == whole.content
        assert [call for delta in deltas for call in delta.tool_calls] == whole.tool_calls
        calls = [json.loads(call.function.arguments) for call in whole.tool_calls]
        return whole.content, calls, any(notice.code == "not_parsed" for notice in result.notices)

    return read


@pytest.mark.parametrize(
    ("structure", "text"),
    [({"regex": r"\n?a,b\n"}, "\na,b\n"), ({"choice": [" yes", " no"]}, " yes"), (None, "return 1\n")],
)
def test_content_keeps_its_own_white_space_after_reasoning(chatty, reply, structure, text):
    assert reply(chatty("qwen3").llm, f"<think>x</think>\n\n{text}", structured_outputs=structure) == (text, [], False)


@pytest.mark.parametrize(
    ("name", "text", "structure"),
    [
        ("llama3", '{"layers": [{"name": "weather", "parameters": {"k": 3}}]}', {"json": {"type": "object"}}),
        ("llama3", 'See {"name": "get_user", "parameters": {"id": "int"}} as asked.', None),
        ("hermes", '{"a": "<tool_call>"}', {"json": {"type": "object"}}),
    ],
)
def test_what_only_looks_like_a_call_is_content(chatty, reply, name, text, structure):
    assert reply(chatty(name).llm, text, **AUTO, structured_outputs=structure) == (text, [], False)


@pytest.mark.parametrize(
    ("name", "reasoning", "text"),
    [
        ("qwen3.5", "</think>", '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'),
        ("qwen3.5", "</think>", CODER_CALL.replace("Oslo", "Oslo\n<parameter=days>\n2")),
        ("mistral", "", "[TOOL_CALLS]weather[ARGS]oops"),
        ("gemma4", "", "<|tool_call>weather{days:2}<tool_call|>"),
        ("llama3", "", '{"name": "weather", "arguments": {}}'),
        ("llama3", "", '{"name": "wether", "parameters": {}}'),
    ],
)
def test_a_malformed_call_stays_content_with_a_notice(chatty, reply, name, reasoning, text):
    assert reply(chatty(name).llm, reasoning + text, **AUTO) == (text, [], True)


def test_a_call_in_reasoning_that_never_closes_gets_a_notice(chatty, reply):
    assert reply(chatty("qwen3.5").llm, f"I call.\n{CODER_CALL}", **AUTO) == ("", [], True)


def test_a_call_that_lacks_the_end_of_its_closing_marks_is_read(chatty, reply):
    llm, expected = chatty("qwen3.5").llm, ("", [{"city": "Oslo"}], False)
    assert reply(llm, "</think>" + CODER_CALL.removesuffix("\n</tool_call>"), **AUTO) == expected
    assert reply(llm, "</think>" + CODER_CALL, **AUTO, stop="</tool_call>") == expected


@pytest.mark.parametrize(("written", "value"), [("1.50", "1.50"), ("15", 15)])
def test_an_argument_gets_one_of_its_types(chatty, reply, written, value):
    tools = [function("weather", city={"anyOf": [{"type": "string"}, {"type": "integer"}]})]
    assert reply(chatty("qwen3.5").llm, "</think>" + CODER_CALL.replace("Oslo", written), tools=tools)[1] == [
        {"city": value}
    ]


def test_a_call_that_the_final_message_has_begun(chatty, reply):
    llm, begun = chatty("hermes").llm, [*QUESTION, {"role": "assistant", "content": 'So.\n<tool_call>\n{"name":'}]
    options = {"tools": [WEATHER], "continue_final_message": True, "add_generation_prompt": False}
    rest = ' "weather", "arguments": {"days": 2}}\n</tool_call>'
    assert reply(llm, rest, begun, **options) == ("", [{"days": 2}], False)
    with pytest.raises(InputError, match="ends within a tool call"):
        llm.chat(begun, **options, tool_choice="required")


def with_response_template(tiny, folder, name):
    template = getattr(chat_template_utils, f"{name}_template")
    chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    model = chat_model(tiny, folder, "qwen3", response_template=template)
    return LLM(model.name, chat_template=chat_template, enable_speculation=False)


def test_a_response_templates_reasoning_comes_only_before_the_content(tiny, tmp_path, reply):
    text = "Models write <think> before they reason. Then they answer."
    assert reply(with_response_template(tiny, tmp_path, "qwen3"), text) == (text, [], False)


def test_text_for_which_a_response_template_has_no_place(tiny, tmp_path, reply):
    llm, thought = with_response_template(tiny, tmp_path, "gptoss"), "<|channel|>analysis<|message|>hm<|end|>"
    stray, final = '<|start|>assistant<|channel|>other<|message|>{"city":"O"}', "<|channel|>final<|message|>No."
    assert reply(llm, thought + stray, **AUTO)[0] == stray
    assert reply(llm, f"{thought}<|start|>assistant{final}", **AUTO) == ("No.", [], False)
    assert reply(llm, f"<|channel|>commentary<|message|>Let me see<|end|>{final}", **AUTO) == ("No.", [], True)
    [result] = llm.chat(QUESTION, structured_outputs={"choice": ["a"]})
    assert any("cannot reason" in notice for notice in result.notices)
