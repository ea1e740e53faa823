"""Answers tasks in their order, and keeps the engine full while it does."""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any

from samewise.batch.openai import Exchange
from samewise.batch.tasks import Answer, Task, join_sentences
from samewise.engine import Progress
from samewise.errors import GenerationError, InputError
from samewise.frontend import Job
from samewise.frontend.inputs import UNKNOWN_NOTICE, ChatStyle
from samewise.frontend.planner import TRUNCATION_NOTICE, Plan, with_seed
from samewise.frontend.service import Service
from samewise.frontend.work import Flight, Outcome
from samewise.outputs import RequestOutput
from samewise.server.dialect import HttpError
from samewise.settings.fields import read_values
from samewise.settings.resolve import beneath

_log = logging.getLogger("samewise")

_MOST_WAITING = 8192  # Answers behind a slow row.
_MOST_NOTICES = 20


@dataclass
class _Entry:
    finish: Callable[[list[RequestOutput]], Answer] | None = None
    flight: Flight | None = None
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    answer: Answer | None = None


class Worker(Service):
    """`settings` lie under each row's own."""

    def __init__(
        self, model: str, options: Mapping[str, Any], settings: Mapping[str, Any], name: str | None = None
    ) -> None:
        super().__init__(model, **options)
        self._settings, self._name = read_values(settings), name or model
        self._plans = lru_cache(maxsize=64)(self._plan)
        self._said: set[str] = set()

    @property
    def revision(self) -> str:
        return self._profile.fingerprint()

    def answers(self, tasks: Iterable[Task], seed: int) -> Generator[Answer, None, None]:
        """Sampled rows take their seeds from `seed` and their position."""
        inbox: SimpleQueue[tuple[_Entry, int, Progress]] = SimpleQueue()
        entries, remaining, unfinished = deque[_Entry](), iter(tasks), 0
        try:
            while True:
                while entries and entries[0].answer:
                    yield entries.popleft().answer  # type: ignore[misc]
                has_room = unfinished < 2 * self._limits.rows and len(entries) < _MOST_WAITING
                if has_room and (task := next(remaining, None)):
                    entries.append(entry := self._start(task, seed, inbox))
                    unfinished += len(entry.flight.pending) if entry.flight else 0
                elif entries:
                    _hear(*inbox.get())
                    unfinished -= 1
                else:
                    return
        finally:
            for entry in entries:
                if entry.flight:
                    entry.flight.stop()

    def _start(self, task: Task, seed: int, inbox: SimpleQueue[tuple[_Entry, int, Progress]]) -> _Entry:
        if task.error or not (task.prompts or task.request):
            return _Entry(answer=Answer(None if task.error else "", error=task.error))
        try:
            jobs, finish = self._request_jobs(task) if task.request else self._row_jobs(task)
        except (InputError, HttpError) as error:
            return _Entry(answer=Answer(error=str(error), status=getattr(error, "status", 400)))
        jobs = [_seeded(job, seed, task.position, index) for index, job in enumerate(jobs)]
        entry = _Entry(lambda results: self._counted(finish(results), results))
        entry.flight = Flight(self._engine, jobs, lambda index, news: inbox.put((entry, index, news)), streams=False)
        entry.flight.start()
        return entry

    def _row_jobs(self, task: Task) -> tuple[list[Job], Callable[[list[RequestOutput]], Answer]]:
        plan = self._plans(json.dumps(task.settings, default=repr), task.is_chat)
        check_single(plan)
        style = ChatStyle() if task.is_chat else None
        return [self._planner.job(prompt, plan, style) for prompt in task.prompts], partial(_joined, task.gaps)

    def _request_jobs(self, task: Task) -> tuple[list[Job], Callable[[list[RequestOutput]], Answer]]:
        exchange = Exchange(self, self._name, task)
        plan = self._plans(json.dumps(exchange.settings), exchange.style is not None)
        return [self._planner.job(prompt, plan, exchange.style) for prompt in exchange.prompts], exchange.answer

    def _plan(self, own: str, is_chat: bool) -> Plan:
        plan = self._planner.plan(
            None, beneath(self._settings, read_values(json.loads(own))), "chat" if is_chat else "file"
        )
        for notice in plan.notices:
            if notice not in self._said and len(self._said) < _MOST_NOTICES:
                self._said.add(notice)
                _log.warning("%s", notice)
        return plan

    def _counted(self, answer: Answer, results: list[RequestOutput]) -> Answer:
        outputs = [output for result in results for output in result.outputs]
        notices = [notice for result in results for notice in result.notices]
        answer.tokens = sum(len(output.token_ids) for output in outputs)
        answer.finish_reason = "length" if any(output.finish_reason == "length" for output in outputs) else "stop"
        answer.has_unknown = any(notice.startswith(UNKNOWN_NOTICE) for notice in notices)
        answer.was_truncated = any(notice.startswith(TRUNCATION_NOTICE) for notice in notices)
        if (tokenizer := self.get_tokenizer()).unk_token_id not in (
            None,
            tokenizer.eos_token_id,
            tokenizer.bos_token_id,
        ):
            answer.has_unknown |= any(tokenizer.unk_token_id in output.token_ids for output in outputs)
        return answer


def check_single(plan: Plan) -> None:
    if plan.resolution["n"] > 1:
        raise InputError(
            f"A row has room for one text, but there is {plan.resolution.cite('n')}. "
            "Use best_of, repeat the row, or use an OpenAI batch file."
        )


def _seeded(job: Job, seed: int, position: int, part: int) -> Job:
    digest = hashlib.blake2b(b"%d %d %d" % (seed, position, part), digest_size=6).digest()
    return replace(with_seed(job, lambda: int.from_bytes(digest)), id=str(position))


def _joined(gaps: list[str], results: list[RequestOutput]) -> Answer:
    texts = [result.outputs[0].text for result in results]
    return Answer(join_sentences(texts, gaps) if gaps else texts[0])


def _hear(entry: _Entry, index: int, progress: Progress) -> None:
    assert entry.flight
    assert entry.finish
    if outcome := entry.flight.take(index, progress):
        entry.outcomes[index] = outcome
    if entry.flight.pending:
        return
    outcomes = [entry.outcomes[index] for index in sorted(entry.outcomes)]
    if failure := next((outcome for outcome in outcomes if isinstance(outcome, GenerationError)), None):
        entry.answer = Answer(error=str(failure), status=422)
    else:
        entry.answer = entry.finish([outcome for outcome in outcomes if isinstance(outcome, RequestOutput)])
    entry.flight, entry.finish, entry.outcomes = None, None, {}
