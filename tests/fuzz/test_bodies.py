"""No body gets a 500, or a reply that is not strict JSON."""

import json
import logging

import pytest

from samewise.settings.fields import ALL_BY_ANY_NAME, BY_ANY_NAME
from tests.support.engines import inspect, is_empty
from tests.support.forms import FORM, TRANSCRIPTIONS, TRANSLATIONS, form
from tests.support.mutations import damaged, junk, mutated, rounds
from tests.support.speech import encoded, tones

NAMES = [*BY_ANY_NAME, "echo", "stream_options", "tools", "tool_choice", "truncate", "details", "explain", "grammar"]
NAMES += ["response_format", "top_logprobs", "top_n_tokens", "decoder_input_details", "chat_template_kwargs", "model"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 9}}, "required": ["a"]}
SETTINGS = {"max_tokens": 4, "temperature": 0.5, "stop": ["x"], "logit_bias": {"5": 1.0}, "bad_words_ids": [[5, 6]]}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "one"}]}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
BODIES = [
    ("/v1/completions", {"prompt": ["one", "two"], "logprobs": 2, "n": 2, "stream": False, **SETTINGS}),
    ("/v1/completions", {"prompt": [5, 6], "structured_outputs": {"choice": ["a", "b"]}, "num_beams": 2}),
    ("/v1/chat/completions", {"messages": MESSAGES, "response_format": FORMAT, "stream": True, "max_tokens": 4}),
    ("/invocations", {"inputs": ["one"], "parameters": {"details": True, **SETTINGS}, "stream": False}),
    ("/generate", {"inputs": "one", "parameters": {"grammar": {"type": "regex", "value": "a+"}, **SETTINGS}}),
    ("/generate_stream", {"inputs": "one", "parameters": {"top_n_tokens": 2, **SETTINGS}}),
    ("/tokenize", {"prompt": "one", "add_special_tokens": True}),
    ("/tokenize", {"messages": MESSAGES}),
    ("/detokenize", {"tokens": [5, 6]}),
]


PARAMETERS = {
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"type": "string", "pattern": "^a+$", "maxLength": 3}, {"$ref": "#/$defs/b"}]},
        "c": {"type": "array", "items": {"enum": [1, "x"]}, "minItems": 1},
    },
    "required": ["a"],
    "$defs": {"b": SCHEMA},
}
TOOL = {"name": "f", "strict": True, "parameters": PARAMETERS}
CALL = {"name": "f", "arguments": '{"a": 1}'}
HISTORY = [
    *MESSAGES,
    {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
    {"role": "tool", "content": "x"},
]
ITEMS = [
    *MESSAGES,
    {"type": "reasoning", "content": [{"text": "x"}]},
    {"type": "function_call", "call_id": "c", **CALL},
    {"type": "function_call_output", "call_id": "c", "output": "x"},
]
TOOL_BODIES = [
    ("/v1/chat/completions", {"messages": HISTORY, "tools": [{"type": "function", "function": TOOL}], "max_tokens": 4}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": [TOOL], "tool_choice": {"function": {"name": "f"}}}),
    (
        "/v1/responses",
        {"input": ITEMS, "tools": [{"type": "function", **TOOL}], "tool_choice": "required", "stream": True},
    ),
    (
        "/v1/responses",
        {"input": "a", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "reasoning": {"effort": "low"}},
    ),
]
TOOL_NAMES = [
    "parallel_tool_calls",
    "adapters",
    "instructions",
    "type",
    "strict",
    "const",
    "allOf",
    "prefixItems",
    "tools",
]


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_bodies(serve, caplog, family):
    served = serve(family, max_model_len=64, threads=1, chat_template="{{ messages[0].content }}")
    assert {200, 400, 422, 424} <= statuses_of(served, caplog, rounds(family, 1200), BODIES, NAMES)


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "gemma4"])
def test_bodies_with_tools(serve, caplog, parser):
    template = "{{ messages[0].content }}<think></think>!"
    served = serve("gpt2", max_model_len=32, threads=1, chat_template=template, tool_call_parser=parser)
    assert {200, 400} <= statuses_of(served, caplog, rounds(parser, 300), TOOL_BODIES, TOOL_NAMES)


FORM_FIELDS = [
    {"response_format": "verbose_json", "timestamp_granularities[]": "word", "language": "en", "max_tokens": 4},
    {"stream": True, "prompt": "one", "include[]": "logprobs", "temperature": [0, 0.5], "logprob_threshold": -1},
]
FORM_NAMES = [*ALL_BY_ANY_NAME, "model", "explain", "priority", "languages[]", "logit_bias[5]", "bad_words[]", "file"]


def test_forms(serve, whisper, caplog):
    served, recording, statuses = serve(whisper(), threads=1), encoded(tones(0.1)), set()
    for rng in rounds("forms", 200):
        fields = rng.choice(FORM_FIELDS) | {rng.choice(FORM_NAMES): junk(rng, rng.choice([None, 1, 0.5, True]))}
        data = form(
            recording, [(name, each if isinstance(each, str) else json.dumps(each)) for name, each in fields.items()]
        )
        data = damaged(rng, data, within=700) if rng.random() < 0.3 else data
        reply = served.call(rng.choice([TRANSCRIPTIONS, TRANSLATIONS]), data, **FORM)
        assert reply.status < 500, (fields, reply.text)
        assert reply.chunks
        statuses.add(reply.status)
    assert {200, 400} <= statuses
    assert inspect(served.llm, is_empty)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def statuses_of(served, caplog, generators, bodies, names):
    statuses = set()
    for rng in generators:
        path, body = rng.choice(bodies)
        for _ in range(rng.choice([1, 1, 2, 3])):
            body = mutated(rng, body, names)
        data = json.dumps(body).encode()
        reply = served.call(path, damaged(rng, data) if rng.random() < 0.1 else data)
        assert reply.status < 500, (path, body, reply.text)
        assert reply.chunks
        assert "The engine failed" not in reply.text, (path, body, reply.text)
        statuses.add(reply.status)
    assert inspect(served.llm, is_empty)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
    return statuses
