"""A server's own process, under mixed requests, hang-ups, a small cache and updates. `make soak` is longer."""

import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.effort import EFFORT, thorough
from tests.support.engines import cache_bytes
from tests.support.http import Served
from tests.support.requests import random_ids
from tests.support.weights import logprobs_of, trained

ROUNDS, REQUESTS = 10, 200 * EFFORT
SEARCHES = [
    {},
    {"num_beams": 3},
    {"temperature": 1.0, "top_p": 0.9, "n": 2},
    {"structured_outputs": {"regex": "[a-e]+"}},
]
KEY = {"authorization": "Bearer k"}


@contextmanager
def server(model, log):
    flags = ["--port", 0, "--api-key", "k", "--enable-weight-routes", "--kv-cache-memory-bytes", cache_bytes(model, 32)]
    flags += ["--max-step-seconds", 0.001]  # A tiny model's steps are then split too.
    command = [sys.executable, "-m", "samewise", "serve", *map(str, [model.name, *flags])]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while not (match := re.search(r"http://127.0.0.1:(\d+)", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield Served(int(match[1])), psutil.Process(process.pid)
        finally:
            process.kill()


def metric(served, name):
    return float(re.search(rf"^vllm:{name}\S* (\S+)", served.call("/metrics", **KEY).text, re.MULTILINE)[1])


def engine_switches(process):
    """Of every thread but the event loop's, which wakes ten times a second to look for a signal."""
    others = [thread.id for thread in process.threads() if thread.id != process.pid]
    return [psutil.Process(thread).num_ctx_switches() for thread in others]


@thorough
@pytest.mark.skipif(sys.platform != "linux", reason="takes threads for processes")
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_answers_stay_equal_memory_flat_and_an_idle_server_still(tiny, tmp_path, family):
    models = [tiny(family), trained(tiny(family), tmp_path / "new")]  # For even versions, and for odd ones.
    answers = []

    def send(number):
        rng = random.Random(number)
        if number % 50 == 49:
            version = number // 50
            weights = (models[version % 2].name / "model.safetensors").read_bytes()
            assert served.call(f"/update_weights?version={version}", weights, **KEY).status == 200
            return
        prompt = random_ids(random.Random(number % 7), 80, 20) + random_ids(rng, 80, rng.randrange(50))
        settings = {"max_tokens": rng.choice([1, 5, 9, 17, 70]), "seed": number, "logprobs": 0, **rng.choice(SEARCHES)}
        body = {"prompt": prompt, "return_token_ids": True, "stream": rng.random() < 0.5, **settings}
        body["priority"] = rng.choice([0, 0, -1, 1])
        if rng.random() < 0.05:  # A larger call, whose first prompt is the one that is checked.
            body["prompt"] = [prompt, *(random_ids(rng, 80, 40) for _ in range(3))]
        if rng.random() < 0.1:
            with served.begin("/v1/completions", body, headers=KEY) as connection:
                if body["stream"]:
                    connection.recv(1)
            return
        reply = served.call("/v1/completions", body, **KEY)
        assert reply.status == 200, reply.text
        answers.append((prompt, settings, reply.chunks))

    with server(models[0], tmp_path / "log") as (served, process), ThreadPoolExecutor(24) as clients:
        megabytes = []
        for start in range(0, ROUNDS * REQUESTS, REQUESTS):
            list(clients.map(send, range(start, start + REQUESTS)))
            megabytes.append(process.memory_info().rss >> 20)
        time.sleep(0.5)
        before, seconds = engine_switches(process), sum(process.cpu_times()[:2])
        time.sleep(1)
        assert engine_switches(process) == before
        print(f"\n{family}: MB after each tenth {megabytes}; idle CPU {sum(process.cpu_times()[:2]) - seconds:.0%}")
        assert metric(served, "num_preemptions") > 0
        assert metric(served, "kv_cache_usage_perc") == 0
    assert megabytes[-1] <= 1.05 * megabytes[2]
    assert "Traceback" not in (tmp_path / "log").read_text()

    for prompt, settings, chunks in answers:
        for alone in models[chunks[-1]["weights_version"] % 2].llm.generate([prompt], **settings)[0].outputs:
            parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == alone.index]
            assert [token for part in parts for token in part["token_ids"]] == alone.token_ids
            assert [value for part in parts for value in part["logprobs"]["token_logprobs"]] == logprobs_of(alone)
            assert "".join(part["text"] for part in parts) == alone.text
