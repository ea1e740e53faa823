"""Runs a job from wherever it stands: replays the journal, answers the rest, and writes the output."""

import logging
import secrets
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import Any

from tqdm import tqdm

from samewise.batch.job import FIXED, BatchJob
from samewise.batch.state import (
    JobFolder,
    Journal,
    Manifest,
    ResumedFile,
    changed_output,
    differences,
    digest,
    read_journal,
)
from samewise.batch.table import Record
from samewise.batch.tasks import Answer, Task
from samewise.batch.worker import BatchWorker
from samewise.batch.writers import BINARY_FORMATS, WRITERS
from samewise.errors import InputError

Answering = Callable[[Iterable[Task], int], Generator[Answer, None, None]]
"""Given the job's seed, answers tasks in their order."""
Starting = Callable[[BatchJob], AbstractContextManager[Answering]]

_log = logging.getLogger("samewise")

_ERRORS_SHOWN = 5
_LOG_SECONDS = 60  # Between two progress lines, where there is no terminal.


@dataclass
class Summary:
    rows: int = 0
    generated: int = 0
    """In this run, as are the tokens."""
    tokens: int = 0
    failed: int = 0
    cut: int = 0
    unknown: int = 0
    truncated: int = 0
    errors: list[str] = field(default_factory=list)
    alteration: str | None = None

    def count(self, answer: Answer, error: str | None) -> None:
        self.rows += 1
        self.failed += bool(error)
        self.cut += answer.finish_reason == "length"
        self.unknown += answer.has_unknown
        self.truncated += answer.was_truncated
        if error and len(self.errors) < _ERRORS_SHOWN:
            self.errors.append(error)


@contextmanager
def in_this_process(job: BatchJob) -> Iterator[Answering]:
    with BatchWorker(job.model, job.options, job.settings, job.config.served_model_name) as worker:
        yield worker.answers


def run(job: BatchJob, start: Starting, *, limit: int | None, overwrite: bool, retries: bool) -> Summary:
    state = JobFolder(job.target)
    if overwrite and retries:
        raise InputError("--overwrite starts again, and --retry-failed goes on. Give one of them.")
    if limit and retries:
        raise InputError("--retry-failed redoes all the rows that failed. Leave out --limit.")
    if not state.folder.exists():
        _check_fresh(job, overwrite=overwrite, retries=retries)
    with state.locked():
        if manifest := None if overwrite else state.read():
            _check_same(job, manifest, retries=retries)
        else:
            _check_fresh(job, overwrite=overwrite, retries=retries)
        for note in job.table.notes:
            _log.warning("%s", note)
        # Nothing is deleted or written for an engine that does not start.
        with start(job) as answering:
            if manifest is None:
                job.target.unlink(missing_ok=True)
                state.clear()
                seed = secrets.randbits(48) if job.seed is None else job.seed
                manifest = Manifest(job.identity, seed, format_version=job.format_version)
            elif retries and manifest.retry != job.identity:
                state.retry_journal.unlink(missing_ok=True)
                manifest.retry = job.identity
            return _JobRun(job, state, manifest, retries=retries).complete(answering, limit)


def _check_fresh(job: BatchJob, *, overwrite: bool, retries: bool) -> None:
    if retries:
        raise InputError(f"There is no job for {job.target} to retry. Run it without --retry-failed first.")
    if job.target.exists() and not overwrite:
        raise InputError(f"{job.target} exists, and is no job's output. Choose another name, or give --overwrite.")


def _check_same(job: BatchJob, manifest: Manifest, *, retries: bool) -> None:
    before, now = (
        {name: value for name, value in identity.items() if name in FIXED or not retries}
        for identity in (manifest.identity, job.identity)
    )
    if (changed := differences(before, now)) and job.identity not in manifest.past_retries:
        raise InputError(
            f"{job.target} belongs to a job that differs: {'; '.join(changed)}. Change that back to go on, "
            "choose another output, or start again with --overwrite."
        )
    if retries and manifest.finished_rows is None:
        raise InputError(f"The job for {job.target} has not finished. Run it to its end, and then retry.")


class _JobRun:
    def __init__(self, job: BatchJob, state: JobFolder, manifest: Manifest, *, retries: bool) -> None:
        self._job, self._state, self._manifest, self._retries = job, state, manifest, retries
        # A text file grows in place. Any other replaces the output once it is whole, as does a retry's: also one that
        # was killed in the act, and so has left two outputs on record.
        self._is_staged = retries or job.format in BINARY_FORMATS or len(manifest.outputs) > 1
        self._summary = Summary()

    def complete(self, answering: Answering, limit: int | None) -> Summary:
        job, state, manifest, summary = self._job, self._state, self._manifest, self._summary
        if self._is_staged:
            self._check_replaceable()
        with ExitStack() as stack:
            journal = stack.enter_context(closing(Journal(state.retry_journal if self._retries else state.journal)))
            total = manifest.finished_rows if self._retries else max(min(job.rows, limit or job.rows), journal.rows)
            if not self._retries and total != manifest.finished_rows:
                manifest.finished_rows = None
            state.write(manifest)
            file: Any = stack.enter_context(state.staged.open("wb") if self._is_staged else ResumedFile(job.target))
            writer = WRITERS[job.format](file, job.table, job.config, job.format, job.new_columns)
            stack.callback(writer.close)
            bar = stack.enter_context(_progress(total, journal.rows))
            rows = stack.enter_context(closing(self._rows(answering, journal.rows, total)))
            for position, (record, answer) in enumerate(rows):
                if position >= journal.rows:
                    journal.append(answer)
                    bar.update()
                error = answer.error and f"{job.table.unit} {record.line}: {answer.error}"
                writer.write(position, record, answer, error)
                summary.count(answer, error)
            writer.end()
            if not self._is_staged:
                file.check_end()
        summary.alteration = f"{writer.altered} {writer.alteration}" if writer.altered else None
        job.check_unchanged()
        self._conclude()
        return summary

    def _rows(self, answering: Answering, done: int, total: int | None) -> Generator[tuple[Record, Answer], None, None]:
        """The input is read twice side by side, so that no row waits in memory for its answer."""
        job = self._job
        ahead = enumerate(zip(job.table.records(), self._known(done, total), strict=False))
        tasks = (job.task(position, record) for position, (record, kept) in ahead if kept is None)
        seed = self._manifest.seed if job.seed is None else job.seed
        with closing(answering(tasks, seed)) as answers:
            for record, kept in zip(job.table.records(), self._known(done, total), strict=False):
                yield record, kept or self._counted(next(answers, None))

    def _known(self, done: int, total: int | None) -> Iterator[Answer | None]:
        """For each row, the answer that stands."""
        state = self._state
        saved = (answer for answer, _ in read_journal(state.retry_journal if self._retries else state.journal))
        earlier = (
            None if answer.error else answer for answer, _ in (read_journal(state.journal) if self._retries else ())
        )
        return islice(chain(islice(saved, done), islice(earlier, done, None), repeat(None)), total)

    def _counted(self, answer: Answer | None) -> Answer:
        self._job.check_unchanged()
        assert answer
        self._summary.generated += 1
        self._summary.tokens += answer.tokens
        return answer

    def _check_replaceable(self) -> None:
        if self._job.target.exists() and digest(self._job.target) not in self._manifest.outputs:
            raise changed_output(self._job.target)

    def _conclude(self) -> None:
        """In an order that any kill leaves something to go on from."""
        job, state, manifest = self._job, self._state, self._manifest
        written = digest(state.staged if self._is_staged else job.target)
        if self._is_staged:
            self._check_replaceable()
            manifest.outputs.append(written)
            state.write(manifest)
            if self._retries:
                state.retry_journal.replace(state.journal)
            state.staged.replace(job.target)
        if self._retries:
            manifest.past_retries.append(job.identity)
        state.retry_journal.unlink(missing_ok=True)
        manifest.finished_rows, manifest.outputs, manifest.retry = self._summary.rows, [written], None
        state.write(manifest)


def _progress(total: int | None, done: int) -> Any:
    logged: dict[str, Any] = {} if sys.stderr.isatty() else {"mininterval": _LOG_SECONDS, "delay": _LOG_SECONDS}
    return tqdm(total=total, initial=done, unit="row", smoothing=0.02, leave=False, **logged)
