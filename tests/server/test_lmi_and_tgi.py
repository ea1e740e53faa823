import contextlib
import json
import logging

import huggingface_hub
import pytest

from samewise import InputError
from samewise.server import http_server, properties
from samewise.server.properties import read_deployment

PROMPT = "the red fish"


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"temperature": 1.4, "seed": 5},
        {"num_beams": 3, "max_new_tokens": 9},
        {"do_sample": True, "seed": 1, "stop_sequences": ["e"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_lmi_equals_the_library_streamed_or_not(serve, family, parameters):
    served = serve(family)
    [result] = served.model.llm.generate(PROMPT, logprobs=0, **parameters)
    [expected] = result.outputs
    assert served.call("/invocations", {"inputs": PROMPT, "parameters": {**parameters, "details": False}}).json == {
        "generated_text": expected.text,
        **({"seed": parameters["seed"]} if "seed" in parameters else {}),
        "notices": result.notices,
        "weights_version": 0,
    }
    details = served.call("/predictions/m", {"inputs": PROMPT, "parameters": {**parameters, "details": True}}).json[
        "details"
    ]
    stream = served.call("/predictions/model", {"inputs": PROMPT, "parameters": parameters, "stream": True})
    assert stream.headers["content-type"] == "application/jsonlines"
    scored = [
        (token, entries[token].logprob, entries[token].logprob)
        for token, entries in zip(expected.token_ids, expected.logprobs, strict=True)
    ]
    for tokens in (details["tokens"], [chunk["token"] for chunk in stream.chunks]):
        assert [(token["id"], token["log_prob"], token["logprob"]) for token in tokens] == scored
    assert (
        "".join(chunk["token"]["text"] for chunk in stream.chunks)
        == stream.chunks[-1]["generated_text"]
        == expected.text
    )
    reason = (
        "length" if expected.finish_reason == "length" else "stop_sequence" if expected.stop_reason else "eos_token"
    )
    for summary in (details, stream.chunks[-1]["details"]):
        assert (summary["finish_reason"], summary["generated_tokens"], summary["inputs"]) == (
            reason,
            len(scored),
            PROMPT,
        )


def test_lmi_has_no_rules_of_its_own(serve):
    served = serve("gpt2")
    reply = served.call("/invocations", {"inputs": PROMPT, "parameters": {"temperature": 1.4, "do_sample": False}}).json
    assert reply["generated_text"] == served.model.llm.generate(PROMPT)[0].outputs[0].text
    assert "temperature=1.4 (request) has no effect" in reply["notices"][0]


def test_lmi_with_lists_and_several_sequences(serve):
    served, parameters = serve("t5"), {"num_beams": 4, "n": 3, "max_new_tokens": 5}
    answers = served.call("/invocations", {"inputs": [PROMPT, "one"], "parameters": parameters}).json
    expected = [
        [output.text for output in result.outputs]
        for result in served.model.llm.generate([PROMPT, "one"], **parameters)
    ]
    assert [
        [each["generated_text"] for each in (answer, *answer["details"]["best_of_sequences"])] for answer in answers
    ] == expected
    chunks = served.call("/invocations", {"inputs": [PROMPT, "one"], "parameters": parameters, "stream": True}).chunks
    assert {chunk["sequence"]: chunk["generated_text"] for chunk in chunks if "details" in chunk} == dict(
        enumerate([*expected[0], *expected[1]])
    )


def test_invocations_picks_the_schema_by_key(serve):
    lines = serve("gpt2").call("/invocations", {"prompt": "a", "stream": True, "max_tokens": 2}).text.splitlines()
    assert [json.loads(line)["object"] for line in lines] == ["text_completion"] * 2
    assert serve("gpt2").call("/invocations", {"prompt": "a"}).json["object"] == "text_completion"
    assert (
        serve("gpt2").call("/invocations", {"messages": [{"role": "user", "content": "a"}]}).json["object"]
        == "chat.completion"
    )


@pytest.mark.parametrize(
    "body",
    [b"{", {}, {"inputs": 5}, {"inputs": "a", "parameters": []}, {"inputs": "a", "parameters": {"top_p": 2}}],
    ids=str,
)
def test_a_bad_payload_is_424_for_lmi_and_422_for_tgi(serve, body):
    lmi, tgi = (serve("gpt2").call(path, body) for path in ("/invocations", "/generate"))
    assert (lmi.status, lmi.json["code"], tgi.status, tgi.json["error_type"]) == (424, 424, 422, "validation")
    assert serve("gpt2").call("/predictions/other", body).status == 404


def test_lmi_ends_a_failed_stream_with_its_error_token(serve):
    last = (
        serve("gpt2")
        .call(
            "/invocations",
            {"inputs": "a", "stream": True, "parameters": {"allowed_token_ids": [5], "no_repeat_ngram_size": 1}},
        )
        .chunks[-1]
    )
    assert (last["token"]["id"], last["details"], last["code"]) == (-1, {"finish_reason": "error"}, 424)


@pytest.mark.parametrize("route", ["tgi", "lmi"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1.3, "top_k": 9, "seed": 4}, {"repetition_penalty": 1.5, "max_new_tokens": 7}],
    ids=str,
)
def test_inference_client_equals_the_library_streamed_or_not(serve, route, settings):
    served = serve("llama", tgi_compat=True)
    client = huggingface_hub.InferenceClient(served.url + ("/invocations" if route == "lmi" else ""), token="unused")
    [expected] = served.model.llm.generate(PROMPT, **settings)[0].outputs
    assert (
        client.text_generation(PROMPT, **settings)
        == "".join(client.text_generation(PROMPT, stream=True, **settings))
        == expected.text
    )
    assert [
        token.id for token in client.text_generation(PROMPT, details=True, **settings).details.tokens
    ] == expected.token_ids
    events = list(client.text_generation(PROMPT, details=True, stream=True, **settings))
    assert ([event.token.id for event in events], events[-1].generated_text) == (expected.token_ids, expected.text)


def test_tgis_own_fields(serve):
    served = serve("gpt2")
    llm = served.model.llm

    def generate(**parameters):
        return served.call("/generate", {"inputs": PROMPT, "parameters": parameters}).json

    assert (
        generate(grammar={"type": "regex", "value": "abc"}, stop=["b"], return_full_text=True)["generated_text"]
        == PROMPT + "ab"
    )
    details = generate(truncate=2, decoder_input_details=True, top_n_tokens=2, max_new_tokens=3)["details"]
    assert [token["id"] for token in details["prefill"]] == llm.generate(PROMPT)[0].prompt_token_ids[-2:]
    assert [len(top) for top in details["top_tokens"]] == [2, 2, 2]
    best = generate(best_of=3, seed=2)
    assert (best["generated_text"], len(best["details"]["best_of_sequences"])) == (
        llm.generate(PROMPT, best_of=3, seed=2)[0].outputs[0].text,
        2,
    )
    assert "watermark is not supported" in generate(watermark=True)["error"]
    events = served.call("/generate_stream", {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}}).chunks
    assert [(event["index"], event["details"] and event["details"]["finish_reason"]) for event in events] == [
        (1, None),
        (2, "length"),
    ]
    assert served.call("/info").json["model_id"] == "m"


def test_lmi_cuts_a_prompt_on_the_left_unless_told_otherwise(serve):
    served = serve("gpt2")
    ids = served.model.tokenizer(PROMPT).input_ids
    for side, kept in (({}, ids[-2:]), ({"truncation_side": "right"}, ids[:2])):
        parameters = {"truncate": 2, "decoder_input_details": True, "max_new_tokens": 1, **side}
        details = served.call("/invocations", {"inputs": PROMPT, "parameters": parameters}).json["details"]
        assert [token["id"] for token in details["prefill"]] == kept


@pytest.mark.parametrize("parameters", [{"num_beams": 3}, {"best_of": 3, "seed": 2}], ids=str)
def test_lmi_gives_the_runners_up(serve, parameters):
    served = serve("t5")
    answer = served.call("/invocations", {"inputs": PROMPT, "parameters": parameters}).json
    texts = [each["generated_text"] for each in (answer, *answer["details"]["best_of_sequences"])]
    assert texts[0] == served.model.llm.generate(PROMPT, **parameters)[0].outputs[0].text
    assert sorted(texts) == sorted(
        each.text for each in served.model.llm.generate(PROMPT, n=3, **parameters)[0].outputs
    )


@pytest.mark.parametrize(("formatter", "media"), [("jsonlines", "application/jsonlines"), ("sse", "text/event-stream")])
def test_an_output_formatter_streams_unasked(serve, formatter, media):
    served, body = serve("gpt2", output_formatter=formatter), {"inputs": PROMPT, "parameters": {"max_new_tokens": 3}}
    reply, whole = served.call("/invocations", body), served.call("/invocations", body | {"stream": False}).json
    assert (reply.headers["content-type"], len(reply.chunks)) == (media, 3)
    assert reply.chunks[-1]["generated_text"] == whole["generated_text"]
    assert served.call("/invocations", {"prompt": PROMPT}).json["object"] == "text_completion"


def test_tgi_compat_turns_details_on(serve):
    served = serve("llama", tgi_compat=True)
    [answer] = served.call("/invocations", {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}}).json
    assert len(answer["details"]["tokens"]) == 2
    assert "details" not in served.call("/invocations", {"inputs": PROMPT, "parameters": {"details": False}}).json[0]


@pytest.mark.parametrize(
    ("data", "charset", "text"),
    [("é fish".encode(), "", "é fish"), (b"\xe9", "; charset=ISO-8859-1", "é"), (b'{"a": 1}', "", '{"a": 1}')],
)
def test_lmi_takes_plain_text_as_a_list_of_one(serve, data, charset, text):
    served = serve("gpt2")
    [answer] = served.call("/invocations", data, content_type=f"text/plain{charset}").json
    assert answer["generated_text"] == served.model.llm.generate(text)[0].outputs[0].text


def test_plain_text_that_is_a_request_or_no_text(serve):
    call = serve("gpt2").call
    assert (
        call("/invocations", {"inputs": "a"}, content_type="text/plain").json
        == call("/invocations", {"inputs": "a"}).json
    )
    for content_type in ("text/plain", "text/plain; charset=nonesuch"):
        assert "Send it as UTF-8" in call("/invocations", b"\xe9", content_type=content_type).json["error"]
    assert "no such adapter" in call("/invocations", {"inputs": "a"}, adapter="french").json["error"]


def test_under_tgis_defaults_invocations_answers_as_tgis_does(serve):
    call = serve("gpt2", defaults="tgi", enable_prefix_caching=False).call
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3, "details": True}}
    for each, status in ((body, 200), (body | {"stream": True}, 200), ({"inputs": ""}, 422), (b"{", 422)):
        ours, tgis = call("/invocations", each), call("/", each)
        assert (ours.status, ours.text, ours.headers["content-type"]) == (
            status,
            tgis.text,
            tgis.headers["content-type"],
        )
    assert call("/invocations", {"prompt": "a", "max_tokens": 1, "stream": True}).text.endswith("data: [DONE]\n\n")
    assert call("/predictions/m", body).json["details"]["inputs"] == PROMPT


@pytest.mark.parametrize(
    ("changes", "revision", "ignored"),
    [
        ({}, "v1", []),
        ({"HF_REVISION": "", "HF_MODEL_REVISION": "v2"}, "v2", []),
        ({"OPTION_REVISION": "v3"}, "v3", ["HF_REVISION"]),
        ({"OPTION_MODEL_ID": "c/d"}, None, ["HF_REVISION"]),
        ({"HF_MODEL_ID": "."}, None, ["HF_REVISION"]),
        ({"HF_TASK": "summarization", "SERVING_BATCH_SIZE": "4"}, "v1", ["HF_TASK", "SERVING_BATCH_SIZE"]),
    ],
    ids=str,
)
def test_a_containers_variables_are_honoured_or_listed(tmp_path, changes, revision, ignored):
    (tmp_path / "model.py").touch()
    deployment = read_deployment(tmp_path, {"HF_MODEL_ID": "a/b", "HF_REVISION": "v1"} | changes)
    assert (deployment.options.get("revision"), deployment.ignored) == (revision, [*ignored, "model.py"])


def test_the_properties_file_beats_the_environment(tmp_path):
    environment = {
        "HF_MODEL_ID": "a/b",
        "OPTION_DTYPE": "fp16",
        "OPTION_TGI_COMPAT": "True",
        "OPTION_TENSOR_PARALLEL_DEGREE": "max",
        "HOME": "x",
    }
    assert read_deployment(tmp_path, environment) == (
        "a/b",
        {"dtype": "fp16", "tgi_compat": True, "tensor_parallel_size": None},
        [],
    )
    lines = [
        "# a comment",
        "engine=Python",
        "option.model_id = c/d",
        'option.dtype="bf16"',
        "option.max-rolling-batch-size: 8",
        "option.task=text-generation",
    ]
    (tmp_path / "serving.properties").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    model, options, ignored = read_deployment(tmp_path, environment)
    assert (model, options["dtype"], options["max_num_seqs"], ignored) == ("c/d", "bf16", 8, ["engine", "option.task"])


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "There is no model"), ("option.model_id=s3://b/k", "does not read S3"), ("\nmodel id", "Line 2")],
)
def test_a_bad_deployment_is_refused(tmp_path, text, message):
    (tmp_path / "serving.properties").write_text(text)
    with pytest.raises(InputError, match=message):
        read_deployment(tmp_path, {})


def test_tokens_that_come_together_each_get_their_own_text(serve):
    parameters = {"num_beams": 2, "grammar": {"type": "regex", "value": "[0-9]{3}"}}
    tokens = [
        chunk["token"]
        for chunk in serve("gpt2").call("/generate_stream", {"inputs": "a", "parameters": parameters}).chunks
    ]
    assert [(len(token["text"]), token["special"]) for token in tokens] == [(1, False)] * 3 + [(0, True)]


def test_sagemaker_takes_that_platforms_folder_and_port(run, tiny, monkeypatch):
    seen = []
    monkeypatch.setattr(properties, "SAGEMAKER_FOLDER", tiny("t5").name)
    monkeypatch.setattr(http_server, "reserve_port", lambda config: contextlib.nullcontext())
    monkeypatch.setattr(
        http_server, "serve", lambda llm, config, _: seen.append((llm.model_info.name, config.host, config.port))
    )
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(logging.getLogger("samewise"), "setLevel", lambda level: None)
    assert run("serve", "--sagemaker")[0] == 0
    assert seen == [(str(tiny("t5").name), "0.0.0.0", 8080)]
