import json

import openai
import pytest

from tests.support.models import T5

PROMPT = "the red fish"
HI = [{"role": "user", "content": "one two"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
SETTINGS = [
    {},
    {"temperature": 1.2, "top_k": 20, "seed": 5, "n": 2},
    {"num_beams": 3, "n": 2},
    {"use_beam_search": True, "n": 2},
    {"stop": ["e", "o"], "do_sample": True, "seed": 1},
]


def client(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0)


def joined(chunks, text_of):
    found = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        text, ids, _ = found.get(choice.index, ("", [], None))
        found[choice.index] = (text + text_of(choice), ids + choice.token_ids, choice.finish_reason)
    return [found[index] for index in sorted(found)]


def offline(results):
    return [(output.text, output.token_ids, output.finish_reason) for result in results for output in result.outputs]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_completions_equal_the_library_streamed_or_not(serve, family, settings):
    served, prompts = serve(family), [PROMPT, "one"]
    expected = served.model.llm.generate(prompts, **settings)
    request = {"model": "m", "prompt": prompts, "extra_body": {**settings, "return_token_ids": True}}
    whole = client(served).completions.create(**request)
    chunks = list(client(served).completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert (
        joined([whole], lambda choice: choice.text) == joined(chunks, lambda choice: choice.text) == offline(expected)
    )
    assert (
        whole.usage.completion_tokens
        == chunks[-1].usage.completion_tokens
        == sum(len(ids) for _, ids, _ in offline(expected))
    )
    assert chunks[-1].notices == whole.notices
    assert whole.choices[-1].prompt_token_ids == expected[1].prompt_token_ids


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_chats_equal_the_library_streamed_or_not(serve, settings):
    served = serve("llama", chat_template=TEMPLATE + " ")
    expected = served.model.llm.chat(HI, chat_template=TEMPLATE + " ", max_tokens=20, **settings)
    request = {
        "model": "m",
        "messages": HI,
        "max_completion_tokens": 20,
        "extra_body": {**settings, "return_token_ids": True},
    }
    whole, chunks = (
        client(served).chat.completions.create(**request),
        list(client(served).chat.completions.create(**request, stream=True)),
    )
    assert (
        joined([whole], lambda c: c.message.content) == joined(chunks, lambda c: c.delta.content) == offline(expected)
    )
    assert (whole.prompt_token_ids, chunks[0].choices[0].delta.role) == (expected[0].prompt_token_ids, "assistant")


def test_a_chat_tool_can_use_t5_with_a_task(serve, real):
    served = serve(real(T5), task="translation_en_to_fr")
    reply = client(served).chat.completions.create(
        model="m", messages=[{"role": "user", "content": [{"type": "text", "text": "Thank you."}]}]
    )
    assert (
        reply.choices[0].message.content
        == real(T5)
        .llm.generate("translate English to French: Thank you.", num_beams=4, early_stopping=True)[0]
        .outputs[0]
        .text
    )
    assert any("the message is the prompt" in notice for notice in reply.notices)
    bare = served.call("/v1/completions", {"prompt": "Hi", "add_special_tokens": False, "return_token_ids": True}).json
    assert (
        bare["choices"][0]["prompt_token_ids"] == real(T5).tokenizer("translate English to French: Hi").input_ids[:-1]
    )
    assert (
        served.call("/invocations", {"inputs": "Hi", "parameters": {"details": True}}).json["details"]["inputs"] == "Hi"
    )
    assert "only a single user message" in served.call("/v1/chat/completions", {"messages": HI * 2}).text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("new", [0, 1, 3])
def test_echo_scores_the_prompt_as_lm_eval_asks(serve, stream, new):
    served, ids = serve("gpt2"), [50, 60, 70, 80]
    [expected] = served.model.llm.generate(ids, max_tokens=new, logprobs=1, prompt_logprobs=1)
    chunks = served.call(
        "/v1/completions", {"prompt": [ids], "max_tokens": new, "logprobs": 1, "echo": True, "stream": stream}
    ).chunks
    lists = {
        key: [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"][key]]
        for key in ("token_logprobs", "top_logprobs", "text_offset")
    }
    [output] = expected.outputs
    scored = list(zip(ids[1:] + output.token_ids, expected.prompt_logprobs[1:] + output.logprobs, strict=True))
    assert lists["token_logprobs"] == [None, *(entries[token].logprob for token, entries in scored)]
    assert [max(top.values()) for top in lists["top_logprobs"][1:]] == [
        max(e.logprob for e in entries.values()) for _, entries in scored
    ]
    assert lists["text_offset"][:4] == [0, 1, 2, 3]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == served.model.tokenizer.decode(ids) + output.text


@pytest.mark.parametrize("stream", [False, True])
def test_minus_infinity_is_strict_json(serve, stream):
    served = serve("llama", chat_template=TEMPLATE + " ")
    shared = {
        "top_k": 2,
        "logprobs_mode": "processed_logprobs",
        "max_tokens": 1,
        "stream": stream,
        "return_tokens_as_token_ids": True,
    }
    [chunk] = served.call("/v1/completions", {"prompt": PROMPT, "logprobs": 5, **shared}).chunks
    assert list(chunk["choices"][0]["logprobs"]["top_logprobs"][0].values())[2:] == [-9999] * 3
    [chunk] = served.call(
        "/v1/chat/completions", {"messages": HI, "logprobs": True, "top_logprobs": 5, **shared}
    ).chunks
    assert [entry["logprob"] for entry in chunk["choices"][0]["logprobs"]["content"][0]["top_logprobs"]][2:] == [
        -9999
    ] * 3


@pytest.mark.parametrize("route", ["/invocations", "/generate", "/generate_stream"])
def test_minus_infinity_is_strict_json_in_the_other_dialects(serve, route):
    parameters = {"top_k": 2, "top_n_tokens": 5, "logprobs_mode": "processed_logprobs", "max_new_tokens": 1}
    [chunk] = serve("llama").call(route, {"inputs": PROMPT, "parameters": {**parameters, "details": True}}).chunks
    likeliest = chunk["top_tokens"] if "stream" in route else chunk["details"]["top_tokens"][0]
    assert [token["logprob"] for token in likeliest][2:] == [-9999] * 3


def test_a_chat_has_one_bos_though_the_tokenizer_and_the_template_both_add_it(serve):
    served = serve("llama", chat_template=(template := "{{ bos_token }}" + TEMPLATE))
    expected = served.model.tokenizer.apply_chat_template(HI, chat_template=template, add_generation_prompt=True)
    reply = served.call("/v1/chat/completions", {"messages": HI, "max_tokens": 1, "return_token_ids": True}).json
    assert reply["prompt_token_ids"] == expected["input_ids"]
    assert reply["prompt_token_ids"].count(served.model.tokenizer.bos_token_id) == 1


def test_documents_that_the_template_drops_are_named(serve):
    served = serve("llama", chat_template="{{ bos_token }}" + TEMPLATE)
    for route in ("/v1/chat/completions", "/tokenize"):
        reply = served.call(route, {"messages": HI, "documents": [{"title": "Ferries", "text": "At noon."}]}).json
        assert any("leaves out" in notice and "documents[0]" in notice for notice in reply["notices"])


def test_response_format(serve):
    wanted = {
        "type": "json_schema",
        "json_schema": {
            "name": "x",
            "schema": {
                "type": "object",
                "properties": {"a": {"const": 1}},
                "required": ["a"],
                "additionalProperties": False,
            },
        },
    }
    reply = client(serve("gpt2")).chat.completions.create(model="m", messages=HI, response_format=wanted)
    assert json.loads(reply.choices[0].message.content) == {"a": 1}


def test_nothing_is_silent(serve, tiny, tmp_path):
    served = serve(tiny("gpt2").copy(tmp_path, repetition_penalty=1.5), override_generation_config={"max_tokens": 4})
    tuned = served.call("/v1/completions", {"prompt": PROMPT, "explain": True, "temprature": 1, "top_k": None}).json
    assert tuned["settings"]["repetition_penalty"] == {"value": 1.5, "source": "model"}
    assert tuned["settings"]["max_tokens"] == {"value": 4, "source": "override"}
    assert tuned["notices"][0] == "The field 'temprature' is ignored. Did you mean temperature?"
    plain = served.call("/v1/completions", {"prompt": PROMPT, "generation_config": "none", "stream": True}).chunks
    assert (
        "".join(chunk["choices"][0]["text"] for chunk in plain) == tiny("gpt2").llm.generate(PROMPT)[0].outputs[0].text
    )
    assert "settings" not in plain[-1]
    assert "Not applied" in plain[-1]["notices"][0]


def test_defaults_serve_clients_that_rely_on_vllms(serve):
    reply = (
        serve("gpt2", defaults="vllm")
        .call("/v1/completions", {"prompt": PROMPT, "explain": True, "ignore_eos": True})
        .json
    )
    assert (reply["settings"]["do_sample"]["value"], reply["usage"]["completion_tokens"]) == (True, 16)


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("completions", {"prompt": "a", "model": "other"}, 404, "no model 'other'"),
        ("completions", {"promt": "a"}, 400, "has no prompt"),
        ("completions", {"prompt": []}, 400, "empty"),
        ("completions", {"prompt": [70000]}, 400, "id 70000"),
        ("completions", {"prompt": "a", "logit_bias": {"70000": 1}}, 400, "logit_bias has the id 70000"),
        ("completions", {"prompt": "a", "stream": "yes"}, 400, "must be true or false"),
        ("completions", {"prompt": "a", "stream_options": {"include_usage": True}}, 400, "needs stream"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ("completions", {"prompt": "a", "response_format": {"type": "xml"}}, 400, "response_format"),
        ("completions", {"prompt": "a", "allowed_token_ids": [5], "suppress_tokens": [5]}, 422, "mask every token"),
        ("chat/completions", {"messages": HI, "tools": [{"type": "function"}]}, 400, "name of tools[0] is None"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "only text parts",
        ),
        ("chat/completions", {"messages": HI, "top_logprobs": 2}, 400, "needs logprobs"),
        ("embeddings", {"input": "a"}, 404, "no route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_has_openais_shape(serve, route, body, status, message):
    reply = serve("gpt2").call(f"/v1/{route}", body)
    assert reply.status == reply.json["error"]["code"] == status
    assert message in reply.json["error"]["message"]


def test_a_late_failure_is_an_event_that_the_client_raises(serve):
    stream = client(serve("gpt2")).completions.create(
        model="m", prompt="a", stream=True, extra_body={"allowed_token_ids": [5], "no_repeat_ngram_size": 1}
    )
    with pytest.raises(openai.APIError, match="mask every token"):
        list(stream)


def test_the_routes_that_generate_nothing(serve):
    served = serve("llama", chat_template=TEMPLATE + " ")
    ids = served.model.tokenizer(PROMPT).input_ids
    assert [(model.id, model.max_model_len) for model in client(served).models.list()] == [("m", 256)]
    assert served.call("/tokenize", {"prompt": PROMPT}).json == {
        "count": len(ids),
        "max_model_len": 256,
        "tokens": ids,
        "token_strs": None,
        "notices": [],
    }
    assert served.call("/tokenize", {"prompt": PROMPT, "add_special_tokens": False}).json["tokens"] == ids[1:]
    assert (
        served.call("/tokenize", {"messages": HI}).json["count"]
        == served.call("/v1/chat/completions", {"messages": HI, "max_tokens": 1}).json["usage"]["prompt_tokens"]
    )
    assert served.call("/detokenize", {"tokens": ids[1:]}).json == {"prompt": PROMPT}
    assert "is ignored" in served.call("/tokenize", {"prompt": PROMPT, "add_special_token": False}).json["notices"][0]
    assert served.call("/detokenize", {"tokens": [-1]}).status == 400
    assert served.call("/tokenizer_info").json["eos_token"] == "</s>"
    assert (served.call("/health").status, list(served.call("/version").json)) == (200, ["version"])


def test_compare_passes_our_own_server(serve, run):
    served = serve("llama")
    status, out, _ = run("compare", served.model.name, "--against", served.url, "--prompt", PROMPT, "--stop", "e")
    assert (status, "no settings are greedy" in out, "no answer changed" in out) == (0, True, True), out
