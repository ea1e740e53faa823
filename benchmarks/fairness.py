"""How long a short request, and a running stream, wait while another client keeps a server busy."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from itertools import pairwise
from typing import Any, NamedTuple

from serving import running_server

_SHORT = json.dumps({"prompt": "The ferry is", "max_tokens": 2, "ignore_eos": True}).encode()
_STREAM = json.dumps({"prompt": "The ferry is", "max_tokens": 1000, "ignore_eos": True, "stream": True}).encode()
_PROBE_SECONDS = 0.4  # Between short requests, on average.


class Load(NamedTuple):
    name: str
    model: str
    bodies: list[dict[str, Any]]
    status: int = 200


def loads() -> list[Load]:
    gpt2, ids = "distilbert/distilgpt2", [100 + index * 7 % 20_000 for index in range(4000)]
    prompts = [f"Story {number}: the" for number in range(256)]
    return [
        Load("256 prompts x 30 tokens", gpt2, [{"prompt": prompts, "max_tokens": 30, "ignore_eos": True}]),
        Load(
            "a prompt of 2,000 tokens", "HuggingFaceTB/SmolLM2-135M-Instruct", [{"prompt": ids[:2000], "max_tokens": 1}]
        ),
        Load("twelve 1 MB prompts, refused", gpt2, [{"prompt": "The ferry is late. " * 55_000}] * 12, 400),
        Load("twelve 1 MB prompts, truncated", gpt2, [{"prompt": "The ferry is late. " * 55_000, "truncate": 32}] * 12),
        Load("a source of 4,000 tokens", "google-t5/t5-small", [{"prompt": ids, "max_tokens": 1}]),
    ]


@contextmanager
def post(port: int, body: bytes) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", body)
        yield connection.getresponse()


def timed(port: int, body: bytes, status: int = 200) -> float:
    start = time.perf_counter()
    with post(port, body) as response:
        text = response.read()
    assert response.status == status, text
    return time.perf_counter() - start


def begin(port: int, load: Load) -> list[Future[float]]:
    """Sends all of the heavy work at once."""
    bodies, clients = [json.dumps(body).encode() for body in load.bodies], ThreadPoolExecutor(len(load.bodies))
    sent = [clients.submit(timed, port, body, load.status) for body in bodies]
    clients.shutdown(wait=False)
    return sent


def seconds_of(heavy: list[Future[float]]) -> float:
    return max(each.result() for each in heavy)


def short_waits(port: int, load: Load, draw: random.Random) -> list[float]:
    """Of short requests that are sent at random moments of the heavy work, and first just after its start."""
    heavy = begin(port, load)
    time.sleep(0.02)
    waits = [timed(port, _SHORT)]
    while wait(heavy, draw.uniform(0, 2 * _PROBE_SECONDS)).not_done:
        waits.append(timed(port, _SHORT))
    seconds_of(heavy)
    return waits


def longest_gap(port: int, load: Load) -> float:
    """Until the heavy work or the stream's 1,000 tokens end."""
    with post(port, _STREAM) as stream:
        stream.readline()
        heavy, times = begin(port, load), [time.perf_counter()]
        while not all(each.done() for each in heavy) and stream.readline():
            times.append(time.perf_counter())
    seconds_of(heavy)
    return max(b - a for a, b in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", default="1")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, draw = parser.parse_args(), random.Random(0)
    print("| Behind | It takes alone | A 2-token request: alone | Median | Longest | A stream's longest gap |")
    for load in loads():
        with running_server(load.model, "--threads", arguments.threads, "--no-enable-prefix-caching") as port:
            alone = statistics.median(timed(port, _SHORT) for _ in range(5))
            seconds, waits, gaps = [], [], []
            for _ in range(arguments.rounds):
                seconds.append(seconds_of(begin(port, load)))
                waits += short_waits(port, load, draw)
                gaps.append(longest_gap(port, load))
        figures = (statistics.median(seconds), alone, statistics.median(waits), max(waits), max(gaps))
        print(f"| {load.name}, {load.model.split('/')[1]} |", *(f"{each:.2f} s |" for each in figures), flush=True)


if __name__ == "__main__":
    main()
