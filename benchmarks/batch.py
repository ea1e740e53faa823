"""`samewise batch` on parallel text: its rate beside `LLM.generate`, its BLEU, and its memory as the file grows."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, PREFIX = "google-t5/t5-small", "translate English to German: "

_GENERATE = """
import sys, time
from samewise import LLM
llm, lines = LLM(sys.argv[1]), open(sys.argv[3], encoding="utf-8").read().splitlines()
start = time.perf_counter()
llm.generate([sys.argv[2] + line for line in lines], max_tokens=512)
print(time.perf_counter() - start)
"""


def batch(source: Path, target: Path, *flags: str) -> tuple[float, float]:
    """The whole command's seconds, and its peak megabytes."""
    command = ["batch", MODEL, "-i", source, "-o", target, "--template", PREFIX + "{line}", "--overwrite", *flags]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "samewise", *command])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The job failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("english", type=Path)
    parser.add_argument("german", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, short, shares = Path(folder, "out.txt"), Path(folder, "short.txt"), []
        words = arguments.english.read_text(encoding="utf-8").split()
        for rows in (5000, 50_000):
            short.write_text("".join(f"{words[row % len(words)]} {row}\n" for row in range(rows)), encoding="utf-8")
            print(f"{rows} short rows: {batch(short, target, '--max-tokens', '2')[1]:.0f} MB", flush=True)
        for _ in range(arguments.rounds):
            call = float(subprocess.check_output([sys.executable, "-c", _GENERATE, MODEL, PREFIX, arguments.english]))
            shares.append(call / batch(arguments.english, target)[0])
        print(f"The whole command has {statistics.median(shares):.1%} of the rate of the call alone: {shares}")

        import sacrebleu

        ours, theirs = (path.read_text(encoding="utf-8").splitlines() for path in (target, arguments.german))
        print(f"BLEU {sacrebleu.corpus_bleu(ours, [theirs]).score:.2f} on {len(ours)} lines")


if __name__ == "__main__":
    main()
