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
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from samewise import LLM


class Stream(NamedTuple):
    token_ids: list[int]
    times: list[float]
    """Of the request, and then of each event."""


async def stream_all(port: int, work: dict[str, Any], clients: int) -> list[Stream]:
    """On bare sockets, since the clients share the server's cores."""
    queue, streams = list(enumerate(work["prompts"]))[::-1], {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while queue:
            index, prompt = queue.pop()
            body = json.dumps({"prompt": prompt, "stream": True, "return_token_ids": True, **work["options"]}).encode()
            writer.write(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            streams[index] = stream = Stream([], [time.perf_counter()])
            if b" 200 " not in (head := await reader.readuntil(b"\r\n\r\n")):
                sys.exit(f"The server refused: {head!r}")
            while (event := (await reader.readuntil(b"\n\n")).partition(b"data: ")[2]) != b"[DONE]\n\n":
                stream.times.append(time.perf_counter())
                stream.token_ids.extend(json.loads(event)["choices"][0]["token_ids"])
            await reader.readuntil(b"0\r\n\r\n")
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return [streams[index] for index in sorted(streams)]


def percentiles(seconds: list[float]) -> str:
    cuts = statistics.quantiles(seconds, n=100)
    return f"{1000 * cuts[49]:.0f} ms at p50, {1000 * cuts[98]:.0f} ms at p99"


def measure(port: int, work: dict[str, Any], clients: int, rounds: int) -> None:
    llm = LLM(work["model"], enable_prefix_caching=False)
    alone = [llm.generate(prompt, **work["options"])[0].outputs[0].token_ids for prompt in work["prompts"]]
    asyncio.run(stream_all(port, work, clients))
    timings, streams = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        llm.generate(work["prompts"], use_tqdm=False, **work["options"])
        middle = time.perf_counter()
        streams += asyncio.run(stream_all(port, work, clients))
        timings.append((middle - start, time.perf_counter() - middle))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="a greedy workload, as for run.py")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    work = json.loads(arguments.workload.read_text())
    command = [sys.executable, "-m", "samewise", "serve", work["model"], "--port", "0", "--no-enable-prefix-caching"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (match := re.search(r"127.0.0.1:(\d+)", text := Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(text)
                time.sleep(0.1)
            measure(int(match[1]), work, arguments.clients, arguments.rounds)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
