"""Calls that real templates have written, cut at random, and read back."""

import json
import random
import re

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response
from trl import chat_template_utils

from samewise.frontend.chat import ChatStyle
from samewise.tokenization.replies.formats import TOOL_FORMATS
from samewise.tokenization.replies.parser import ReplyParser
from samewise.tokenization.replies.recognition import reasoning_format_of, tool_format_of
from samewise.tokenization.replies.template import ResponseTemplate
from tests.support.tools import QUESTION, STYLES, TEMPLATES, WEATHER, as_written, function

WORDS = [
    "rain",
    "Oslo",
    " ",
    "\n",
    "  x = 1\n",
    '"',
    "\\",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    "é",
    "😀",
    "5",
    "null",
    "<",
    "a:b",
]
MARKS = ["</tool_call>", "<tool_call>", "</think>", "[TOOL_CALLS]", "<tool_call|>", '{"name": "f", "parameters": {}}']
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def random_text(rng, words=WORDS + MARKS):
    return "".join(rng.choices(words, k=rng.randint(0, 5)))


def random_value(rng, words, depth=0):
    makers = [lambda: random_text(rng, words)] * 3 + [
        lambda: rng.randint(-9, 10**12),
        rng.random,
        lambda: rng.random() < 0.5,
    ]
    if depth < 2:
        makers += [lambda: [random_value(rng, words, depth + 1) for _ in range(rng.randint(0, 2))]]
        makers += [lambda: random_arguments(rng, words, depth + 1)]
    return rng.choice(makers)()


def random_arguments(rng, words, depth=0):
    keys = rng.sample(["city", "name", "n_2", "max-days", "größe", "parameters"], rng.randint(0, 3))
    return {key: random_value(rng, words, depth) for key in keys}


def random_calls(rng, most, words=WORDS + MARKS):
    names = rng.sample(["weather", "get_time", "fs.read", "web-search"], rng.randint(1, most))
    calls = [(name, random_arguments(rng, words)) for name in names]
    tools = [
        function(name, **{key: {"type": TYPES[type(value)], "description": "d"} for key, value in arguments.items()})
        for name, arguments in calls
    ]
    return tools, calls


def read(new_parser, pieces, ending="stop"):
    parser = new_parser()
    deltas = [*map(parser.feed, pieces[:-1]), parser.feed(pieces[-1], ending)]
    calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
    return "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls, parser.has_unread_call


def read_in_every_way(rng, new_parser, text, ending="stop"):
    whole = read(new_parser, [text], ending)
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12)))
    for pieces in ([*text, ""], [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]):
        assert read(new_parser, pieces, ending) == whole, pieces
    return whole


def parser_for(model, tools, **variables):
    """As a request with these tools gets it."""
    processor = model.llm._processor
    style = ChatStyle(tools=tools, tool_choice="auto", chat_template_kwargs=variables)
    plan = processor.request(QUESTION, processor.resolve(None, {}, "chat"), style).reply_plan
    return lambda: ReplyParser(plan.regions, plan.tool_use.schemas, plan.opening)


@pytest.mark.parametrize("name", STYLES)
def test_a_rendered_call_reads_back_whole_and_in_any_pieces(chatty, name):
    model, style, rng = chatty(name), STYLES[name], random.Random(name)
    for _ in range(60):
        tools, calls = random_calls(rng, 3 if style.has_parallel_calls else 1)
        reasoning = f"Let me{random_text(rng, WORDS)}see." if style.reasons else None
        content = rng.choice(["", f"I{random_text(rng, WORDS)}look."]) if name.startswith(("hermes", "qwen")) else ""
        variables = {"enable_thinking": True} if style.reasons else {}
        text = as_written(model, tools, calls, content, reasoning, with_ids=True, **variables)
        result = read_in_every_way(rng, parser_for(model, tools, **variables), text)
        assert result == (reasoning or "", content, calls, False), text


@pytest.mark.parametrize("name", STYLES)
def test_a_damaged_reply_reads_the_same_in_any_pieces_and_loses_no_text(chatty, name):
    model, rng, unread = chatty(name), random.Random(name), 0
    for _ in range(15):
        tools, calls = random_calls(rng, 2 if STYLES[name].has_parallel_calls else 1)
        variables = {"enable_thinking": False} if STYLES[name].reasons else {}
        sound, new_parser = as_written(model, tools, calls, **variables), parser_for(model, tools, **variables)
        for _ in range(10):
            start = rng.randrange(len(sound))
            text = (
                sound[:start] + rng.choice(["", *MARKS, *WORDS]) + rng.choice([sound[start + rng.randint(0, 9) :], ""])
            )
            reasoning, content, found, is_unread = read_in_every_way(
                rng, new_parser, text, rng.choice(["stop", "length"])
            )
            assert found or content == text, text
            assert not reasoning
            unread += is_unread
    assert unread > 20


@pytest.mark.parametrize("name", STYLES)
def test_a_call_that_the_length_cut_off_is_never_given_with_fewer_arguments(chatty, name):
    model, call = chatty(name), ("weather", {"city": "Oslo", "days": 123})
    variables = {"enable_thinking": False} if STYLES[name].reasons else {}
    text, new_parser = as_written(model, [WEATHER], [call], **variables), parser_for(model, [WEATHER], **variables)
    assert [read(new_parser, [text[:end]], "length")[2] for end in range(len(text) + 1)] == [[]] * len(text) + [[call]]


def test_a_sound_call_after_a_broken_one_is_read(chatty):
    broken, sound = '<tool_call>\n{"name": weather}\n</tool_call>', '<tool_call>{"name": "weather"}</tool_call>'
    result = read_in_every_way(random.Random(0), parser_for(chatty("hermes"), [WEATHER]), f"{broken}\n{sound}\nDone.")
    assert result == ("", f"{broken}\n\nDone.", [("weather", {})], True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>[{"name": "weather", "arguments": {"days": "2"}}]</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": "{\\"days\\": 2}"}'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"days": "2"}}'),
        ("mistral", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"days": 2}'),
        ("mistral", '[TOOL_CALLS]weather{"days": 2}'),
        ("qwen3.5", "</think><tool_call><function=weather><parameter=days>2</parameter></function></tool_call>"),
    ],
)
def test_the_ways_in_which_models_stray_from_their_templates(chatty, name, text):
    result = read_in_every_way(random.Random(0), parser_for(chatty(name), [WEATHER]), text)
    assert result == ("", "", [("weather", {"days": 2})], False)


@pytest.mark.parametrize(
    "arguments", ['{"a": NaN}', '{"a": 1e999}', "[1]", '{"a": ' + "[" * 9000 + "]" * 9000 + "}"], ids=len
)
def test_arguments_that_are_no_json_object_stay_content(chatty, arguments):
    text = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'
    assert read(parser_for(chatty("hermes"), [WEATHER]), [text]) == ("", text, [], True)


def test_a_template_is_taken_only_for_a_format_that_it_has():
    expected = {
        r"qwen(2_5|3)(?!_[5-9]|_coder)": "hermes",
        r"qwen3_([5-9]|coder)|nemotron": "qwen3_coder",
        r"gemma4|diffusion_gemma": "gemma4",
        r"mistral_(large|medium)": "mistral",
        r"llama3_[12]$": "llama3_json",
    }
    found = {}
    for path in sorted(TEMPLATES.glob("*.jinja")):
        if not re.search("training|qwen2_5_vl", path.stem):
            known = tool_format_of(path.read_text(), "", TOOL_FORMATS)
            found[path.stem] = known and known.vllm_names[0]
    assert found == {
        name: next((kind for key, kind in expected.items() if re.match(key, name)), None) for name in found
    }
    marks = [
        reasoning_format_of((TEMPLATES / f"{name}.jinja").read_text()) for name in ("deepseek_r1_distill", "llama3")
    ]
    assert [each and each.close for each in marks] == ["</think>", None]


def response_templates():
    """Those that TRL and transformers have for a chat template, by its name."""
    fallbacks = {types[0]: template for types, template in _RESPONSE_TEMPLATE_FALLBACKS.items()}
    yield from (("qwen3", fallbacks["qwen2"]), ("qwen3_5_think", fallbacks["qwen3_5"]), ("gemma4", fallbacks["gemma4"]))
    for name, own in {"qwen3_5_think": "qwen3_5", "llama3_1": "llama3", "lfm2_2_5": "lfm2_2_5"}.items():
        yield name, getattr(chat_template_utils, f"{own}_template")
    for name in ("qwen3", "glm4moe", "gptoss"):
        yield name, getattr(chat_template_utils, f"{name}_template")


@pytest.mark.parametrize(
    ("name", "given"), list(response_templates()), ids=lambda each: each if isinstance(each, str) else ""
)
def test_a_response_template_reads_as_in_transformers(tiny, name, given):
    rng, template, render = random.Random(name), ResponseTemplate.of(given), tiny("gpt2").tokenizer.apply_chat_template
    source, compared = (TEMPLATES / f"{name}.jinja").read_text(), 0
    for _ in range(25):
        tools, calls = random_calls(rng, 1 if name in ("llama3_1", "gptoss") else 2, ["rain", "Oslo", "é", "a b"])
        tool_calls = [{"type": "function", "function": {"name": name, "arguments": each}} for name, each in calls]
        reply = {"role": "assistant", "reasoning_content": "Let me see."}
        reply |= rng.choice([{"content": "", "tool_calls": tool_calls}] * 3 + [{"content": "It will."}])
        options = {"tools": tools, "chat_template": source, "tokenize": False, "enable_thinking": True}
        prompt = render(QUESTION, add_generation_prompt=True, **options)
        text = render([*QUESTION, reply], **options).removeprefix(prompt).rstrip()
        try:
            theirs = parse_response(text, given, prefix=prompt, tools=tools)
        except ValueError:
            continue
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        ours = read_in_every_way(rng, lambda: ReplyParser(template.regions, schemas, template.opening(prompt)), text)  # noqa: B023
        their_calls = [
            (call["function"]["name"], call["function"]["arguments"]) for call in theirs.get("tool_calls", ())
        ]
        reasoning = theirs.get("reasoning_content") or theirs.get("thinking") or ""
        assert ours == (reasoning, theirs.get("content", "").strip(), their_calls, False), text
        compared += bool(their_calls)
    assert compared > 2
