"""transformers' beam search, one prompt at a time. docs/decoding.md states the algorithm."""

from collections.abc import Iterable
from itertools import starmap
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


class FinishedBeam(NamedTuple):
    score: float
    sequence: Sequence


class BeamSearch(Search):
    def __init__(self, request: Request) -> None:
        self._width = request.params.num_beams // request.params.num_beam_groups
        # Each beam might end on every stop token, and `width` continuations must still remain.
        per_beam = max(2, 1 + len(request.all_stop_token_ids))
        self._num_candidates = self._width * per_beam
        self._members = {"is_beam_search": True, "min_tokens_to_keep": per_beam, "num_candidates": self._num_candidates}
        super().__init__(request, request.sampler_params(**self._members))
        self._beam_scores = [0.0]
        self._finished: list[FinishedBeam] = []  # Best first.
        self._common_length = 0

    def request_next_token(self, samples: SampleRequests, index: int, row: int) -> None:
        if not (beam := self.sequences[index]).finish_reason:
            samples.add(row, self._sampler_params, beam.token_ids, index, self._beam_scores[index], beam.token_mask())

    def advance(self, results: list[SampleResult]) -> list[int]:
        if not results:  # max_tokens is 0.
            self._finished, self.sequences = [FinishedBeam(0.0, self.sequences[0])] * len(self._cursors), []
            return []
        beams, beam_scores, parents = [], [], []
        for rank, (parent, candidate, beam) in enumerate(self._continuations(self.sequences, results)):
            if not beam.finish_reason:
                beams.append(beam)
                beam_scores.append(candidate.beam_score)
                parents.append(parent)
                if len(beams) == self._width:
                    break
            elif rank < self._width:
                self._keep_if_good(self._finished, beam, candidate.beam_score)
        if not beams and not self._finished:
            raise self._error_for(results[0], self.sequences[0])
        self.sequences, self._beam_scores = beams, beam_scores
        if beams and not self._is_settled(self._finished, beam_scores[0], len(beams[0].token_ids)):
            return parents
        self._finish()
        return []

    def ranked(self) -> list[Sequence]:
        return [beam for _, beam in self._finished]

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

    def _continuations(
        self, beams: list[Sequence], results: list[SampleResult]
    ) -> Iterable[tuple[int, Candidate, Sequence]]:
        """The best first, each with its parent's index. They are made only as far as they are needed."""

        def extended(parent: int, candidate: Candidate) -> tuple[int, Candidate, Sequence]:
            beam = beams[parent].fork()
            beam.append(candidate, results[parent])
            return parent, candidate, beam

        continuations = starmap(extended, self._rank(beams, results))
        if not self.request.callbacks:
            return continuations
        made = list(continuations)
        self._apply_stopping_criteria([beam for _, _, beam in made], self._num_candidates)
        return made

    def _rank(self, beams: list[Sequence], results: list[SampleResult]) -> list[tuple[int, Candidate]]:
        """The best continuations over all beams. A beam whose every token is masked just has none."""
        # As in transformers, the bans give way to the constraint only when they stop every beam.
        free = [index for index, result in enumerate(results) if not result.lifts_bans]
        parents = free or range(len(results))
        found = top_candidates([results[index] for index in parents], self._num_candidates)
        best = [(parents[index], candidate) for index, candidate in found]
        for result, beam in zip(results, beams, strict=True):
            if result.failure is SampleFailure.not_finite:
                raise self._error_for(result, beam)
        # Beam sampling draws its candidates with noise, and then ranks them without.
        return sorted(best, key=lambda pair: -pair[1].beam_score) if self.request.params.do_sample else best

    def _penalized(self, beam_score: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.float32(beam_score) / np.float32(power(length, self.request.params.length_penalty)))

    def _keep_if_good(self, finished: list[FinishedBeam], beam: Sequence, beam_score: float) -> None:
        finished.append(FinishedBeam(self._penalized(beam_score, len(beam.token_ids)), beam))
        finished.sort(key=lambda each: -each.score)
        del finished[self._width :]

    def _is_settled(self, finished: list[FinishedBeam], best_score: float, length: int) -> bool:
        """Whether `early_stopping` gives up on a beam with that sum and length."""
        params = self.request.params
        if len(finished) < self._width:
            return False
        if params.early_stopping is True:
            return True
        could_grow = params.early_stopping == "never" and params.length_penalty > 0
        return self._penalized(best_score, self.request.max_tokens if could_grow else length) <= finished[-1].score

    def _rows_for_callbacks(self) -> list[list[int]]:
        return self._filled(self.sequences)

    def _filled(self, beams: list[Sequence]) -> list[list[int]]:
        """As in transformers, the first beam stands in for those that there are not yet."""
        return [beam.token_ids for beam in beams] + [beams[0].token_ids] * (self._width - len(beams))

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
