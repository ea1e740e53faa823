"""Limits, keys, metrics, and staying alive."""

import base64
import json
import logging
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from samewise.backends.machine import MEMORY_BOUND_TOKENS, instruction_set
from samewise.engine import policy
from samewise.engine.speculation.speculator import DraftStats
from samewise.server import connection as limits
from tests.support.drafts import draft_at_random
from tests.support.effort import repetitions
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.http import ENDLESS, Served

COMPLETIONS = "/v1/completions"
LONG = {"max_model_len": 300_000}


@pytest.fixture
def blocking(monkeypatch):
    """The settings of a request that never ends, and never gives its slot to a later one."""
    monkeypatch.setattr(policy, "TIME_SLICE_STEPS", 1 << 60)
    return {"priority": -1, **ENDLESS}


def metrics(served):
    families = text_string_to_metric_families(served.call("/metrics").text)
    return {
        (sample.name.removeprefix("vllm:"), sample.labels.get("finished_reason")): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": "a" * 5000}, 413, "limit of 4000 bytes"),
        (iter([b"x" * 3000] * 2), 413, "limit of 4000 bytes"),
        (b'{"prompt":' + b"[" * 100 + b"]" * 100 + b"}", 400, "80 levels"),
        (b"[" * 3999, 400, "80 levels"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b'{"prompt": "\\ud800"}', 400, "surrogate"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "top_p is nan"),
        ({"prompt": ["a"] * 257}, 400, "--max-prompts"),
        ({"prompt": ["a"] * 9, "n": 128}, 400, "--max-queue"),
        ({"prompt": "a", "n": 128, "logprobs": 20}, 400, "--max-total-logprobs"),
        ({"prompt": "a", "num_beams": 32, "stop_token_ids": list(range(65))}, 400, "Beams times stop tokens is 2080"),
        ({"prompt": "a", "best_of": 129}, 400, "--max-n"),
        ({"prompt": "a", "beam_width": 33}, 400, "--max-beams"),
        ({"prompt": "a", "use_beam_search": True, "n": 33}, 400, "--max-beams"),
        ({"prompt": "a", "logprobs": -1}, 400, "--max-logprobs"),
        ({"prompt": ["a"] * 200, "suppress_tokens": [5] * 500}, 400, "--max-total-settings-bytes"),
        ({"prompt": "a", "n": 99, "explain": True, "stop": "a" * 1020}, 400, "--max-total-settings-bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_refuses(serve, body, status, message):
    reply = serve("gpt2", max_body_bytes=4000, max_total_settings_bytes=100_000).call(COMPLETIONS, body)
    assert (reply.status, message in reply.json["error"]["message"]) == (status, True), reply.text


def test_the_key_guards_every_route_but_health(serve):
    served = serve("gpt2", api_key=["one", "two"])
    for path in (
        "/",
        "/v1/models",
        "/metrics",
        "/info",
        "/version",
        "/playground/absent.js",
        "/invocations",
        "/generate",
        "/tokenize",
        "/absent",
    ):
        assert [served.call(path, body, Authorization="Bearer é").status for body in (None, {})] == [401, 401]
    assert [served.call(path).status for path in ("/health", "/ping")] == [200, 200]
    for header in ("Bearer two", "Basic " + base64.b64encode(b"anyone:one").decode()):
        assert served.call("/v1/models", Authorization=header).status == 200


def test_other_sites_pages_get_in_only_when_allowed(serve):
    page = {"Origin": "http://page.test", "Sec_Fetch_Site": "cross-site"}
    closed, opened = serve("gpt2"), serve("gpt2", allowed_origins=['["http://page.test"]'])
    assert "access-control-allow-origin" not in closed.call("/v1/models", **page).headers
    assert closed.call(COMPLETIONS, {"prompt": "a"}, **page).status == 403
    assert closed.call(COMPLETIONS, {"prompt": "a"}, **page | {"Sec_Fetch_Site": "same-site"}).status == 403
    reply = opened.call(COMPLETIONS, {"prompt": "a"}, **page)
    assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, "http://page.test")


def test_a_request_id_is_in_the_reply_and_the_log_and_the_prompt_is_not(serve, caplog):
    caplog.set_level(logging.INFO, "samewise.server")
    reply = serve("gpt2").call(COMPLETIONS, {"prompt": "secret"}, X_Request_Id="job-7")
    assert (reply.headers["x-request-id"], reply.json["id"]) == ("job-7", "cmpl-job-7")
    assert re.fullmatch("[0-9a-f]{32}", serve("gpt2").call("/%0Aforged", X_Request_Id="a b").headers["x-request-id"])
    serve("gpt2", log_prompts=True).call(COMPLETIONS, {"prompt": "shown\nline"})
    assert "job-7 POST '/v1/completions' 200" in caplog.text
    assert ("secret" in caplog.text, "shown\\nline" in caplog.text, "\nforged" in caplog.text) == (False, True, False)


def test_metrics_count_the_drafts(serve, monkeypatch):
    monkeypatch.setitem(MEMORY_BOUND_TOKENS, instruction_set(), 6)
    draft_at_random(monkeypatch, random.Random(0))
    served = serve("llama", threads=2)
    served.call(COMPLETIONS, {"prompt": "one", "max_tokens": 60, "allowed_token_ids": [5, 6]})
    metrics(served)  # To read them counts nothing twice.
    found = metrics(served)
    drafts, tokens, accepted = (found[f"spec_decode_num_{name}_total", None] for name in DraftStats._fields)
    assert 0 < accepted < 60
    assert tokens >= max(drafts, accepted)


def test_metrics_count_the_work(serve):
    served = serve("llama", threads=1)
    for stream in (False, True):
        served.call(COMPLETIONS, {"prompt": [5] * 20, "max_tokens": 4, "ignore_eos": True, "stream": stream})
    found = metrics(served)
    expected = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 8,
        "prefix_cache_hits_total": 16,
        "num_requests_running": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 6,
    }
    assert {name: found[name, None] for name in expected} == expected
    assert found["request_success_total", "length"] == 2
    assert 0 < found["request_prefill_time_seconds_sum", None] < found["e2e_request_latency_seconds_sum", None]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_work_running_or_queued(serve, blocking, stream):
    served = serve("t5", max_num_seqs=1, allowed_origins=["*"], **LONG)
    first = served.begin(COMPLETIONS, {"prompt": "a", "stream": stream, **blocking})
    served.wait_for(running=1)
    second = served.begin("/invocations", {"inputs": "a", "stream": stream, "parameters": ENDLESS})
    served.wait_for(running=1, waiting=1)
    second.close()
    served.wait_for(running=1)
    first.close()
    served.wait_for(running=0)
    assert metrics(served)["request_success_total", "abort"] >= 2


def test_a_slow_reader_holds_nobody_up_and_is_dropped_in_the_end(serve, monkeypatch):
    served = serve("t5", max_queue=65, **LONG)
    monkeypatch.setattr(limits, "STALL_SECONDS", 1.0)
    with served.begin(
        COMPLETIONS,
        {"prompt": "a", "stream": True, "n": 64, "logprobs": 20, "max_tokens": 200, "ignore_eos": True},
        receive_buffer=1024,
    ) as slow:
        assert slow.recv(12) == b"HTTP/1.1 200"
        assert served.call(COMPLETIONS, {"prompt": "a"}).status == 200
        # The engine finishes it, though the sockets' buffers hold only a part of its 10 MB.
        served.wait_for(running=0)
        assert served.call(COMPLETIONS, {"prompt": ["a"] * 64, "max_tokens": 1}).status == 200
        deadline = time.monotonic() + 30
        while served.server.server_state.tasks:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_past_the_queue_limit_requests_are_refused_and_the_accepted_ones_finish(serve, blocking):
    served = serve("t5", max_queue=4, max_num_seqs=1, **LONG)
    blocker = served.begin(COMPLETIONS, {"prompt": "a", **blocking})
    served.wait_for(running=1)
    with ThreadPoolExecutor() as pool:
        accepted = [pool.submit(served.call, COMPLETIONS, {"prompt": "one"}) for _ in range(3)]
        served.wait_for(running=1, waiting=3)
        refused = [
            served.call(COMPLETIONS, {"prompt": "a"}),
            served.call("/invocations", {"inputs": "a"}),
            served.call("/generate", {"inputs": "a"}),
        ]
        assert [(reply.status, reply.headers["retry-after"]) for reply in refused] == [
            (503, "1"),
            (503, "1"),
            (429, "1"),
        ]
        blocker.close()
        assert [future.result().status for future in accepted] == [200] * 3
    assert served.call(COMPLETIONS, {"prompt": ["a"] * 4}).status == 200


def test_one_request_that_fills_the_queue_shuts_out_no_smaller_one(serve):
    served = serve("t5", max_queue=4, **LONG)
    with served.begin(COMPLETIONS, {"prompt": ["a"] * 4, **ENDLESS}):
        served.wait_for(running=4)
        assert [served.call(COMPLETIONS, {"prompt": ["a"] * count}).status for count in (1, 3, 4)] == [200, 200, 503]
    served.wait_for(running=0)


def test_a_head_has_a_limit_on_its_size_and_its_time(serve, monkeypatch):
    served = serve("t5")
    with socket.create_connection(("127.0.0.1", served.port), 30) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\n" + b"a: %s\r\n" % (b"b" * 1000) * 40_000)
    monkeypatch.setattr(limits, "HEAD_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", served.port), 30) as connection:
        connection.sendall(b"GET /health HTT")
        assert connection.recv(1) == b""
    assert served.call(COMPLETIONS, {"prompt": "a", "max_tokens": 3000, "ignore_eos": True}).status == 200


def test_a_dead_engine_fails_health_and_every_waiting_request(serve, blocking):
    served = serve("t5", max_num_seqs=1, threads=1, **LONG)
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(served.call, COMPLETIONS, {"prompt": "a", "stream": True, **blocking})
        served.wait_for(running=1)
        queued = pool.submit(served.call, COMPLETIONS, {"prompt": "a"})
        served.wait_for(running=1, waiting=1)
        served.llm._engine.post(lambda core: 1 / 0)
        assert "has died" in streamed.result().chunks[-1]["error"]["message"]
        assert queued.result().status == 503
    assert [served.call(*request).status for request in (["/health"], ["/ping"], [COMPLETIONS, {"prompt": "a"}])] == [
        503
    ] * 3


JUNK = [
    None,
    True,
    -1,
    0,
    1.5,
    70000,
    10**30,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [None],
    [70000],
    {},
    {"a": []},
    [{"role": 1}],
    {"type": "json"},
]
FIELDS = [
    "prompt",
    "inputs",
    "messages",
    "parameters",
    "model",
    "stream",
    "stream_options",
    "echo",
    "logprobs",
    "top_logprobs",
    "n",
    "best_of",
    "num_beams",
    "stop",
    "stop_token_ids",
    "logit_bias",
    "max_tokens",
    "min_tokens",
    "truncate",
    "seed",
    "response_format",
    "structured_outputs",
    "grammar",
    "top_n_tokens",
    "details",
    "explain",
    "chat_template_kwargs",
    "request_id",
    "tool_choice",
    "tokens",
    "bad_words",
    "use_cache",
]


def mixed_request(rng):
    prompt = rng.choice(["one", "the red fish " * 9])
    settings = rng.choice([{}, {"num_beams": 2}, {"temperature": 1.0, "seed": 1}]) | {
        "max_tokens": rng.choice([2, 20]),
        "ignore_eos": True,
    }
    path, body = rng.choice([
        (COMPLETIONS, {"prompt": prompt, **settings}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}], **settings}),
        ("/invocations", {"inputs": prompt, "parameters": {**settings}}),
        ("/", {"inputs": prompt, "parameters": {**settings}}),
    ])  # fmt: skip
    body["stream"], fate = rng.random() < 0.5, rng.choices(["whole", "malformed", "dropped"], [8, 1.4, 0.6])[0]
    if fate == "malformed":
        for _ in range(rng.randint(1, 2)):
            target = body["parameters"] if isinstance(body.get("parameters"), dict) and rng.random() < 0.7 else body
            target[rng.choice(FIELDS)] = rng.choice(JUNK)
        path = rng.choice([path] * 4 + ["/tokenize", "/detokenize"])
    return fate, path, body, (prompt, json.dumps(settings))


def text_of(chunk):
    chunk = chunk[0] if isinstance(chunk, list) else chunk
    [choice] = chunk.get("choices", [{"text": chunk.get("generated_text") or ""}])
    return choice["text"] if "text" in choice else (choice.get("delta") or choice["message"])["content"]


def test_mixed_requests_give_no_500_no_hang_and_no_leaked_page(serve, tiny, caplog):
    served, rng = serve("t5", threads=1, kv_cache_memory_bytes=cache_bytes(tiny("t5"), 60)), random.Random(0)
    requests = [mixed_request(rng) for _ in range(repetitions(800, 2000))]
    alone = {
        key: tiny("t5").llm.generate(key[0], **json.loads(key[1]))[0].outputs[0].text
        for key in {request[3] for request in requests}
    }

    def send(request):
        fate, path, body, key = request
        if fate == "dropped":
            with served.begin(path, body) as connection:
                return body["stream"] and connection.recv(1)
        reply = served.call(path, body)
        assert reply.status < 500, (body, reply.text)
        assert fate == "malformed" or "".join(map(text_of, reply.chunks)) == alone[key]
        return reply.status

    with ThreadPoolExecutor(24) as pool:
        statuses = list(pool.map(send, requests))
    assert {200, 400, 422, 424} <= set(statuses)
    served.wait_for(running=0)
    assert inspect(served.llm, is_empty)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_the_command_reads_lmis_set_up_and_drains_on_sigterm(tiny, tmp_path):
    (tmp_path / "serving.properties").write_text("option.max_model_len=9000\noption.rolling_batch=vllm\n")
    environment = {**os.environ, "HF_MODEL_ID": str(tiny("t5").name), "OPTION_OUTPUT_FORMATTER": "sse"}
    command = [sys.executable, "-m", "samewise", "serve", "--port"]
    with subprocess.Popen([*command, "0"], cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "option.rolling_batch" in process.stderr.readline()
            port = next(match[1] for line in process.stderr if (match := re.search(r"http://127.0.0.1:(\d+)", line)))
            taken = subprocess.run([*command, port], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert (taken.returncode, "Choose another --host or --port" in taken.stderr) == (2, True)

            body = {"inputs": "a", "stream": True, "parameters": {"max_new_tokens": 5000, "ignore_eos": True}}
            with Served(int(port)).begin("/invocations", body) as connection, connection.makefile("rb") as reply:
                assert b"200" in reply.readline()
                process.send_signal(signal.SIGTERM)
                assert reply.read().count(b"data: {") == 5000
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_what_outlasts_the_drain_gets_an_error_in_its_dialect(serve, caplog):
    served = serve("t5", drain_seconds=0, **LONG)
    with ThreadPoolExecutor() as pool:
        plain, streamed = (
            pool.submit(served.call, COMPLETIONS, {"prompt": "a", "stream": stream, **ENDLESS})
            for stream in (False, True)
        )
        served.wait_for(running=2)
        served.server.should_exit = True
        assert plain.result().status == streamed.result().chunks[-1]["error"]["code"] == 503
    assert "Traceback" not in caplog.text
