"""Times samewise beside its peers, and prints a Markdown table. Linux only.

A workload is a JSON file with `model`, `prompts`, `options` (transformers' names) and `together` (one call for all
prompts, or one for each). For speech it has `audio` or `spoken` in place of `prompts`.
In the heats each peer runs in each of its set-ups. In the final, the fastest at full precision,
with a draft model and without, and the fastest of all take turns with samewise.
What the results file holds is not measured again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import engines
import report
import speech_engines

Run = dict[str, Any]

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
_SPIN_DOWN_SECONDS = 0.5  # OpenMP's threads keep a core busy for a while after their work.
_MOST_STOLEN, _TRIES = 0.05, 4  # A run is made again if the host's other guests took more of its time.
_HOPELESS = 1.5  # A first run includes warming up, but not this much.


def set_ups(work: dict[str, Any]) -> Iterator[str]:
    cores = len(os.sched_getaffinity(0))
    if speech_engines.is_speech(work):
        has_many = work["together"] and len(work.get("audio") or work["spoken"]) > 1
        for workers in ("", f":{cores}") if has_many else ("",):
            yield from (f"fasterwhisper:{dtype}{workers}" for dtype in ("float32", "int8"))
        yield "transformers:float32"
        return
    batch = min(32, max(1, len(work["prompts"]) // cores))
    processor = Path("/proc/cpuinfo").read_text()
    packed = ":packed" if "GenuineIntel" in processor else ""  # Elsewhere CTranslate2 does not use MKL.
    if shutil.which("llama-server") and not engines.is_encoder_decoder(work["model"]):
        yield from (f"llamacpp:{dtype}" for dtype in ("BF16", "F16", "Q8_0", "Q4_0"))
        if work["model"] in engines.DRAFT_MODELS:
            yield "llamacpp:BF16:draft"
    for dtype in ("float32", "int8"):
        if packed:
            yield f"ct2:{dtype}:1:32{packed}"
        yield f"ct2:{dtype}"
        if work["together"]:
            yield f"ct2:{dtype}:{cores}:{batch}{packed}"
        if "OPENVINO_PYTHON" in os.environ:
            yield f"openvino:{dtype}"
    if "OPENVINO_PYTHON" in os.environ and "_bf16" in processor:
        yield "openvino:bfloat16"
    yield "transformers:float32"


def stolen_seconds() -> float:
    """From each core, on average, since the machine started."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


@contextmanager
def worker(engine: str, workload: Path) -> Iterator[Any]:
    """Gives a function that runs the workload once."""
    python = os.environ["OPENVINO_PYTHON"] if engine.startswith("openvino") else sys.executable
    command = [python, engines.__file__, engine, workload]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run() -> Run:
            for _ in range(_TRIES):
                time.sleep(_SPIN_DOWN_SECONDS)
                before = stolen_seconds()
                print(file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    sys.exit(f"{engine} failed on {workload}. Are the `bench` extras installed?")
                if stolen_seconds() - before <= _MOST_STOLEN * (timed := json.loads(line))["seconds"]:
                    return timed
            sys.exit(
                "This machine's host is too busy for a fair time. Run it again later, and it will go on from here."
            )

        yield run


def heat(engine: str, workload: Path, earlier: dict[str, Run]) -> Run:
    rivals = [run for name, run in earlier.items() if report.is_full(name) or not report.is_full(engine)]
    with worker(engine, workload) as run:
        first = run()
        if any(report.rate(rival) > _HOPELESS * report.rate(first) for rival in rivals):
            return first
        return max(first, run(), key=report.rate)


def final(names: list[str], workload: Path, rounds: int) -> dict[str, list[Run]]:
    with ExitStack() as stack:
        workers = {}
        for name in names:
            workers[name] = stack.enter_context(worker(name, workload))
            workers[name]()
        runs: dict[str, list[Run]] = {name: [] for name in names}
        for turn in range(rounds):
            for name in reversed(names) if turn % 2 else names:
                runs[name].append(workers[name]())
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        type=Path,
        default=[Path(__file__).with_name("workloads")],
        help="workload files, or folders of them; by default benchmarks/workloads",
    )
    parser.add_argument(
        "--peers", nargs="+", help="set-ups such as ct2:float32:2:32; by default all that are installed"
    )
    parser.add_argument(
        "--ours",
        nargs="+",
        help="of samewise and samewise:draft, :int8, :int4 and :plain, by default the first three; "
        "or with a GGUF type, as in samewise:exact:Q4_K_M",
    )
    parser.add_argument("--rounds", type=int, default=3, help="of the final; 0 runs only the heats")
    parser.add_argument("--results", type=Path, default=Path("build/benchmark.json"))
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    arguments = parser.parse_args()
    files = [
        file for path in arguments.workloads for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])
    ]
    if not files or not all(map(Path.is_file, files)):
        parser.error("give workload files that exist")
    if unknown := [
        peer for peer in arguments.peers or () if peer.split(":")[0] not in engines.ENGINES | speech_engines.ENGINES
    ]:
        parser.error(f"there is no engine {unknown[0]}")
    os.environ.update(_QUIET)
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}

    for file in files:
        result = results.setdefault(file.stem, {"heats": {}})
        heats, work = result["heats"], engines.read_workload(file)
        for name in arguments.peers or set_ups(work):
            if name not in heats:
                heats[name] = heat(name, file, heats)
                print(f"{file.stem}: {name} takes {heats[name]['seconds']:.2f} s", file=sys.stderr)
                arguments.results.write_text(json.dumps(results))
        if arguments.rounds > 0 and "final" not in result:
            drafting = ["samewise:draft"] * (work["model"] in engines.DRAFT_MODELS)
            ours = arguments.ours or ["samewise", *drafting, "samewise:int8"]
            names = list(dict.fromkeys([*ours, *(peer for name in ours for peer in report.rivals(name, heats))]))
            result["final"] = final(names, file, arguments.rounds)
            arguments.results.write_text(json.dumps(results))
    if arguments.rounds > 0:
        report.print_table({file: results[file.stem] for file in files})
        if arguments.chart:
            report.draw({file.stem: results[file.stem] for file in files}, arguments.chart)


if __name__ == "__main__":
    main()
