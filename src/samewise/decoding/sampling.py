"""Greedy decoding and parallel sampling: independent sequences from one prompt."""

from samewise._native import SampleResult
from samewise.backends.runner import SampleRequests
from samewise.decoding.request import Request
from samewise.decoding.search import Search
from samewise.decoding.sequence import Sequence
from samewise.outputs import CompletionOutput, mean_logprob


class ParallelSampling(Search):
    """The prompt is prefilled once, and all the samples draw their first token from its last logits."""

    def __init__(self, request: Request) -> None:
        super().__init__(request, request.sampler_params())
        count = request.params.num_sequences
        self._samples = [*self.sequences, *(self.sequences[0].fork() for _ in range(count - 1))]
        # For each unfinished sequence, the samples that draw from its logits. With max_tokens=0, none does.
        self._drawing = [range(count if request.max_tokens else 0)]
        # The samples of a group have one length, and the last token needs no draft after it.
        self._draft_limit = 0 if count > 1 else request.max_tokens - 1

    def request_next_token(self, samples: SampleRequests, index: int, row: int) -> None:
        sequence = self.sequences[index]
        mask = sequence.token_mask()
        for sample_index in self._drawing[index]:
            samples.add(row, self._sampler_params, sequence.token_ids, sample_index, 0.0, mask)

    @property
    def takes_placeholders(self) -> bool:
        return self.request.constraint is None

    def max_draft_tokens(self) -> int:
        written = len(self.sequences[0].token_ids)
        return self._draft_limit - written if written else 0

    def advance(self, results: list[SampleResult]) -> list[int] | None:
        drawn = [(parent, index) for parent, sample_indices in enumerate(self._drawing) for index in sample_indices]
        for (_, index), result in zip(drawn, results, strict=True):
            if not (candidates := result.candidates):
                raise self._error_for(result, self._samples[index])
            self._samples[index].append(candidates[0], result)
        if self.request.callbacks:
            self._apply_stopping_criteria(self._samples, len(self._samples))
        unfinished = []
        for parent, index in drawn:
            if self._samples[index].finish_reason:
                self._note_ending(self._samples[index])
            else:
                unfinished.append((parent, index))
        if len(unfinished) == len(results) == len(self.sequences):
            return None
        self.sequences = [self._samples[index] for _, index in unfinished]
        self._drawing = [range(index, index + 1) for _, index in unfinished]
        return [parent for parent, _ in unfinished]

    def _rows_for_callbacks(self) -> list[list[int]]:
        return [sample.token_ids for sample in self._samples]

    def ranked(self) -> list[Sequence]:
        if len(self._samples) == len(self._cursors):
            return self._samples
        return sorted(self._samples, key=lambda sample: -mean_logprob(sample.cumulative_logprob, sample.token_ids))

    def take_deltas(self) -> list[CompletionOutput]:
        if self.sequences and len(self._samples) > len(self._cursors):  # best_of can rank only finished samples.
            return []
        deltas = (cursor.advance(sample) for cursor, sample in zip(self._cursors, self.ranked(), strict=False))
        return [delta for delta in deltas if delta]
