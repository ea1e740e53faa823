"""Times streaming clients of `samewise serve` against one offline call, in alternating runs."""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

from samewise import LLM


class Stream(NamedTuple):
    token_ids: list[int]
    times: list[float]
    """Of the request, and then of each event."""


class Client(asyncio.Protocol):
    """Only notes what arrives and when, since it shares the server's cores. It sends prompts until none is left."""

    def __init__(self, queue: list[tuple[int, bytes]], reads: dict[int, list[tuple[float, bytes]]]) -> None:
        self._queue, self._reads = queue, reads
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._send_next()

    def data_received(self, data: bytes) -> None:
        self._own.append((time.perf_counter(), data))
        if not self._own[1][1].startswith(b"HTTP/1.1 200"):
            self._transport.close()
        elif (self._own[-2][1][-7:] + data).endswith(b"\r\n0\r\n\r\n"):
            self._send_next()

    def connection_lost(self, error: Exception | None) -> None:
        self.done.set_result(None)

    def _send_next(self) -> None:
        if not self._queue:
            self._transport.close()
            return
        index, body = self._queue.pop()
        self._own = self._reads[index] = [(time.perf_counter(), b"")]
        self._transport.write(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )


async def stream_all(port: int, work: dict[str, Any], clients: int) -> list[list[tuple[float, bytes]]]:
    bodies = [
        json.dumps({"prompt": prompt, "stream": True, "return_token_ids": True, **work["options"]}).encode()
        for prompt in work["prompts"]
    ]
    queue, reads, loop = list(enumerate(bodies))[::-1], {}, asyncio.get_running_loop()
    connections = await asyncio.gather(
        *(loop.create_connection(lambda: Client(queue, reads), "127.0.0.1", port) for _ in range(clients))
    )
    await asyncio.gather(*(client.done for _, client in connections))
    return [reads[index] for index in sorted(reads)]


def parse(reads: list[tuple[float, bytes]]) -> Stream:
    stream, rest = Stream([], [reads[0][0]]), b""
    for moment, data in reads:
        *events, rest = (rest + data).split(b"\n\n")
        for event in events:
            if (text := event.partition(b"data: ")[2]) != b"[DONE]":
                stream.times.append(moment)
                stream.token_ids.extend(json.loads(text)["choices"][0]["token_ids"])
    if not stream.token_ids:
        sys.exit(f"The server answered {rest!r}")
    return stream


def percentiles(seconds: list[float]) -> str:
    cuts = statistics.quantiles(seconds, n=100)
    return f"{1000 * cuts[49]:.0f} ms at p50, {1000 * cuts[98]:.0f} ms at p99"


def measure(port: int, work: dict[str, Any], clients: int, rounds: int) -> None:
    llm = LLM(work["model"], enable_prefix_caching=False)
    alone = [llm.generate(prompt, **work["options"])[0].outputs[0].token_ids for prompt in work["prompts"]]
    uvloop.run(stream_all(port, work, clients))
    timings, reads = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        llm.generate(work["prompts"], use_tqdm=False, **work["options"])
        middle = time.perf_counter()
        reads += uvloop.run(stream_all(port, work, clients))
        timings.append((middle - start, time.perf_counter() - middle))
    streams = list(map(parse, reads))
    shares, tokens = [offline / served for offline, served in timings], sum(map(len, alone))
    print(
        "Tokens/s offline and served:",
        *(f"{tokens / statistics.median(side):.0f}" for side in zip(*timings, strict=True)),
    )
    print(f"Share of the offline throughput: {statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})")
    print(
        "Answers equal to the answer alone: "
        f"{sum(s.token_ids == ids for s, ids in zip(streams, alone * rounds, strict=True))} of {len(streams)}"
    )
    print("To the first token:", percentiles([stream.times[1] - stream.times[0] for stream in streams]))
    print("Between tokens:", percentiles([b - a for stream in streams for a, b in pairwise(stream.times[1:])]))


@contextmanager
def running_server(model: str, *flags: str) -> Iterator[int]:
    """Gives its port."""
    command = [sys.executable, "-m", "samewise", "serve", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (match := re.search(r"127.0.0.1:(\d+)", text := Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(text)
                time.sleep(0.1)
            yield int(match[1])
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="a greedy workload, as for run.py")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    work = json.loads(arguments.workload.read_text())
    with running_server(work["model"], "--no-enable-prefix-caching") as port:
        measure(port, work, arguments.clients, arguments.rounds)


if __name__ == "__main__":
    main()
