"""`LLM.chat` with tools and reasoning."""

import json
import random
from pathlib import Path

import pytest

from samewise import LLM, InputError
from tests.real.test_answers import large
from tests.support.engines import inspect
from tests.support.models import SMOL, edit_json
from tests.support.tools import QUESTION, STYLES, TEMPLATES, WEATHER, as_written, chat_model, function

CALLS = [("weather", {"city": "Oslo", "days": 2}), ("weather", {"city": "Oslo", "days": 2})]
SMOL_TEMPLATE = Path(__file__).parents[2] / "examples" / "smollm2_tools.jinja"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def calls_of(output):
    return [(call.function.name, json.loads(call.function.arguments)) for call in output.tool_calls]


def codes(result):
    return [notice.code for notice in result.notices if notice.code != "assumed"]


@pytest.mark.parametrize("name", STYLES)
def test_a_stream_and_a_whole_reply_agree_and_the_reply_goes_back_into_the_prompt(chatty, script, name):
    model, style = chatty(name), STYLES[name]
    calls, reasoning = CALLS[: 1 + style.has_parallel_calls], "Let me see é." if style.reasons else None
    text = as_written(model, [WEATHER], calls, "", reasoning, enable_thinking=True)
    script.says(text, text)
    options = {"tools": [WEATHER], "tool_choice": "auto", **THINKING}
    [whole] = model.llm.chat(QUESTION, **options)[0].outputs
    assert (whole.reasoning, whole.content, calls_of(whole), whole.finish_reason) == (
        reasoning,
        "",
        calls,
        "tool_calls",
    )
    assert len({call.id for call in whole.tool_calls}) == len(calls)
    deltas = [result.outputs[0] for result in model.llm.stream(QUESTION, **options)]
    assert [call for delta in deltas for call in delta.tool_calls] == whole.tool_calls
    assert "".join(delta.reasoning or "" for delta in deltas) == (reasoning or "")
    assert "".join(delta.content for delta in deltas) == ""
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["tool_calls"]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in whole.tool_calls]
    [later] = model.llm.chat([*QUESTION, whole.message, *results], max_tokens=1, **options)
    assert text[:40] in later.prompt
    assert not [notice for notice in later.notices if "leaves out" in notice]


def test_a_calls_id_follows_from_the_request_and_its_seed(chatty):
    llm, tool = chatty("hermes").llm, function("ring")

    def ids(messages=QUESTION, **settings):
        [result] = llm.chat(messages, tools=[tool], tool_choice={"function": {"name": "ring"}}, **settings)
        return [output.tool_calls[0].id for output in result.outputs]

    first = ids(seed=1, temperature=1, n=2)
    assert first == ids(seed=1, temperature=1, n=2)
    assert ids() == ids(seed=5)  # Greedy decoding has no use for a seed.
    others = [
        *ids(seed=2, temperature=1, n=2),
        *ids(),
        *ids([{"role": "user", "content": "Ring."}]),
        *ids(num_beams=2, n=2)[1:],
    ]
    assert len({*first, *others}) == 7


def test_without_tool_choice_a_program_that_reads_the_text_sees_what_it_always_has(chatty, script, tiny):
    text = "<think>\nHm.\n</think>\n\n" + as_written(chatty("hermes"), [WEATHER], CALLS[:1])
    script.says(text)
    [output] = chatty("qwen3").llm.chat(QUESTION, tools=[WEATHER])[0].outputs
    assert (output.text, output.finish_reason, calls_of(output)) == (text, "stop", CALLS[:1])
    for tools in ([WEATHER], [{"anything": "at all"}]):
        [result] = tiny("gpt2").llm.chat(QUESTION, tools=tools, chat_template="{{ messages }}", max_tokens=2)
        assert result.outputs[0].content == result.outputs[0].text
        assert ("not_parsed" in codes(result)) == (tools == [WEATHER])


def test_what_is_not_given_as_a_call_is_named_in_a_notice(chatty, script):
    model = chatty("hermes")

    def chat(text, **options):
        script.says(text)
        [result] = model.llm.chat(QUESTION, **{"tools": [WEATHER], "tool_choice": "auto", **options})
        return result.outputs[0], codes(result)

    two, broken = as_written(model, [WEATHER], CALLS), " So: <tool_call>{'name': 'weather'}</tool_call> "
    output, notices = chat(broken)
    assert (output.content, output.finish_reason, notices) == (broken, "stop", ["not_parsed"])
    output, notices = chat(two, max_tokens=len(model.tokenizer(two).input_ids) - 30)
    assert (calls_of(output), output.finish_reason, notices) == (CALLS[:1], "length", ["not_parsed"])
    assert two.startswith(output.content)
    output, notices = chat(two, parallel_tool_calls=False)
    assert (calls_of(output), notices) == (CALLS[:1], ["ignored"])
    output, notices = chat(two, tools=[function("other")])
    assert (calls_of(output), notices) == (CALLS, ["not_applied"])
    output, notices = chat(two, tool_choice="none")
    assert (output.content, output.tool_calls, notices) == (two, [], [])
    output, notices = chat(two, stop="</tool_call>")
    assert (calls_of(output), output.finish_reason, notices) == (CALLS[:1], "tool_calls", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "always"}, "must be none, auto, required"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto"}}, "must be none, auto, required"),
        ({"tool_choice": {"type": "function", "function": {"name": "wether"}}}, "Did you mean weather"),
        ({"tool_choice": "required", "tools": None}, "no tools"),
        ({"tools": [WEATHER, WEATHER]}, "Two tools are named"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [function("a b")]}, r"name of tools\[0\]"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "schema of an object"),
        ({"tools": [{"name": "f", "strict": "yes"}]}, "strict of f"),
        ({"tools": [{"name": f"f{i}"} for i in range(1025)]}, "limit is 1024"),
        ({"parallel_tool_calls": "no"}, "true or false"),
        ({"tool_choice": "required", "ignore_eos": True}, "needs an EOS"),
        ({"detokenize": False}, "need detokenize"),
        ({"chat_template": TEMPLATES / "glm4moe.jinja"}, "shows no format of tool calls.*tool_call_parser: hermes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_is_refused_before_anything_runs(chatty, options, message):
    llm = chatty("hermes").llm
    steps = inspect(llm, lambda core: core.num_steps)
    with pytest.raises(InputError, match=message):
        llm.chat(QUESTION, **{"tools": [WEATHER], "tool_choice": "auto", **options})
    assert inspect(llm, lambda core: core.num_steps) == steps


def test_reasoning_is_split_only_at_the_start_of_the_reply(chatty, script):
    def chat(name, text, messages=QUESTION, **options):
        script.says(text)
        [output] = chatty(name).llm.chat(messages, **options)[0].outputs
        return output.reasoning, output.content

    assert chat("qwen3", "<think>\n a\nb \n</think>\n\nc <think>d</think>") == ("a\nb", "c <think>d</think>")
    assert chat("qwen3", " a <think>b</think> ") == (None, " a <think>b</think> ")
    assert chat("qwen3", "<think>cut") == ("cut", "")
    assert chat("qwen3.5", "a</think>b") == ("a", "b")
    assert chat("qwen3.5", "a</think>b", chat_template_kwargs={"enable_thinking": False}) == (None, "a</think>b")
    assert chat("qwen3", "a", [{"role": "user", "content": "What is <think>"}]) == (None, "a")
    assert chat("hermes", "<think>a</think>b") == (None, "<think>a</think>b")
    begun = [*QUESTION, {"role": "assistant", "content": "It", "reasoning_content": "So"}]
    assert chat("qwen3", " it is.</think>Yes", begun, continue_final_message="reasoning_content") == (" it is.", "Yes")
    assert chat("qwen3", " will.", begun, continue_final_message=True) == (None, " will.")


def test_the_options_name_a_format_or_turn_reasoning_off(chatty, script, tiny):
    text, plain = '<think>a</think><tool_call>{"name": "weather"}</tool_call>', "{{ tools }}{{ messages[0].content }}"

    def chat(name, **options):
        script.says(text)
        llm = LLM(chatty(name).name, enable_speculation=False, **options)
        [result] = llm.chat(QUESTION, tools=[WEATHER], tool_choice="auto")
        return result.outputs[0].reasoning, result.outputs[0].content, len(result.outputs[0].tool_calls)

    assert chat("hermes", chat_template=plain, tool_call_parser="hermes", reasoning_parser="qwen3") == ("a", "", 1)
    assert chat("qwen3", reasoning_parser="none") == (None, "<think>a</think>", 1)
    assert chat("hermes", chat_template=plain + 'Write <tool_call>{"name": ...') == (None, "<think>a</think>", 1)
    assert chat("qwen3", default_chat_template_kwargs={"enable_thinking": False}) == (None, "<think>a</think>", 1)
    for option in ("tool_call_parser", "reasoning_parser"):
        with pytest.raises(InputError, match=f"{option} is 'pythonic', a format that samewise does not know"):
            LLM(tiny("gpt2").name, **{option: "pythonic"})


def test_a_requests_variables_go_above_the_engines(tiny):
    llm = LLM(
        tiny("gpt2").name,
        chat_template="{{ a }}{{ b }}{{ messages[0].content }}",
        default_chat_template_kwargs={"a": 1, "b": 2},
    )
    assert llm.chat(QUESTION, chat_template_kwargs={"b": 3}, max_tokens=1)[0].prompt == "13Will it rain?"


def test_a_checkpoints_response_template_comes_first(tiny, script, tmp_path, caplog):
    fields = {
        "thinking": {"open": "<|im_start|>", "close": "\n"},
        "tool_calls": {"open": "CALL", "close": ";", "content": "python-call-list", "repeats": True},
        "content": {"close": "<|im_end|>"},
    }
    folder = chat_model(tiny, tmp_path, "qwen3").name

    def load(**changes):
        template = {"start_anchor": "assistant\n", "fields": fields, **changes}
        edit_json(folder / "tokenizer_config.json", response_template=template)
        return LLM(folder, enable_speculation=False, chat_template="{{ tools }}{{ messages }} assistant\n<|im_start|>")

    script.says("Hm.\nSure. CALL[weather(city='Oslo;', days=2, wind=true)];")
    [output] = load().chat(QUESTION, tools=[WEATHER], tool_choice="auto")[0].outputs
    assert (output.reasoning, output.content) == ("Hm.", "Sure.")
    assert calls_of(output) == [("weather", {"city": "Oslo;", "days": 2, "wind": True})]
    with pytest.raises(InputError, match="no grammar"):
        load().chat(QUESTION, tools=[WEATHER], tool_choice="required")
    for broken in ({"version": 2}, {"fields": []}, {"fields": {"content": {"close_pattern": "("}}}):
        caplog.clear()
        assert load(**broken).chat(QUESTION, max_tokens=2)
        assert "cannot use the response_template" in caplog.text


def test_a_required_call_has_the_same_bits_with_drafts_and_in_a_batch(chatty):
    model, rng = chatty("qwen3.5"), random.Random(0)
    options = {"tools": [WEATHER], "tool_choice": "required", "max_tokens": 80, "temperature": 1, "seed": 3}
    chats = [[{"role": "user", "content": str(rng.random())}] for _ in range(3)]
    alone = [model.llm.chat(chat, **options)[0].outputs for chat in chats]
    drafting = LLM(model.name, speculative_config={"model": model.name})
    assert [result.outputs for result in drafting.chat(chats, **options)] == alone


def test_a_real_model_makes_a_required_call(real):
    messages = [{"role": "user", "content": "What is the weather in Oslo for the next 3 days?"}]
    [result] = real(SMOL).llm.chat(
        messages, tools=[WEATHER], tool_choice="required", chat_template=SMOL_TEMPLATE, max_tokens=60
    )
    assert calls_of(result.outputs[0])[0] == ("weather", {"city": "Oslo", "days": 3})


@large
def test_a_large_model_calls_a_tool_of_its_own_accord_and_uses_the_result():
    llm = LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct", chat_template=SMOL_TEMPLATE)
    options = {
        "tools": [function("multiply", a={"type": "integer"}, b={"type": "integer"}), WEATHER],
        "tool_choice": "auto",
    }
    messages = [{"role": "user", "content": "What is the weather in Oslo for the next 3 days?"}]
    [output] = llm.chat(messages, max_tokens=100, **options)[0].outputs
    assert (calls_of(output), output.finish_reason) == ([("weather", {"city": "Oslo", "days": 3})], "tool_calls")
    messages += [
        output.message,
        {"role": "tool", "tool_call_id": output.tool_calls[0].id, "content": "Snow, -4 degrees."},
    ]
    [result] = llm.chat(messages, max_tokens=100, **options)
    assert result.outputs[0].finish_reason == "stop"
    assert "snow" in result.outputs[0].content.lower()
    assert result.num_cached_tokens > 200
