from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from samewise.decoding import start_search
from samewise.engine import Engine, Group, Progress
from samewise.errors import GenerationError
from samewise.frontend.job import Job
from samewise.outputs import RequestOutput

Outcome = RequestOutput | GenerationError


class Work(NamedTuple):
    """A call's jobs, and how its results are shaped."""

    jobs: Sequence[Job]
    shape: Callable[[Job, RequestOutput], Any] = lambda job, result: result

    def results(self, outcomes: Mapping[int, Outcome]) -> list[Any]:
        """In the order of the jobs. If any failed, the error carries them."""
        ordered = [outcomes[index] for index in range(len(self.jobs))]
        results = [
            self.shape(job, outcome) if isinstance(outcome, RequestOutput) else None
            for job, outcome in zip(self.jobs, ordered, strict=True)
        ]
        if not (
            failures := [
                (index, outcome) for index, outcome in enumerate(ordered) if isinstance(outcome, GenerationError)
            ]
        ):
            return results
        index, first = failures[0]
        where = f"{len(failures)} of {len(ordered)} prompts failed. Prompt {index + 1}: " if len(ordered) > 1 else ""
        error = GenerationError(f"{where}{first}")
        error.results = results
        raise error from first.__cause__


class Flight:
    """Jobs on an engine. `hear` is called on the engine's thread, and must get its arguments to `take`."""

    def __init__(
        self, engine: Engine, jobs: Sequence[Job], hear: Callable[[int, Progress], None], *, streams: bool
    ) -> None:
        self._engine, self._jobs = engine, jobs
        self.pending = {
            index: Group(start_search(job.request), partial(hear, index), streams) for index, job in enumerate(jobs)
        }

    def start(self) -> None:
        self._engine.submit(list(self.pending.values()))

    def take(self, index: int, progress: Progress) -> Outcome | None:
        """None for a job that has ended already."""
        group = self.pending.pop(index, None) if progress.finished else self.pending.get(index)
        return None if group is None else progress.error or self._jobs[index].output(group, progress)

    def stop(self) -> None:
        if self.pending:
            self._engine.abort(list(self.pending.values()))
            self.pending.clear()
