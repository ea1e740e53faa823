"""What sampling and beam search share: they ask the sampler for tokens, and grow their sequences from its results."""

from abc import ABC, abstractmethod
from functools import cached_property

from samewise._native import SampleFailure, SampleResult, SamplerParams
from samewise.backends.runner import SampleRequests
from samewise.decoding.endings import notices_of_ending
from samewise.decoding.logits import Logits, LogitsSampler
from samewise.decoding.request import Request
from samewise.decoding.sequence import Logprobs, OutputCursor, Sequence, logprobs_of
from samewise.decoding.speculation import Draft
from samewise.errors import GenerationError, Notice
from samewise.outputs import CompletionOutput


class SearchState(ABC):
    """One request's progress, as the engine reads it. It holds no pages, so a preemption loses nothing."""

    def __init__(self, request: Request, sampler_params: SamplerParams) -> None:
        self.request, self._sampler_params = request, sampler_params
        self.sequences = [Sequence(request)]
        """The unfinished ones, all of one length. There is one until the prefill ends, and none once it is over."""
        self.notices: list[Notice] = []
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if request.params.prompt_logprobs is not None:
            self.prompt_logprobs = [None] * request.prompt_logprobs_start
            self._prompt_sampler_params = request.prompt_sampler_params()

    @property
    def length(self) -> int:
        """Of each sequence, with the prompt."""
        return len(self.request.prompt_ids) + len(self.sequences[0].token_ids)

    def tokens(self, index: int, start: int, end: int) -> list[int]:
        """A slice of the prompt followed by that sequence."""
        prompt, output = self.request.prompt_ids, self.sequences[index].token_ids
        if start >= len(prompt):
            return output[start - len(prompt) : end - len(prompt)]
        return prompt[start:end] + output[: max(end - len(prompt), 0)]

    @property
    def first_position_to_run(self) -> int:
        """The first position that must run through the model. What comes before may come from the prefix cache."""
        if self.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.request.prompt_ids):
            return len(self.prompt_logprobs) - 1
        return self.length - 1

    def request_prompt_logprobs(self, samples: SampleRequests, start: int, end: int, row: int) -> int:
        """For the positions from `start` to `end`, whose logits begin at `row`. Returns how many it adds."""
        assert self.prompt_logprobs is not None
        prompt = self.request.prompt_ids
        positions = range(max(start, len(self.prompt_logprobs) - 1), min(end, len(prompt) - 1))
        for position in positions:
            samples.add(row + position - start, self._prompt_sampler_params, [], target=prompt[position + 1])
        return len(positions)

    def add_prompt_logprobs(self, results: list[SampleResult]) -> None:
        assert self.prompt_logprobs is not None
        for result in results:
            if result.failure is not SampleFailure.none:
                raise self._error_for(result, self.sequences[0])
            self.prompt_logprobs.append(logprobs_of(self.request, result.candidates[0], result))

    @abstractmethod
    def request_next_token(self, samples: SampleRequests, index: int, row: int) -> None:
        """For that sequence, whose last token's logits are in `row`."""

    @property
    def takes_placeholders(self) -> bool:
        """Whether what it asks of the sampler next is known before the last tokens are."""
        return False

    def max_draft_tokens(self) -> int:
        """How many it could verify in the next step."""
        return 0

    def new_draft(self, most: int) -> Draft | None:
        most = min(most, self.max_draft_tokens())
        return Draft(self.request, self.sequences[0], most) if most > 0 else None

    @cached_property
    def draft_params(self) -> SamplerParams:
        """For a model that drafts. Its second candidate tells how sure it is."""
        return self.request.sampler_params(num_candidates=2, computes_logprobs=False, alignment_heads=())

    def request_after_draft(self, samples: SampleRequests, draft: Draft, row: int) -> None:
        """For the token after each draft token, as if those so far had been accepted."""
        for count in range(1, len(draft.tokens) + 1):
            samples.add(row + count, self._sampler_params, draft.output(count), mask=draft.masks[count])

    def _error_for(self, result: SampleResult, sequence: Sequence) -> GenerationError:
        if result.failure is SampleFailure.not_finite:
            reason = "the model's logits are not finite. Try dtype float32; `samewise compare --trace` finds the layer."
        else:
            all_masked = "the settings mask every token. Loosen the bans, the minimum or the constraint."
            reason = (sequence.constraint and sequence.constraint.dead_end()) or all_masked
        return GenerationError(f"After {len(sequence.token_ids)} new tokens {reason}")


class Search(SearchState):
    def __init__(self, request: Request, sampler_params: SamplerParams) -> None:
        super().__init__(request, sampler_params)
        self._cursors = [OutputCursor(request, index) for index in range(request.params.n)]

    @abstractmethod
    def advance(self, results: list[SampleResult]) -> list[int] | None:
        """Adds a token to every sequence. Returns the old index of each one's parent, or None if that is its own."""

    def advance_from_logits(self, logits: Logits) -> list[int] | None:
        """The same, given a row for each sequence, and with the request's callbacks."""
        samples = SampleRequests()
        for index in range(len(self.sequences)):
            self.request_next_token(samples, index, index)
        return self.advance(self._logits_sampler.sample(samples, logits, self._rows_for_callbacks()))

    @abstractmethod
    def ranked(self) -> list[Sequence]:
        """Once it is over: its sequences, in the order of the outputs."""

    @abstractmethod
    def take_deltas(self) -> list[CompletionOutput]:
        """What no later token can change, and has not been taken yet."""

    @abstractmethod
    def _rows_for_callbacks(self) -> list[list[int]]:
        """The output of each sample or beam, by its noise stream. Their number never changes."""

    @cached_property
    def _logits_sampler(self) -> LogitsSampler:
        return LogitsSampler(self.request)

    def _apply_stopping_criteria(self, sequences: list[Sequence], num_rows: int) -> None:
        stops = self._logits_sampler.stops([sequence.token_ids for sequence in sequences], num_rows)
        for sequence, must_stop in zip(sequences, stops, strict=False):
            if must_stop and not sequence.finish_reason:
                sequence.finish_reason = "stop"

    def _note_ending(self, sequence: Sequence) -> None:
        self.notices += [each for each in notices_of_ending(self.request.params, sequence) if each not in self.notices]
