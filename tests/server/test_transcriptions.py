"""The routes for recordings, with OpenAI's own client."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from openai.types.audio import (
    Transcription,
    TranscriptionTextDeltaEvent,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
    TranslationVerbose,
)
from prometheus_client.parser import text_string_to_metric_families

from samewise import InputError, LoRARequest, async_llm
from samewise.errors import GenerationError
from samewise.frontend.speech.call import TranscriptionCall
from samewise.protocols.subtitles import to_srt, to_vtt
from samewise.server import state
from samewise.server.app import build_app
from samewise.server.config import ServerConfig
from tests.server.test_heavy_clients import wait_until
from tests.support.adapters import save_adapter
from tests.support.engines import inspect, is_empty
from tests.support.forms import FORM, TRANSCRIPTIONS, TRANSLATIONS, form, upload
from tests.support.speech import encoded, tones

SHORT, LONG = encoded(tones(0.8)), encoded(tones(3.3, seed=1))
MINUTE = encoded(tones(60), "flac", "flac")


@pytest.fixture(scope="module")
def adapter(whisper, tmp_path_factory):
    return save_adapter(whisper(), tmp_path_factory.mktemp("lora"), target_modules=["q_proj", "fc1"]).name


@pytest.fixture
def served(serve, whisper, adapter):
    return serve(whisper(), lora_modules={"tuned": adapter}, max_beams=4, log_prompts=True)


@pytest.fixture
def strict(serve, whisper):
    limits = {"max_upload_bytes": 150_000, "max_total_upload_bytes": 200_000, "max_audio_seconds": 4}
    return serve(whisper(), api_key="k", max_recordings=2, max_queue=4, **limits)


@pytest.fixture
def audio(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.audio


def offline(served, recording, **settings):
    return served.model.llm.transcribe(recording, **settings)[0]


def counts(served):
    families = text_string_to_metric_families(served.call("/metrics").text)
    return {(each.name, each.labels.get("finished_reason")): each.value for one in families for each in one.samples}


def aborts(served):
    return counts(served).get(("vllm:request_success_total", "abort"), 0)


@pytest.mark.parametrize("recording", [SHORT, LONG], ids=["short", "long"])
def test_each_format_has_the_librarys_transcript(served, audio, recording):
    def create(**fields):
        return audio.transcriptions.create(file=("a.wav", recording), model="m", **fields)

    plain, timed = offline(served, recording), offline(served, recording, return_timestamps=True, logprobs=0)
    reply = Transcription.model_validate(create().to_dict())
    assert (reply.text, reply.usage.seconds) == (plain.text.lstrip(), plain.duration)
    assert ([each.code for each in reply.languages], reply.notices) == ([plain.language], plain.notices)
    assert create(response_format="text") == plain.text.lstrip() + "\n"
    assert (create(response_format="srt"), create(response_format="vtt")) == (to_srt(timed), to_vtt(timed))

    verbose = TranscriptionVerbose.model_validate(create(response_format="verbose_json").to_dict())
    assert (verbose.text, verbose.duration, verbose.words) == (timed.text.lstrip(), timed.duration, None)
    assert verbose.language == {"en": "english", "zh": "chinese", "de": "german"}[timed.language]
    for number, (theirs, ours) in enumerate(zip(verbose.segments, timed.segments, strict=True)):
        fields = theirs.to_dict()
        assert (fields.pop("id"), fields.pop("tokens")) == (number, ours.token_ids)
        assert fields == {name: getattr(ours, name) for name in fields}


def test_words_and_logprobs(served, audio):
    expected = offline(served, LONG, return_timestamps="word", logprobs=0)
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    words = audio.transcriptions.create(file=LONG, model="m", **fields).words
    assert words
    assert [(each.word, each.start, each.end) for each in words] == [
        (each.text.strip(), each.start, each.end) for each in expected.words
    ]
    timestamps = served.model.tokenizer.convert_tokens_to_ids("<|0.00|>")
    pairs = [pair for each in expected.segments for pair in zip(each.token_ids, each.logprobs, strict=True)]
    given = audio.transcriptions.create(file=LONG, model="m", include=["logprobs"]).logprobs
    assert [each.logprob for each in given] == [entry[token].logprob for token, entry in pairs if token < timestamps]
    given = audio.transcriptions.create(file=SHORT, model="m", extra_body={"logprobs": 2}).logprobs
    assert {len(each.top_logprobs) for each in given} == {2}


def test_a_translation(served, audio):
    expected = offline(served, LONG, task="translate", prompt="one fish")
    assert expected.text != offline(served, LONG, prompt="one fish").text
    reply = audio.translations.create(file=LONG, model="whisper-1", prompt="one fish", response_format="verbose_json")
    TranslationVerbose.model_validate(reply.to_dict())
    assert (reply.text, reply.task, reply.language) == (expected.text.lstrip(), "translate", "english")
    assert "this route translates" in upload(served, SHORT, TRANSLATIONS, task="transcribe").json["error"]["message"]


def test_a_stream_has_a_delta_for_each_window(served, audio):
    windows = list(served.model.llm.transcribe_stream(LONG, return_timestamps=True))
    *deltas, done = audio.transcriptions.create(file=LONG, model="m", stream=True, response_format="verbose_json")
    assert [TranscriptionTextDeltaEvent.model_validate(each.to_dict()).seconds_done for each in deltas] == [
        each.seconds_done for each in windows
    ]
    assert "".join(each.delta for each in deltas) == done.text == "".join(each.text for each in windows).lstrip()
    segments = [segment for each in deltas for segment in each.segments]
    assert segments == upload(served, LONG, response_format="verbose_json").json["segments"]
    usage = TranscriptionTextDoneEvent.model_validate(done.to_dict()).usage
    assert (usage.input_tokens, usage.output_tokens) == (165, sum(len(each.token_ids) for each in windows))


def test_a_fault_in_a_stream_is_its_last_event(served, audio, monkeypatch):
    monkeypatch.setattr(TranscriptionCall, "receive", lambda *_: [(0, GenerationError("No token is left."))])
    with pytest.raises(openai.APIError, match="No token is left"):
        list(audio.transcriptions.create(file=LONG, model="m", stream=True))
    assert upload(served, LONG).status == 422


@pytest.mark.parametrize(
    "settings",
    [
        {"language": "German", "prompt": "123", "num_beams": 2, "max_new_tokens": 5},
        {"temperature": 0.9, "seed": 2**53 + 1, "suppress_tokens": [5, 6], "logit_bias": {7: 2.5}},
        {"temperature": [0, 0.5, 1], "logprob_threshold": -0.1, "seed": 1, "condition_on_prev_tokens": True},
        {"bad_words": ["12"], "generation_config": "auto", "priority": -3, "use_cache": True},
    ],
)
def test_any_setting_may_be_a_field(served, audio, settings):
    expected = offline(served, LONG, **settings)
    as_texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
    for fields in (settings, as_texts):
        reply = audio.transcriptions.create(file=LONG, model="m", extra_body={**fields, "explain": True})
        assert (reply.text, reply.notices) == (expected.text.lstrip(), expected.notices)
        given = {name for name, setting in expected.settings.items() if setting.source == "request"}
        assert {name: reply.settings[name]["value"] for name in given} == json.loads(
            json.dumps({name: expected.settings[name].value for name in given})
        )


def test_an_adapter_is_chosen_by_its_name(served, audio, adapter):
    expected = offline(served, LONG, lora_request=LoRARequest("tuned", 1, adapter)).text
    assert expected != offline(served, LONG).text
    assert audio.transcriptions.create(file=LONG, model="tuned").text == expected.lstrip()
    with pytest.raises(openai.NotFoundError, match="or an adapter: 'tuned'"):
        audio.transcriptions.create(file=LONG, model="other")


def test_what_is_ignored_is_named_and_a_sample_can_be_replayed(served):
    fields = {"langauge": "de", "chunking_strategy": "auto", "top_p": "", "temperature": "1", "stream": "False"}
    reply = upload(served, SHORT, return_timestamps="True", **fields).json
    for words in ("Did you mean language?", "chunking_strategy has no effect", "does not show the times of segments"):
        assert words in " ".join(reply["notices"])
    assert upload(served, SHORT, return_timestamps="true", seed=reply["seed"], **fields).json["text"] == reply["text"]

    reply = upload(served, SHORT, response_format="text", explain="true", **fields)
    assert "does not show the settings" in " ".join(json.loads(reply.headers["x-samewise-notices"]))
    assert (
        upload(served, SHORT, response_format="text", seed=reply.headers["x-samewise-seed"], **fields).text
        == reply.text
    )
    many = upload(served, SHORT, response_format="srt", **{"é" * 70 + str(n): "1" for n in range(9)}).headers
    assert len(many["x-samewise-notices"]) <= 3000
    assert "There are more notices" in many["x-samewise-notices"]


REFUSED = [
    ({"response_format": "diarized_json"}, "does not tell speakers apart"),
    ({"response_format": "xml"}, "must be one of json, verbose_json, text, srt, vtt"),
    ({"response_format": "srt", "stream": True}, "srt cannot be streamed"),
    ({"known_speaker_names": ["Ann"]}, "does not tell speakers apart"),
    ({"keywords": ["Ann"]}, "Write them into prompt"),
    ({"chunking_strategy": {"type": "server_vad"}}, "no voice detector"),
    ({"include": ["speakers"]}, "only logprobs"),
    ({"languages": ["en", "de"]}, "Give one, or none"),
    ({"language": "klingon"}, "does not know the language 'klingon'"),
    ({"temperature": "warm"}, "temperature is 'warm'"),
    ({"timestamp_granularities": ["word"]}, "needs response_format verbose_json"),
    (
        {"response_format": "verbose_json", "timestamp_granularities": ["word"], "return_timestamps": False},
        "Give only one",
    ),
    ({"bad_words_ids": [[1, 2], [3]]}, "Send bad_words_ids as JSON text"),
    ({"lora_request": "/a/path"}, "send the adapter's name as model"),
    ({"n": 2}, "A recording gets one transcript"),
    ({"num_beams": 5}, "--max-beams"),
    ({"logprobs": 21}, "--max-logprobs"),
    ({"prompt": "one fish " * 40}, "Shorten the prompt"),
]


def test_what_cannot_be_done_is_refused(audio):
    for fields, words in REFUSED:
        with pytest.raises(openai.BadRequestError, match=words):
            audio.transcriptions.create(file=SHORT, model="m", extra_body=fields)


def test_a_bad_file_or_form_gets_a_400_even_in_a_stream(served, caplog):
    whole, streamed = form(SHORT), [("stream", "true")]
    for body, words in [
        (form(b"", streamed), "is empty"),
        (form(b"Dear Sir, " * 500, streamed), "is not a recording"),
        (form(SHORT[:30], streamed), "cut off"),
        (form(MINUTE[:-3000], streamed), "cut off"),
        (form(None, streamed), "has no file"),
        (form(None, [("file", "talk.mp3")]), "-F file=@talk.mp3"),
        (form(SHORT, [("prompt", b"\xff")]), "not text in UTF-8"),
        (whole.replace(b'name="file"', b'name="audio"'), "only file may be one"),
        (whole[: whole.rindex(b"\r\n--") + 2] + whole, "more than one file"),
        (whole[:-40], "cut off before its last boundary"),
        (b"hello", "not a valid form"),
    ]:
        reply = served.call(TRANSCRIPTIONS, body, **FORM)
        assert (reply.status, words in reply.json["error"]["message"]) == (400, True), reply.text
    assert "must be multipart/form-data" in served.call(TRANSCRIPTIONS, {"file": "a.wav"}).text
    assert served.call(TRANSCRIPTIONS, form(SHORT, [("x", "1")] * 4097), **FORM).status == 413
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_each_kind_of_model_refuses_the_others_routes(serve, served):
    reply = upload(serve("gpt2"), SHORT)
    assert (reply.status, "reads text, and no sound" in reply.text) == (400, True)
    for path, body, status in [
        ("/v1/completions", {"prompt": "a", "stop": "."}, 400),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, 400),
        ("/v1/responses", {"input": "a"}, 400),
        ("/generate", {"inputs": "a"}, 422),
        ("/invocations", SHORT, 424),
    ]:
        reply = served.call(path, body)
        assert (reply.status, "Send a recording to /v1/audio/transcriptions" in reply.text) == (status, True)
    assert "End the client's base URL with /v1" in served.call("/audio/transcriptions", b"a").text
    info = served.call("/info").json
    assert info["model_pipeline_tag"] == "automatic-speech-recognition"
    assert info["languages"] == {"de": "german", "en": "english", "zh": "chinese"}


def test_what_would_fail_every_request_is_named_at_the_start(served, monkeypatch):
    with pytest.raises(InputError, match="above --max-total-upload-bytes"):
        ServerConfig(max_upload_bytes=2 << 30)
    monkeypatch.setattr(state, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"takes PyAV.*samewise\[audio\]"):
        build_app(served.llm, ServerConfig())


def test_metrics_and_the_log_count_a_recording(served, caplog):
    caplog.set_level(logging.INFO, "samewise.server")
    before = counts(served)
    reply = upload(served, LONG, prompt="red fish", response_format="verbose_json")
    upload(served, b"")
    grown = {key: value - before.get(key, 0) for key, value in counts(served).items()}
    assert grown["samewise:audio_seconds_total", None] == pytest.approx(3.3)
    assert grown["vllm:generation_tokens_total", None] == sum(len(each["tokens"]) for each in reply.json["segments"])
    assert [grown.get(("vllm:request_success_total", ending), 0) for ending in ("stop", "error")] == [1, 0]
    assert f"{reply.headers['x-request-id']} 'a.wav' 'red fish'" in caplog.text
    assert f"{reply.headers['x-request-id']} POST '{TRANSCRIPTIONS}' 200" in caplog.text


class Scans:
    """Every scan but a short recording's goes on without end, turn by turn, until `ends` is set."""

    def __init__(self, monkeypatch):
        self.open, self.ends, scan = set(), threading.Event(), async_llm.scan

        def endless(sound, *arguments):
            recording = yield from scan(sound, *arguments)
            self.open.add(key := object())
            try:
                while recording.duration > 0.5 and not self.ends.wait(0.001):
                    yield
            finally:
                self.open.remove(key)
            return recording

        monkeypatch.setattr(async_llm, "scan", endless)


def test_the_limits_on_one_recording(strict, monkeypatch):
    key = {"authorization": "Bearer k"}
    assert upload(strict, SHORT).status == 401
    reply = strict.call(TRANSCRIPTIONS, form(bytes(150_000)), **FORM, **key)
    assert (reply.status, "--max-upload-bytes" in reply.text) == (413, True)
    reply = strict.call(TRANSCRIPTIONS, iter([form(bytes(150_000))]), **FORM, **key)  # With no length announced.
    assert reply.status == 413

    turns, advance = [], async_llm.advance_scan
    monkeypatch.setattr(async_llm, "advance_scan", lambda steps: (turns.append(1), advance(steps))[1])
    reply = strict.call(TRANSCRIPTIONS, form(encoded(0 * tones(60), "flac", "flac")), **FORM, **key)
    assert (reply.status, "4 seconds (--max-audio-seconds)" in reply.text, len(turns)) == (400, True, 1)


@pytest.mark.parametrize(
    ("held", "fields", "words"),
    [
        ([LONG], [], "--max-total-upload-bytes"),
        ([SHORT, SHORT], [], "--max-recordings"),
        ([SHORT], [("num_beams", "3")], "The queue is full"),
    ],
    ids=["bytes", "recordings", "beams"],
)
def test_uploads_cannot_pile_up_and_a_hang_up_ends_a_scan(strict, monkeypatch, held, fields, words):
    scans, headers = Scans(monkeypatch), {**FORM, "authorization": "Bearer k"}
    with ExitStack() as clients:
        for recording in held:
            clients.enter_context(strict.begin(TRANSCRIPTIONS, form(recording, fields), headers=headers))
        wait_until(lambda: len(scans.open) == len(held))
        reply = strict.call(TRANSCRIPTIONS, form(LONG, fields), **headers)
        assert (reply.status, reply.headers["retry-after"], words in reply.text) == (503, "1", True)
    wait_until(lambda: not scans.open)
    scans.ends.set()
    assert strict.call(TRANSCRIPTIONS, form(LONG, fields), **headers).status == 200


def test_a_short_recording_goes_past_a_long_ones_scan(served, monkeypatch):
    scans = Scans(monkeypatch)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(upload, served, LONG)
        wait_until(lambda: scans.open)
        statuses = [upload(served, encoded(tones(0.3))).status, served.call("/health").status]
        assert not long.done()
        scans.ends.set()
        assert [*statuses, long.result().status] == [200] * 3


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_short_recording_goes_past_a_long_ones_windows_and_a_hang_up_ends_them(served, monkeypatch, stream):
    windows, receive, before = [], TranscriptionCall.receive, aborts(served)

    def never_ending(call, index, output):
        transcriber = call._transcribers[index]
        if transcriber.recording.duration > 1:
            windows.append(index)
            call._running.pop(index)
            return call._submit_window(index)  # The same one again.
        return receive(call, index, output)

    monkeypatch.setattr(TranscriptionCall, "receive", never_ending)
    with served.begin(TRANSCRIPTIONS, form(LONG, [("stream", stream)]), headers=FORM):
        wait_until(lambda: windows)
        assert upload(served, SHORT).json["text"] == offline(served, SHORT).text.lstrip()
        so_far = len(windows)
        wait_until(lambda: len(windows) > so_far)
    wait_until(lambda: aborts(served) == before + 1)
    assert inspect(served.llm, is_empty)


def test_a_scan_that_outlasts_the_drain_gets_a_503(serve, whisper, monkeypatch, caplog):
    served, scans = serve(whisper(), drain_seconds=0), Scans(monkeypatch)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(upload, served, LONG)
        wait_until(lambda: scans.open)
        served.server.should_exit = True
        assert reply.result().status == 503
    assert "Traceback" not in caplog.text
