"""Runs jobs on an engine and waits for them. However a wait ends, the engine stops working on them."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any

from samewise.decoding import start_search
from samewise.engine import Engine, Group, Progress
from samewise.errors import GenerationError
from samewise.frontend.job import Job
from samewise.outputs import RequestOutput

Bar = bool | Callable[..., Any] | None


def events(
    engine: Engine, jobs: Sequence[Job], *, streams: bool
) -> Generator[tuple[int, RequestOutput | GenerationError], None, None]:
    """Each job's outputs or its error, with its index, as they come."""
    inbox: SimpleQueue[tuple[int, Progress]] = SimpleQueue()

    def hear(index: int, progress: Progress) -> None:
        inbox.put((index, progress))

    pending = {index: Group(start_search(job.request), partial(hear, index), streams) for index, job in enumerate(jobs)}
    try:
        engine.submit(list(pending.values()))
        while pending:
            index, progress = inbox.get()
            if group := pending.pop(index, None) if progress.finished else pending.get(index):
                yield index, progress.error or jobs[index].output(group, progress)
    finally:
        if pending:
            engine.abort(list(pending.values()))


def stream(engine: Engine, job: Job) -> Iterator[RequestOutput]:
    with closing(events(engine, [job], streams=True)) as outcomes:
        for _, outcome in outcomes:
            if isinstance(outcome, GenerationError):
                raise outcome
            yield outcome


def complete(engine: Engine, jobs: Sequence[Job], bar: Bar) -> list[RequestOutput]:
    results: list[Any] = [None] * len(jobs)
    failures: dict[int, GenerationError] = {}
    with closing(events(engine, jobs, streams=False)) as outcomes:
        for index, outcome in with_bar(outcomes, len(jobs), bar):
            if isinstance(outcome, GenerationError):
                failures[index] = outcome
            else:
                results[index] = outcome
    if failures:
        first = min(failures)
        where = f"{len(failures)} of {len(jobs)} prompts failed. Prompt {first + 1}: " if len(jobs) > 1 else ""
        error = GenerationError(f"{where}{failures[first]}")
        error.results = results
        raise error from failures[first].__cause__
    return results


def with_bar(outcomes: Iterator[Any], total: int, bar: Bar) -> Iterator[Any]:
    """`bar` is on, off, a stand-in for tqdm, or None for a bar on a terminal once the work proves long."""
    if bar is False or (bar is None and not (sys.stderr and sys.stderr.isatty())):
        yield from outcomes
        return
    from tqdm.auto import tqdm

    delayed: dict[str, Any] = {"delay": 1, "leave": False} if bar is None else {}
    with (bar if callable(bar) else tqdm)(total=total, desc="Generating", unit="prompt", **delayed) as shown:
        for outcome in outcomes:
            shown.update(1)
            yield outcome
