"""transformers' beam search, one prompt at a time. docs/decoding.md states the algorithm."""

from typing import NamedTuple

import numpy as np

from samewise._native import Candidate, SampleFailure, SampleResult, top_candidates
from samewise.backends.runner import SampleRequests
from samewise.decoding.request import Request
from samewise.decoding.search import Search
from samewise.decoding.sequence import Sequence
from samewise.errors import Notice
from samewise.models.portable_math import power
from samewise.outputs import CompletionOutput


class _FinishedBeam(NamedTuple):
    score: float
    sequence: Sequence


class BeamSearch(Search):
    def __init__(self, request: Request) -> None:
        self._width = request.params.num_beams
        # Each beam might end on every stop token, and `width` continuations must still remain.
        per_beam = max(2, 1 + len(request.all_stop_token_ids))
        self._num_candidates = self._width * per_beam
        members = {"is_beam_search": True, "min_tokens_to_keep": per_beam, "num_candidates": self._num_candidates}
        super().__init__(request, request.sampler_params(**members))
        self._beam_scores = [0.0]
        self._finished: list[_FinishedBeam] = []  # Best first.
        self._common_length = 0

    def request_next_token(self, samples: SampleRequests, index: int, row: int) -> None:
        if not (beam := self.sequences[index]).finish_reason:
            samples.add(row, self._sampler_params, beam.token_ids, index, self._beam_scores[index], beam.token_mask())

    def advance(self, results: list[SampleResult]) -> list[int]:
        if not results:  # max_tokens is 0.
            self._finished, self.sequences = [_FinishedBeam(0.0, self.sequences[0])] * len(self._cursors), []
            return []
        beams, beam_scores, parents = [], [], []
        for rank, (parent, candidate) in enumerate(self._rank(results)):
            beam = self.sequences[parent].fork()
            beam.append(candidate, results[parent])
            if not beam.finish_reason:
                beams.append(beam)
                beam_scores.append(candidate.beam_score)
                parents.append(parent)
                if len(beams) == self._width:
                    break
            elif rank < self._width:
                self._finished.append(_FinishedBeam(self._penalized(candidate.beam_score, len(beam.token_ids)), beam))
                self._finished = sorted(self._finished, key=lambda finished: -finished.score)[: self._width]
        if not beams and not self._finished:
            raise self._error_for(results[0], self.sequences[0])
        self.sequences, self._beam_scores = beams, beam_scores
        if beams and not self._should_stop():
            return parents
        self._finish()
        return []

    def take_deltas(self) -> list[CompletionOutput]:
        """While it runs, only the start that all beams share is certain."""
        if self.sequences:
            delta = self._cursors[0].advance(self.sequences[0], self._extend_common_prefix())
            return [delta] if delta else []
        deltas = []
        for cursor, (score, beam) in zip(self._cursors, self._finished, strict=False):
            if delta := cursor.advance(beam):
                delta.score = score
                deltas.append(delta)
        return deltas

    def _rank(self, results: list[SampleResult]) -> list[tuple[int, Candidate]]:
        """The best continuations over all beams. A beam whose every token is masked just has none."""
        # As in transformers, the bans give way to the constraint only when they stop every beam.
        free = [index for index, result in enumerate(results) if not result.lifts_bans]
        parents = free or range(len(results))
        found = top_candidates([results[index] for index in parents], self._num_candidates)
        best = [(parents[index], candidate) for index, candidate in found]
        for result, beam in zip(results, self.sequences, strict=True):
            if result.failure is SampleFailure.not_finite:
                raise self._error_for(result, beam)
        # Beam sampling draws its candidates with noise, and then ranks them without.
        return sorted(best, key=lambda pair: -pair[1].beam_score) if self.request.params.do_sample else best

    def _penalized(self, beam_score: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.float32(beam_score) / np.float32(power(length, self.request.params.length_penalty)))

    def _should_stop(self) -> bool:
        params = self.request.params
        if len(self._finished) < self._width:
            return False
        if params.early_stopping is True:
            return True
        could_grow = params.early_stopping == "never" and params.length_penalty > 0
        length = self.request.max_tokens if could_grow else len(self.sequences[0].token_ids)
        return self._penalized(self._beam_scores[0], length) <= self._finished[-1].score

    def _finish(self) -> None:
        self.sequences, found, n = [], len(self._finished), len(self._cursors)
        for _, beam in self._finished[:n]:
            self._note_ending(beam)
        if found < n:
            self.notices.append(Notice("incomplete", f"The constraints leave only {found} of the n={n} sequences."))

    def _extend_common_prefix(self) -> int:
        """A finished beam's last token is left for its last delta."""
        beams = [*(beam.token_ids for beam in self.sequences), *(beam.token_ids[:-1] for _, beam in self._finished)]
        shortest = min(map(len, beams))
        while self._common_length < shortest and len({beam[self._common_length] for beam in beams}) == 1:
            self._common_length += 1
        return self._common_length
