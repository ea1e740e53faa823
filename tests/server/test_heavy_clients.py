"""Large requests and unread replies hold nobody else up."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from samewise.engine.engine import Engine
from samewise.frontend.input_processor import InputProcessor
from samewise.protocols.openai import Completions
from samewise.server import bodies, connection
from tests.support.http import ENDLESS

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
MEGABYTE = "one fish " * 111_111
LARGE_REPLY = {"prompt": "a" * 2000, "echo": True, "n": 128, "temperature": 1.0, "max_tokens": 1}


@pytest.fixture
def served(serve):
    return serve("t5", max_model_len=300_000)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "a", "priority": -3}),
        (CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "priority": -3}),
        ("/invocations", {"inputs": "a", "priority": -3}),
        ("/generate", {"inputs": "a", "parameters": {"priority": -3}}),
    ],
)
def test_every_dialect_passes_a_priority_to_the_engine(served, monkeypatch, path, body):
    seen, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda self, groups: (seen.extend(groups), submit(self, groups)))
    reply = served.call(path, body)
    assert (reply.status, "priority" in reply.text, [group.request.priority for group in seen]) == (200, False, [-3])
    assert "but must be an integer" in served.call(path, json.dumps(body).replace("-3", '"high"').encode()).text


HELD = {
    "parsing": (bodies, "load_json", lambda data, *_: len(data) > 5000, COMPLETIONS, {**SHORT, "x": "a" * 5000}),
    "tokenizing": (
        InputProcessor, "request", lambda _, prompt, *__: len(prompt) > 1, COMPLETIONS, {**SHORT, "prompt": " " * 5000},
    ),
    "compiling": (
        InputProcessor, "resolve", lambda _, __, keywords, ___: "structured_outputs" in keywords,
        COMPLETIONS, {**SHORT, "structured_outputs": {"choice": ["one"]}},
    ),
    "replying": (
        Completions, "reply", lambda _, results: len(results[0].outputs) > 1,
        COMPLETIONS, {**SHORT, "n": 32, "temperature": 1.0},
    ),
    "streaming": (
        Completions, "frame", lambda dialect, _: dialect.request.settings.get("n") == 32,
        COMPLETIONS, {**SHORT, "n": 32, "temperature": 1.0, "stream": True},
    ),
    "/tokenize": (bodies, "load_json", lambda data, *_: len(data) > 5000, "/tokenize", {"prompt": "a" * 5000}),
    "/detokenize": (bodies, "load_json", lambda data, *_: len(data) > 5000, "/detokenize", {"tokens": [5] * 2000}),
}  # fmt: skip


@pytest.mark.parametrize("stage", HELD)
def test_heavy_work_takes_one_thread_and_light_work_goes_past_it(served, monkeypatch, stage):
    owner, name, is_heavy, path, body = HELD[stage]
    original, threads, release = getattr(owner, name), set(), threading.Event()

    def held(*arguments):
        if is_heavy(*arguments):
            threads.add(threading.current_thread())
            release.wait(30)
        return original(*arguments)

    monkeypatch.setattr(owner, name, held)
    with ThreadPoolExecutor() as pool:
        heavy = [pool.submit(served.call, path, body) for _ in range(3)]
        wait_until(lambda: threads and len(served.server.server_state.tasks) == 3)
        light = [served.call("/health"), served.call(COMPLETIONS, SHORT), served.call("/tokenize", {"prompt": "a"})]
        were_held = not any(future.done() for future in heavy)
        release.set()
        assert [reply.status for reply in light + [future.result() for future in heavy]] == [200] * 6
    assert (were_held, len(threads)) == (True, 1)


def test_a_body_and_a_reply_that_are_handled_in_turns_read_the_same(served):
    body = {"prompt": ["é\u2028", [5, 6]], "max_tokens": 2, "logprobs": 2, "temperature": 0.5, "seed": 1}
    padded = json.dumps(body).encode() + b" " * (1 << 19)
    assert served.call(COMPLETIONS, padded).json["choices"] == served.call(COMPLETIONS, body).json["choices"]
    assert "not JSON" in served.call(COMPLETIONS, padded + b"]").text
    assert "80 levels" in served.call(COMPLETIONS, b"[" * (1 << 19)).text


def test_the_tokenizing_routes_keep_the_limit_of_a_prompt(serve):
    served = serve("gpt2")
    for path, body in (
        ("/tokenize", {"prompt": MEGABYTE * 2}),
        ("/tokenize", {"inputs": MEGABYTE * 2}),
        ("/detokenize", {"tokens": [5] * ((1 << 20) + 1)}),
    ):
        reply = served.call(path, body)
        assert (reply.status, "the limit is 1048576" in reply.text) == (400, True)


def test_a_refusal_by_the_start_has_the_words_that_clients_look_for(serve):
    served = serve("gpt2")
    error = served.call(COMPLETIONS, {"prompt": MEGABYTE}).json["error"]
    assert (error["code"], "you requested at least" in error["message"]) == ("context_length_exceeded", True)
    assert ", and are at least" in served.call("/generate", {"inputs": MEGABYTE}).json["error"]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (LARGE_REPLY, {}),
        (LARGE_REPLY, {"connection": "close"}),
        ({**LARGE_REPLY, "stream": True}, {}),
        ({**LARGE_REPLY, "stream": True, **ENDLESS, "prompt": "a", "n": 8}, {}),
    ],
    ids=["whole", "closing", "finished stream", "running stream"],
)
def test_an_unread_reply_is_let_go_with_its_socket_and_its_work(served, monkeypatch, body, headers):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.05)
    state = served.server.server_state
    wait_until(lambda: not state.connections)
    with served.begin(COMPLETIONS, body, receive_buffer=1024, headers=headers) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not state.connections and not state.tasks)
        served.wait_for(running=0)
        with pytest.raises(ConnectionResetError):
            client.makefile("rb").read()


def test_a_reader_that_takes_a_little_between_two_looks_gets_the_whole_reply(served):
    state, reply, looks = served.server.server_state, b"", 0
    wait_until(lambda: not state.connections)
    body = {**LARGE_REPLY, "prompt": "a" * 60_000, "truncate": 4, "return_full_text": True}
    body = {"inputs": body.pop("prompt"), "parameters": body}
    with served.begin("/invocations", body, receive_buffer=1 << 14, headers={"connection": "close"}) as client:
        file = client.makefile("rb")
        while part := file.read(1 << 18):
            reply += part
            with suppress(ValueError):  # It has closed, with the last bytes on their way.
                [protocol] = state.connections
                protocol.loop.call_soon_threadsafe(look_once, protocol, looked := threading.Event())
                looks += looked.wait(30)
    answer = json.loads(reply.partition(b"\r\n\r\n")[2])
    assert (len(answer["details"]["best_of_sequences"]), looks > 20) == (127, True)


def look_once(protocol, looked):
    """After the loop has had its turn to write."""

    def look():
        if protocol in protocol.connections:
            protocol._next_look.cancel()
            protocol._look_for_stall()
        looked.set()

    protocol.loop.call_later(0.005, look)
