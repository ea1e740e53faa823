"""Answers tasks in their order, and keeps the engine full while it does."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from samewise.batch.openai import Exchange
from samewise.batch.tasks import Answer, Task, join_sentences
from samewise.decoding.request import Request
from samewise.engine.sequence_group import EngineOutput
from samewise.errors import GenerationError, InputError, NoticeLog
from samewise.frontend.base_llm import BaseLLM
from samewise.frontend.chat import ChatStyle
from samewise.frontend.input_processor import InputProcessor, score_settings, with_lora, with_seed
from samewise.frontend.results import Outcome, to_score_output
from samewise.frontend.submission import Submission
from samewise.frontend.waiting import next_in
from samewise.outputs import CompletionOutput, RequestOutput, finite, mean_logprob
from samewise.protocols.dialect import HttpError, ServedModel
from samewise.settings.fields import read_values
from samewise.settings.resolve import ResolvedParams, beneath

_MOST_WAITING = 8192  # Answers behind a slow row.

MOST_SEQUENCES = 1 << 12

Finish = Callable[[list[RequestOutput]], Answer]


class RowKind(NamedTuple):
    is_chat: bool
    num_texts: int
    has_scores: bool = False
    scores_target: bool = False


@dataclass
class _PendingTask:
    finish: Finish | None = None
    submission: Submission | None = None
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    answer: Answer | None = None

    def receive(self, index: int, output: EngineOutput) -> None:
        assert self.submission
        assert self.finish
        if outcome := self.submission.receive(index, output):
            self.outcomes[index] = outcome
        if self.submission.unfinished:
            return
        outcomes = [self.outcomes[index] for index in sorted(self.outcomes)]
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, GenerationError)), None):
            self.answer = Answer(error=str(failure), status=422)
        else:
            self.answer = self.finish([outcome for outcome in outcomes if isinstance(outcome, RequestOutput)])
        self.submission, self.finish, self.outcomes = None, None, {}  # It may wait long, behind a slow row.


class BatchWorker(BaseLLM):
    """`settings` lie under each row's own."""

    def __init__(
        self, model: str, options: Mapping[str, Any], settings: Mapping[str, Any], name: str | None = None
    ) -> None:
        super().__init__(model, **options)
        self._settings, self._notices = read_values(settings), NoticeLog()
        spec, adapters = self._spec, list(self._spec.options.lora_modules or ())
        self._served = ServedModel([name or model], spec.tokenizer, spec.dims.has_encoder, adapters=adapters)
        self._params_for = lru_cache(maxsize=64)(self._resolve)

    @property
    def revision(self) -> str:
        return self._spec.checkpoint.fingerprint()

    def answers(self, tasks: Iterable[Task], seed: int) -> Generator[Answer, None, None]:
        """Sampled rows take their seeds from `seed` and their position."""
        inbox: SimpleQueue[tuple[_PendingTask, int, EngineOutput]] = SimpleQueue()
        pending, remaining, unfinished = deque[_PendingTask](), iter(tasks), 0
        try:
            while True:
                while pending and (answer := pending[0].answer):
                    pending.popleft()
                    yield answer
                has_room = unfinished < 2 * self._spec.options.max_num_seqs and len(pending) < _MOST_WAITING
                if has_room and (task := next(remaining, None)):
                    pending.append(entry := self._start(task, seed, inbox.put))
                    unfinished += len(entry.submission.unfinished) if entry.submission else 0
                elif pending:
                    _PendingTask.receive(*next_in(inbox))
                    unfinished -= 1
                else:
                    return
        finally:
            for entry in pending:
                if entry.submission:
                    entry.submission.abort()

    def _start(
        self, task: Task, seed: int, put: Callable[[tuple[_PendingTask, int, EngineOutput]], None]
    ) -> _PendingTask:
        if task.error or not (task.prompts or task.request):
            return _PendingTask(answer=Answer(None if task.error else "", error=task.error))
        try:
            requests, finish = self._openai_requests(task) if task.request else self._row_requests(task)
        except (InputError, HttpError) as error:
            return _PendingTask(answer=Answer(error=str(error), status=getattr(error, "status", 400)))
        requests = [_seeded(request, seed, task.position, index) for index, request in enumerate(requests)]
        entry = _PendingTask(lambda results: self._counted(finish(results), results))
        entry.submission = Submission(self._engine, requests, lambda i, output: put((entry, i, output)), streams=False)
        # As calls of their own, the rows would preempt each other, and have the short steps of a shared engine.
        entry.submission.start(call_key="rows")
        return entry

    def _row_requests(self, task: Task) -> tuple[list[Request], Finish]:
        settings = dict(task.settings)
        adapter = settings.pop("lora_request", None)
        kind = RowKind(task.is_chat, task.num_texts, task.has_scores, task.target is not None)
        params = self._params_for(json.dumps(settings, default=repr), kind)
        requests = self._requests(task.prompts, params, ChatStyle() if task.is_chat else None, adapter, task.target)
        # A row has no room for what its chat template left out. The summary counts its other notices.
        for request in requests:
            self._notices.log(notice for notice in request.params.notices if notice.code in ("no_effect", "ignored"))
        return requests, partial(_scored_target, requests[0]) if kind.scores_target else partial(_generated, task)

    def _openai_requests(self, task: Task) -> tuple[list[Request], Finish]:
        exchange = Exchange(self._served, task)
        params = self._params_for(json.dumps(exchange.settings), RowKind(exchange.style is not None, MOST_SEQUENCES))
        return self._requests(exchange.prompts, params, exchange.style, exchange.adapter), exchange.answer

    def _requests(
        self, prompts: list[Any], params: ResolvedParams, style: ChatStyle | None, adapter: Any, target: Any = None
    ) -> list[Request]:
        loras = self._processor.loras_for(adapter, len(prompts))
        requests = (self._processor.request(prompt, params, style, target) for prompt in prompts)
        return list(map(with_lora, requests, loras))

    def _resolve(self, row_settings: str, kind: RowKind) -> ResolvedParams:
        settings = beneath(self._settings, read_values(json.loads(row_settings)))
        params = resolve_row(self._processor, settings, kind)
        self._notices.log(params.notices)
        return params

    def _counted(self, answer: Answer, results: list[RequestOutput]) -> Answer:
        outputs = [output for result in results for output in result.outputs]
        codes, tokenizer = {notice.code for result in results for notice in result.notices}, self._spec.tokenizer
        answer.tokens = sum(len(output.token_ids) for output in outputs)
        if answer.text is not None or answer.response:  # A target that was scored has not ended in any way.
            answer.finish_reason = "length" if any(output.finish_reason == "length" for output in outputs) else "stop"
        answer.has_unknown, answer.was_truncated = "unknown_tokens" in codes, "prompt_truncated" in codes
        if tokenizer.unk_token_id not in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):
            answer.has_unknown |= any(tokenizer.unk_token_id in output.token_ids for output in outputs)
        return answer


def resolve_row(processor: InputProcessor, settings: dict[str, Any], kind: RowKind) -> ResolvedParams:
    if kind.scores_target:
        settings = score_settings(settings)
    elif kind.has_scores:
        settings = {"logprobs": 0, **settings}
    params = processor.resolve(None, settings, "chat" if kind.is_chat else "file")
    if params.n > kind.num_texts:
        room = "one text" if kind.num_texts == 1 else f"{kind.num_texts} texts"
        fix = f"Start the job again with -n {params.n}."
        raise InputError(f"A row has room for {room}, but there is {params.cite('n')}. {fix}")
    return params


def _seeded(request: Request, seed: int, position: int, part: int) -> Request:
    digest = hashlib.blake2b(b"%d %d %d" % (seed, position, part), digest_size=6).digest()
    return with_seed(request, lambda: int.from_bytes(digest))


def _generated(task: Task, results: list[RequestOutput]) -> Answer:
    """A cell that was split has a result for each sentence, and they count as one text."""
    best = [result.outputs[0] for result in results]
    texts = [best, *([output] for output in results[0].outputs[1:])]
    answer = Answer(join_sentences([output.text for output in best], task.gaps) if task.gaps else best[0].text)
    answer.other_texts = [output.text for [output] in texts[1:]]
    return _with_scores(answer, texts) if task.has_scores else answer


def _scored_target(request: Request, results: list[RequestOutput]) -> Answer:
    return _with_scores(Answer(), [to_score_output(request, results[0]).outputs])


def _with_scores(answer: Answer, texts: list[list[CompletionOutput]]) -> Answer:
    for parts in texts:
        logprob = sum(part.cumulative_logprob or 0.0 for part in parts)
        mean = mean_logprob(logprob, [token for part in parts for token in part.token_ids])
        answer.logprobs.append(finite(logprob))
        answer.scores.append(finite(mean if len(parts) > 1 or parts[0].score is None else parts[0].score))
    return answer
