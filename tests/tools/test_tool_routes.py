"""Whole tool loops through OpenAI's client, on chat completions and on responses."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.tools import QUESTION, WEATHER, as_written

FLAT_WEATHER = {"type": "function", **WEATHER["function"], "strict": False}


class Weather(pydantic.BaseModel):
    """Looks it up."""

    city: Literal["Oslo", "Moss"]


class Forecast(pydantic.BaseModel):
    rain: bool


@pytest.fixture
def served(serve, chatty):
    return serve(chatty("qwen3"), enable_speculation=False)


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def turns(served, script):
    """Two calls at once, and then the answer."""
    calls = [("Weather", {"city": city}) for city in ("Oslo", "Moss")]
    script.says(as_written(served.model, [WEATHER], calls, "", "Two towns."), '<think>Wet.</think>\n\n{"rain": true}')


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.usefixtures("turns")
def test_a_loop_on_chat_completions(served, client, streams):
    def ask():
        request = {"model": "m", "messages": messages, "tools": [openai.pydantic_function_tool(Weather)]}
        request |= {"response_format": Forecast, "extra_body": {"return_token_ids": True}}
        if not streams:
            return client.chat.completions.parse(**request)
        with client.chat.completions.stream(**request) as stream:
            done.extend(
                event.parsed_arguments for event in stream if event.type == "tool_calls.function.arguments.done"
            )
            return stream.get_final_completion()

    messages, done = list(QUESTION), []
    [choice] = ask().choices
    message = choice.message
    assert (choice.finish_reason, message.content, message.reasoning) == ("tool_calls", None, "Two towns.")
    assert [call.function.parsed_arguments for call in message.tool_calls] == [
        Weather(city="Oslo"),
        Weather(city="Moss"),
    ]
    assert len(done) == 2 * streams
    messages += [
        message,
        *({"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in message.tool_calls),
    ]
    reply = ask()
    assert (reply.choices[0].finish_reason, reply.choices[0].message.parsed) == ("stop", Forecast(rain=True))
    assert reply.choices[0].message.reasoning_content == "Wet."
    prompt = served.model.tokenizer.decode(reply.prompt_token_ids)
    assert '{"name": "Weather", "arguments": {"city": "Moss"}}' in prompt
    assert prompt.count("<tool_response>\nRain.") == 2


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.usefixtures("turns")
def test_a_loop_on_responses(client, streams):
    def ask():
        request = {"model": "m", "instructions": "Be brief.", "input": items, "text_format": Forecast}
        request["tools"] = [openai.pydantic_function_tool(Weather)]
        if not streams:
            return client.responses.parse(**request)
        with client.responses.stream(**request) as stream:
            return stream.get_final_response()

    items = list(QUESTION)
    first = ask()
    reasoning, *calls = first.output
    assert (first.status, reasoning.content[0].text) == ("completed", "Two towns.")
    assert [call.parsed_arguments for call in calls] == [Weather(city="Oslo"), Weather(city="Moss")]
    items += [
        *first.output,
        *({"type": "function_call_output", "call_id": c.call_id, "output": "Rain."} for c in calls),
    ]
    second = ask()
    assert second.output_parsed == Forecast(rain=True)
    # The template has written the first turn just as the model did.
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 17


@pytest.mark.parametrize(
    "text",
    [
        "",
        " Yes. ",
        "<think>a b</think>\n\nYes.",
        '<think>a</think><tool_call>{"name": "weather"}</tool_call> Wait.',
        "<tool_call>{",
    ],
)
@pytest.mark.parametrize("length", [9, 99])
def test_streams_are_valid_and_agree_with_whole_replies_on_both_routes(served, script, text, length):
    def both(path, body):
        script.says(text, text)
        whole, stream = (served.call(path, body | {"stream": each}, x_request_id="r") for each in (False, True))
        return whole.json, [json.loads(line[6:]) for line in stream.text.split("\n") if line.startswith("data: {")]

    whole, chunks = both("/v1/chat/completions", {"messages": QUESTION, "tools": [WEATHER], "max_tokens": length})
    [choice] = ChatCompletion.model_validate(whole).choices
    deltas, message = [chunk["choices"][0]["delta"] for chunk in chunks], whole["choices"][0]["message"]
    for key in ("content", "reasoning"):
        assert "".join(delta.get(key, "") for delta in deltas) == (message.get(key) or "")
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert calls == [call | {"index": i} for i, call in enumerate(message.get("tool_calls", ()))]
    assert (chunks[-1]["choices"][0]["finish_reason"], chunks[-1]["notices"]) == (
        choice.finish_reason,
        whole["notices"],
    )

    request = {
        "input": QUESTION[0]["content"],
        "tools": [{"type": "function", **WEATHER["function"]}],
        "max_output_tokens": length,
    }
    whole, events = both("/v1/responses", request)
    response = Response.model_validate(whole)
    assert response.output_text == (choice.message.content or "")
    assert [item.call_id for item in response.output if item.type == "function_call"] == [call["id"] for call in calls]
    assert response.status == ("incomplete" if choice.finish_reason == "length" else "completed")
    checked = [pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event) for event in events]
    assert [event.sequence_number for event in checked] == list(range(len(events)))
    assert [checked[0].type, checked[-1].type] == ["response.created", f"response.{response.status}"]
    assert events[-1]["response"]["output"] == whole["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == whole["output"]
    assert (
        "".join(event.delta for event in checked if event.type == "response.output_text.delta") == response.output_text
    )


def test_the_two_routes_and_tokenize_make_one_prompt_of_one_conversation(served):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"days": 1}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Rain."},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION[0]["content"]}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "Rain."},
    ]
    body = {"messages": messages, "tools": [WEATHER]}
    ids = served.call("/v1/chat/completions", body | {"max_tokens": 1, "return_token_ids": True}).json[
        "prompt_token_ids"
    ]
    assert served.call("/tokenize", body).json["tokens"] == ids
    tools = [{"type": "function", **WEATHER["function"]}]
    reply = served.call(
        "/v1/responses", {"instructions": "Be brief.", "input": items, "tools": tools, "max_output_tokens": 1}
    )
    assert reply.json["usage"]["input_tokens"] == len(ids)
    assert reply.json["usage"]["input_tokens_details"]["cached_tokens"] == (len(ids) - 1) // 16 * 16


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"conversation": "c"}, "conversation is not supported"),
        ({"background": True}, "background is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"truncation": "auto"}, "truncate_prompt_tokens"),
        ({"n": 2}, "one answer"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [FLAT_WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tools are weather"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "send the item itself"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0] has no arguments"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text parts"),
        ({"input": 5}, "must be a text or a list"),
        ({"max_output_tokens": -5}, "max_tokens"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_responses_lacks_is_refused_by_name(served, fields, message):
    reply = served.call("/v1/responses", {"input": "Hi", **fields})
    assert reply.status == 400
    assert message in reply.json["error"]["message"]


def test_a_failure_in_mid_stream_is_an_event(served, client, script):
    script.says("No.")
    events = list(client.responses.create(input="Hi", tools=[FLAT_WEATHER], tool_choice="required", stream=True))
    assert (events[-1].type, events[-1].response.status) == ("response.failed", "failed")
    assert "stores nothing" in served.call("/v1/responses/resp_1").json["error"]["message"]


def test_a_batch_file_gives_the_servers_calls(served, run, tmp_path):
    tool = {"name": "pick", "parameters": Weather.model_json_schema()}
    common = {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    bodies = {
        "/v1/chat/completions": {"messages": QUESTION, "tools": [{"type": "function", "function": tool}], **common},
        "/v1/responses": {"input": QUESTION, "tools": [{"type": "function", **tool}], **common},
    }
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(
        "\n".join(json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items())
    )
    assert run("batch", served.model.name, "-i", source, "-o", target)[0] == 0
    chat, response = (json.loads(line)["response"]["body"] for line in target.read_text().splitlines())
    online = [served.call(url, body).json for url, body in bodies.items()]
    assert (chat["choices"], response["output"]) == (online[0]["choices"], online[1]["output"])
    assert (chat["choices"][0]["finish_reason"], response["created_at"]) == ("tool_calls", 0)


def test_a_reply_of_only_reasoning_has_an_empty_content_in_a_stream_too(client, script):
    script.says(*["<think>abc</think>"] * 2)
    request = {"model": "m", "messages": QUESTION, "tools": [WEATHER]}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    assert (
        streamed.choices[0].message.content
        == client.chat.completions.create(**request).choices[0].message.content
        == ""
    )
