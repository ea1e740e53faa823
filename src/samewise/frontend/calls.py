"""Waits for jobs on the calling thread. However a wait ends, the engine stops working on them."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from queue import SimpleQueue
from typing import Any

from samewise.engine import Change, Engine, Progress
from samewise.errors import GenerationError
from samewise.frontend.work import Flight, Outcome, Work
from samewise.outputs import RequestOutput

Bar = bool | Callable[..., Any] | None


def stream(engine: Engine, work: Work) -> Iterator[RequestOutput]:
    with closing(_outcomes(engine, work, streams=True)) as outcomes:
        for _, outcome in outcomes:
            if isinstance(outcome, GenerationError):
                raise outcome
            yield outcome


def complete(engine: Engine, work: Work, bar: Bar) -> list[Any]:
    with closing(_outcomes(engine, work, streams=False)) as outcomes:
        return work.results(dict(_with_bar(outcomes, len(work.jobs), bar)))


def make(engine: Engine, change: Change) -> Any:
    future = engine.queue(change)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, what has not begun never does.


def _outcomes(engine: Engine, work: Work, *, streams: bool) -> Generator[tuple[int, Outcome], None, None]:
    inbox: SimpleQueue[tuple[int, Progress]] = SimpleQueue()
    flight = Flight(engine, work.jobs, lambda index, progress: inbox.put((index, progress)), streams=streams)
    try:
        flight.start()
        while flight.pending:
            index, progress = inbox.get()
            if outcome := flight.take(index, progress):
                yield index, outcome
    finally:
        flight.stop()


def _with_bar(outcomes: Iterator[Any], total: int, bar: Bar) -> Iterator[Any]:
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
