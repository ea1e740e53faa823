"""Times samewise beside its peers, in alternating runs, and prints a Markdown table. Linux only.

A workload is a JSON file with `model`, `prompts`, `options` (transformers' names) and `together` (one call for all
prompts, or one for each).
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import engines

Runs = dict[str, list[dict[str, Any]]]

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
_SPIN_DOWN_SECONDS = 0.5  # OpenMP's threads keep a core busy for a while after their work.


def measure(workload: Path, names: list[str], rounds: int) -> Runs:
    """Each engine's first run loads and warms it up, and is dropped."""
    runs: Runs = {name: [] for name in names}
    with ExitStack() as stack:
        workers = {}
        for turn in range(rounds + 1):
            for name in names if turn % 2 else reversed(names):
                if name not in workers:
                    command = [sys.executable, engines.__file__, name, workload]
                    workers[name] = stack.enter_context(
                        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
                    )
                time.sleep(_SPIN_DOWN_SECONDS)
                print(file=workers[name].stdin, flush=True)
                if not (line := workers[name].stdout.readline()):
                    sys.exit(f"{name} failed on {workload}. Are the `bench` extras installed?")
                runs[name].append(json.loads(line))
    return {name: each[1:] for name, each in runs.items()}


def agreement(workload: Path, runs: Runs) -> dict[str, str]:
    from samewise.compare import reference
    from samewise.compare.judge import judge

    work = json.loads(workload.read_text())
    if work["options"].get("do_sample"):
        return dict.fromkeys(runs, "sampled")
    model, tokenizer = engines.load_transformers(work["model"])
    kinds: dict[str, list[str]] = {name: [] for name in runs}
    for index, prompt in enumerate(work["prompts"]):
        expected = reference.generate(model, tokenizer, tokenizer(prompt).input_ids, work["options"])
        each = len(expected.outputs)
        for name, timed in runs.items():
            own = timed[-1]["outputs"][index * each : (index + 1) * each]
            kinds[name].append(judge(expected, [reference.Output(ids, None) for ids in own]).kind)
    return {
        name: f"{found.count('equal')}/{len(found)}"
        + (f", {ties} at near-ties" if (ties := found.count("near-tie")) else "")
        for name, found in kinds.items()
    }


def rate(run: dict[str, Any]) -> float:
    return sum(map(len, run["outputs"])) / run["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", type=Path, help="workload files, or folders of them")
    parser.add_argument(
        "--peers", nargs="+", default=["ct2:float32"], help="ct2:TYPE[:WORKERS[:BATCH]], transformers:TYPE"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    files = [
        file for path in arguments.workloads for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])
    ]
    if not files or not all(map(Path.is_file, files)) or arguments.rounds < 1:
        parser.error("give workload files that exist, and at least one round")
    if unknown := [peer for peer in arguments.peers if peer.split(":")[0] not in engines.ENGINES]:
        parser.error(f"there is no engine {unknown[0]}")
    os.environ.update(_QUIET)

    # All the timing comes first: a worker would inherit the peak memory of a parent that has loaded the reference.
    measured = {}
    for file in files:
        print(f"Timing {file.stem}", file=sys.stderr)
        measured[file] = measure(file, ["samewise", *arguments.peers], arguments.rounds)
    print("| Workload | Engine | Seconds | Tokens/s | samewise's lead (range) | Peak MB | Equal to the reference |")
    print("|---|---|---|---|---|---|---|")
    for file, runs in measured.items():
        equal = agreement(file, runs)
        for name, timed in runs.items():
            leads = [rate(ours) / rate(theirs) for ours, theirs in zip(runs["samewise"], timed, strict=True)]
            lead = (
                "" if name == "samewise" else f"{statistics.median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f})"
            )
            seconds, speed = statistics.median(run["seconds"] for run in timed), statistics.median(map(rate, timed))
            print(
                f"| {file.stem} | {name} | {seconds:.2f} | {speed:.0f} | {lead} | {timed[-1]['peak_mb']:.0f} "
                f"| {equal[name]} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
