"""How start-up time, time and memory behave: a first answer, ten times the prompts, and ever longer sources."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import engines

from samewise import LLM

_FRESH_TRANSFORMERS = """
import sys, transformers as hf
tokenizer, model = (kind.from_pretrained(sys.argv[1]) for kind in (hf.AutoTokenizer, hf.AutoModelForSeq2SeqLM))
print(tokenizer.decode(model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=30)[0]))
"""


def compare(what: str, first: Callable[[], object], second: Callable[[], object], rounds: int) -> None:
    times: tuple[list[float], list[float]] = [], []
    for _ in range(rounds):
        for job, seconds in zip((first, second), times, strict=True):
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
    ratio = statistics.median(a / b for a, b in zip(*times, strict=True))
    print(
        f"{what}: {statistics.median(times[0]):.2f} s against {statistics.median(times[1]):.2f} s, a ratio of "
        f"{ratio:.2f}"
    )


def memory_by_length(model: str) -> None:
    with LLM(model, enable_prefix_caching=False, enable_vocabulary_screening=False) as llm:
        llm.generate([[5] * 16], max_tokens=8)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = engines.peak_megabytes(os.getpid())
        for length in (1000, 2000, 4000):
            llm.generate([[5 + index % 999 for index in range(length)]], max_tokens=8)
            print(f"A source of {length} tokens: {engines.peak_megabytes(os.getpid()) - before:.0f} MB more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="for a cached encoder-decoder")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    work = json.loads(arguments.workload.read_text())
    model, prompts = work["model"], work["prompts"]

    def process(*command: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *command, model, prompts[0]], check=True, capture_output=True)

    compare(
        "A first answer", process("-m", "samewise", "generate"), process("-c", _FRESH_TRANSFORMERS), arguments.rounds
    )
    memory_by_length(model)
    with LLM(model, enable_prefix_caching=False) as llm:
        llm.generate(prompts, **work["options"])
        many, few = (lambda count=count: llm.generate(prompts * count, **work["options"]) for count in (10, 1))
        compare("Ten times the prompts", many, few, arguments.rounds)


if __name__ == "__main__":
    main()
