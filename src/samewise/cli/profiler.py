"""Where a workload's time goes on the cpu backend."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samewise import _native
from samewise.backends.cpu.runner import CpuRunner
from samewise.errors import InputError
from samewise.llm import LLM


@dataclass
class Part:
    name: str
    seconds: float
    waiting: float | None = None
    """The share of the threads' time that they spend without a task."""
    of_bandwidth: float | None = None
    of_arithmetic: float | None = None


@dataclass
class Report:
    engine: str
    seconds: float
    tokens: int
    steps: int
    screened: int
    draft_tokens: int
    right_guesses: int
    """Accepted draft tokens. `--json` prints these names."""
    python: float
    """The share of the steps' time outside the native operations: scheduling, the bindings, the searches, text."""
    waiting: float
    bytes_per_second: float
    operations_per_second: float
    integer_operations_per_second: float
    parts: list[Part]


def measure(llm: LLM, calls: Sequence[Sequence[str]], settings: Mapping[str, Any]) -> Report:
    """Makes the calls twice, and times the second round."""
    core = llm._engine.core
    if not isinstance(runner := core.runner, CpuRunner):
        raise InputError(f"Only the cpu backend has a profile, and this is {llm.model_info.backend}. Use PyTorch's.")

    def run() -> tuple[int, float]:
        tokens, stepping = 0, 0.0
        for prompts in calls:
            llm.reset_prefix_cache()
            results = llm.generate(prompts, use_tqdm=False, **settings)
            tokens += sum(len(output.token_ids) for result in results for output in result.outputs)
            times = [result.metrics for result in results if result.metrics]
            stepping += max(each.token_times[-1] for each in times) - min(each.first_scheduled_time for each in times)
        return tokens, stepping

    run()
    steps, screened, drafts = core.num_steps, runner.num_screened, llm.get_draft_stats()
    _native.start_profiler(runner.device)
    start = time.perf_counter()
    tokens, stepping = run()
    seconds = time.perf_counter() - start
    costs, peaks = _native.stop_profiler(runner.device), _native.measure_peaks(runner.device)

    parts = [_part(name, cost, peaks, runner.threads) for name, cost in costs.items()]
    python = stepping - sum(part.seconds for part in parts)
    waiting = sum(part.seconds * (part.waiting or 0) for part in parts)
    return Report(
        str(runner),
        seconds,
        tokens,
        core.num_steps - steps,
        runner.num_screened - screened,
        llm.get_draft_stats().draft_tokens - drafts.draft_tokens,
        llm.get_draft_stats().accepted_tokens - drafts.accepted_tokens,
        python / stepping,
        waiting / stepping,
        peaks.bytes,
        2 * peaks.multiply_adds,
        2 * peaks.integer_multiply_adds,
        sorted(
            [*parts, Part("Python in steps", python), Part("Python around them", seconds - stepping)],
            key=lambda part: -part.seconds,
        ),
    )


def _part(name: str, cost: _native.Cost, peaks: _native.Peaks, threads: int) -> Part:
    part = Part(name, cost.seconds, 1 - cost.busy_seconds / threads / cost.seconds)
    if cost.bytes:
        part.of_bandwidth = cost.bytes / peaks.bytes / cost.seconds
        least = cost.multiply_adds / peaks.multiply_adds + cost.integer_multiply_adds / peaks.integer_multiply_adds
        part.of_arithmetic = least / cost.seconds
    return part
