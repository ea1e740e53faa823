"""The real `openai` and `InferenceClient`, on each route that they use, against the library offline."""

import json
import random
from functools import cache

import huggingface_hub
import jsonschema
import openai
import pydantic
import pytest
from huggingface_hub.errors import BadRequestError, ValidationError

from tests.support.models import T5

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
WORDS = ["the", "red", "fish", "one", "two", "港の船", "é", "\n", "."]
HI = [{"role": "user", "content": "one two"}]
# What each client can say by its own keywords, under the library's names.
SAMPLING = {"temperature": [0.6, 1.4], "top_p": [0.8], "frequency_penalty": [0.5], "stop": [["e"], ["d f", "o"]]}
OPENAI = SAMPLING | {"presence_penalty": [-0.5], "n": [2]}
TGI = SAMPLING | {"top_k": [7], "typical_p": [0.9], "repetition_penalty": [1.3], "truncate": [3]}
# As in TGI's guide, with no type at the top, and here none below either.
UNTYPED = {
    "properties": {"a": {"enum": [1, 2]}, "b": {"properties": {"c": {"type": "boolean"}}, "required": ["c"]}},
    "required": ["a", "b"],
}
UNTYPED["additionalProperties"] = UNTYPED["properties"]["b"]["additionalProperties"] = False


@cache
def clients(served, provider=None):
    theirs = openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0)
    return theirs, huggingface_hub.InferenceClient(served.url, provider=provider, token="unused")


@pytest.fixture
def served(serve):
    return serve("llama", chat_template=TEMPLATE)


def drawn(seed, choices):
    rng = random.Random(seed)
    settings = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
    if "n" in settings:
        settings.setdefault("temperature", 1.0)
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 6))), rng.randint(1, 12), settings | {"seed": seed}


def by_choice(choices, text_of):
    """Of a reply's choices or a stream's: each one's text and finish reason."""
    found = {}
    for choice in choices:
        found[choice.index] = (found.get(choice.index, [""])[0] + (text_of(choice) or ""), choice.finish_reason)
    return [found[index] for index in sorted(found)]


def streamed(chunks):
    return [choice for chunk in chunks for choice in chunk.choices]


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("seed", range(12))
def test_generated_chats_and_completions(serve, family, seed):
    served, (text, length, settings) = serve(family, chat_template=TEMPLATE), drawn(seed, OPENAI)
    (theirs, hubs), llm, settings = clients(served), served.model.llm, settings | {"max_tokens": length}
    messages = [{"role": "system", "content": "yes"}] * (seed % 2) + [{"role": "user", "content": text}]

    [result] = llm.chat(messages, chat_template=TEMPLATE, **settings)
    expected = [(output.text, output.finish_reason) for output in result.outputs]
    tokens = sum(len(output.token_ids) for output in result.outputs)
    for create in (
        lambda **more: theirs.chat.completions.create(model="m", messages=messages, **settings, **more),
        lambda **more: hubs.chat_completion(messages, **settings, **more),
    ):
        whole = create(logprobs=True, top_logprobs=2)
        chunks = list(create(stream=True, stream_options={"include_usage": True}))
        assert by_choice(whole.choices, lambda choice: choice.message.content) == expected
        assert by_choice(streamed(chunks), lambda choice: choice.delta.content) == expected
        entries = [entry for choice in whole.choices for entry in choice.logprobs.content]
        assert whole.usage.completion_tokens == chunks[-1].usage.completion_tokens == len(entries) == tokens
        assert (whole.model, whole.notices, {len(entry.top_logprobs) for entry in entries}) == (
            "m",
            result.notices,
            {2},
        )

    results = llm.generate([text, "one"], **settings)
    expected = [(output.text, output.finish_reason) for result in results for output in result.outputs]
    request = {"model": "m", "prompt": [text, "one"], "logprobs": 1, **settings}
    for choices in (
        theirs.completions.create(**request).choices,
        streamed(theirs.completions.create(**request, stream=True)),
    ):
        assert by_choice(choices, lambda choice: choice.text) == expected


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("seed", range(12))
def test_generated_text_generation(serve, family, seed):
    served, (text, length, settings) = serve(family, chat_template=TEMPLATE), drawn(seed, TGI)
    settings |= {"max_new_tokens": length}
    as_tgi = {"include_stop_str_in_output": True, "truncation_side": "left"}
    [expected] = served.model.llm.generate(text, **settings, **as_tgi)[0].outputs
    generate = clients(served)[1].text_generation
    whole, events = (
        generate(text, details=True, **settings),
        list(generate(text, details=True, stream=True, **settings)),
    )
    assert generate(text, **settings) == whole.generated_text == events[-1].generated_text == expected.text
    assert "".join(generate(text, stream=True, **settings)) == expected.text
    assert [token.id for token in whole.details.tokens] == [event.token.id for event in events] == expected.token_ids


@pytest.mark.parametrize("name", [None, "tgi", "-", "m"])
def test_a_placeholder_names_the_one_model(served, name):
    assert clients(served)[1].chat_completion(HI, model=name, max_tokens=1).model == "m"
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-4'"):
        clients(served)[0].chat.completions.create(model="gpt-4", messages=HI)


def test_the_clients_other_calls(serve, served):
    theirs, hubs = clients(served, "hf-inference")
    assert (theirs.models.retrieve("m").id, hubs.get_endpoint_info()["model_id"], hubs.health_check()) == (
        "m",
        "m",
        True,
    )
    with theirs.chat.completions.stream(model="m", messages=HI, max_tokens=4) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert text == hubs.chat_completion(HI, max_tokens=4).choices[0].message.content
    assert theirs.responses.create(model="m", input=HI, max_output_tokens=4).output_text == text
    with pytest.raises(openai.NotFoundError, match="End the client's base URL with /v1"):
        theirs.with_options(base_url=served.url).completions.create(model="m", prompt="one")

    t5, settings = serve("t5", chat_template=TEMPLATE), {"num_beams": 2, "max_new_tokens": 5}
    expected = t5.model.llm.generate("one", **settings)[0].outputs[0].text
    assert clients(t5)[1].summarization("one", generate_parameters=settings).summary_text == expected
    assert clients(t5)[1].translation("one", generate_parameters=settings).translation_text == expected


def test_a_summarys_truncation_cuts_where_the_tokenizer_does(serve, real):
    served, text, settings = serve(real(T5)), "The ferry leaves at noon. " * 90, {"max_new_tokens": 1}
    summarize = clients(served)[1].summarization
    cut = summarize(text, truncation="longest_first", generate_parameters=settings)
    assert cut.notices == ["The prompt was cut on the right, from 541 tokens to 512."]
    assert summarize("one", truncation="do_not_truncate", generate_parameters=settings).notices == []


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [({"name": "x", "shema": UNTYPED}, "has no schema"), ({"schema": UNTYPED, "flags": 1}, "'flags' of json_schema")],
    ids=["misspelt", "extra"],
)
def test_a_slip_beside_the_schema_is_named(served, wrapper, words):
    form = {"type": "json_schema", "json_schema": wrapper}
    reply = clients(served)[0].chat.completions.create(model="m", messages=HI, response_format=form, max_tokens=1)
    assert words in reply.notices[0]


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_schema", "json_schema": {"name": "x", "schema": UNTYPED, "strict": True}},
        {"type": "json", "value": UNTYPED},
        {"type": "json", "value": json.dumps(UNTYPED)},
        {"type": "json_object", "value": UNTYPED},
        {"type": "json_object", "schema": UNTYPED},
    ],
    ids=range(5),
)
def test_each_form_of_a_schema_is_enforced(served, form):
    (theirs, hubs), settings = clients(served), {"temperature": 3.0, "seed": 1}
    for text in (
        hubs.chat_completion(HI, response_format=form, **settings).choices[0].message.content,
        theirs.chat.completions.create(model="m", messages=HI, response_format=form, **settings)
        .choices[0]
        .message.content,
        hubs.text_generation("one", grammar=form, max_new_tokens=200, **settings),
    ):
        jsonschema.validate(answer := json.loads(text), UNTYPED)
        assert isinstance(answer["b"]["c"], bool)


def test_a_regex_and_a_pydantic_model(served):
    class Verdict(pydantic.BaseModel):
        is_late: bool

    theirs, hubs = clients(served)
    reply = hubs.chat_completion(HI, response_format={"type": "regex", "value": "fe(rr)y", "flags": "i"})
    assert reply.choices[0].message.content == "ferry"
    assert reply.notices == ["The field 'flags' of response_format is ignored."]
    parsed = theirs.chat.completions.parse(model="m", messages=HI, response_format=Verdict).choices[0].message.parsed
    assert isinstance(parsed, Verdict)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"type": "text", "value": UNTYPED}, "but the type text"),
        ({"type": "regex"}, "but no value"),
        ({"type": "json", "value": UNTYPED, "schema": UNTYPED}, "both value and schema"),
        ({"type": "json", "value": "{"}, "not valid JSON"),
    ],
)
def test_an_unclear_format_is_refused(served, form, message):
    with pytest.raises(BadRequestError, match=message):
        clients(served)[1].chat_completion(HI, response_format=form)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("family", "words", "length"), [("llama", 300, 1), ("llama", 1, 300), ("t5", 5000, 1)])
def test_an_overflow_is_worded_as_each_dialects_clients_expect(serve, family, words, length, stream):
    served, text, limit = serve(family, chat_template=TEMPLATE), "fish " * words, 4096 if family == "t5" else 256
    (theirs, hubs), request = clients(served), {"model": "m", "max_tokens": length, "stream": stream}
    for create in (
        lambda: theirs.completions.create(prompt=["one", text], **request),
        lambda: theirs.chat.completions.create(messages=[{"role": "user", "content": text}], **request),
    ):
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {limit} tokens") as caught:
            create()
        assert caught.value.code == "context_length_exceeded"
        assert "context_length_exceeded" in caught.value.body["message"]
        assert "truncate_prompt_tokens" in caught.value.message
    known = f"`inputs` tokens + `max_new_tokens` must be <= {limit}"
    with pytest.raises(ValidationError) as caught:
        hubs.text_generation(text, max_new_tokens=length, stream=stream)
    reply = served.call("/invocations", {"inputs": text, "parameters": {"max_new_tokens": length}, "stream": stream})
    assert (known in str(caught.value), known in reply.json["error"], reply.status) == (True, True, 424)


def test_a_sampled_choice_can_be_replayed_from_its_seed(served):
    create = clients(served)[0].completions.create
    request = {"model": "m", "temperature": 2.0, "n": 2, "max_tokens": 8}
    whole = create(prompt=["one", "two"], **request).choices
    assert whole[0].seed == whole[1].seed != whole[2].seed == whole[3].seed
    again = create(prompt="two", seed=whole[2].seed, **request).choices
    assert [choice.text for choice in again] == [choice.text for choice in whole[2:]]

    request |= {"messages": HI}
    chat = clients(served)[0].chat.completions.create
    choices = streamed(chat(**request, stream=True))
    firsts = {choice.index: choice for choice in reversed(choices)}
    assert firsts[0].seed == firsts[1].seed
    again = by_choice(chat(**request, seed=firsts[0].seed).choices, lambda choice: choice.message.content)
    assert again == by_choice(choices, lambda choice: choice.delta.content)
    assert "seed" not in create(model="m", prompt="one").choices[0].model_extra


@pytest.mark.parametrize("route", ["/generate", "/generate_stream", "/invocations"])
def test_the_other_dialects_carry_the_seed_without_details(served, route):
    parameters = {"temperature": 2.0, "max_new_tokens": 8}
    chunks = served.call(route, {"inputs": "one", "parameters": parameters}).chunks
    [again] = served.model.llm.generate("one", seed=chunks[0]["seed"], **parameters)[0].outputs
    assert (again.text, chunks[0]["seed"]) == (chunks[-1]["generated_text"], chunks[-1]["seed"])
