"""Diverse beam search, as transformers 4 has it. docs/decoding.md states the algorithm."""

from collections import Counter
from dataclasses import dataclass, field

from samewise._native import SampleResult
from samewise.backends.runner import SampleRequests
from samewise.decoding.beam_search import BeamSearch, FinishedBeam
from samewise.decoding.logits import RETURN_LOGITS, Logits, stacked
from samewise.decoding.request import Request
from samewise.decoding.sequence import Sequence


@dataclass
class _BeamGroup:
    rows: list[int] = field(default_factory=lambda: [0])
    """Its beams, among the search's sequences. Empty once it is done."""
    beam_scores: list[float] = field(default_factory=lambda: [0.0])
    finished: list[FinishedBeam] = field(default_factory=list)


class DiverseBeamSearch(BeamSearch):
    """A group's scores depend on what the earlier ones choose in the same step, so it takes logits and samples here."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._groups = [_BeamGroup() for _ in range(request.params.num_beam_groups)]

    def request_next_token(self, samples: SampleRequests, index: int, row: int) -> None:
        if not self.sequences[index].finish_reason:
            samples.add(row, RETURN_LOGITS, [])

    def advance(self, results: list[SampleResult]) -> list[int]:
        return self.advance_from_logits(stacked(results)) if results else super().advance(results)

    def advance_from_logits(self, logits: Logits) -> list[int]:
        chosen, beams, parents = Counter[int](), list[Sequence](), list[int]()
        for group in self._groups:
            if not group.rows:
                chosen[self.request.params.padding_token] += self._width
                continue
            results = self._sample(group, logits, chosen)
            going_on = self._advance_group(group, results, chosen)
            parents += [group.rows[parent] for parent, _ in going_on]
            group.rows = list(range(len(beams), len(beams) + len(going_on)))
            beams += [beam for _, beam in going_on]
        self._finished = sorted((each for group in self._groups for each in group.finished), key=lambda x: -x.score)
        if not beams and not self._finished:
            raise self._error_for(results[0], self.sequences[0])
        self.sequences = beams
        if not beams:
            self._finish()
        return parents

    def _sample(self, group: _BeamGroup, logits: Logits, chosen: Counter[int]) -> list[SampleResult]:
        request, samples = self.request, SampleRequests()
        penalties = [(token, -request.params.diversity_penalty * count) for token, count in chosen.items()]
        params = request.sampler_params(**self._members, logit_bias=request.token_lists.logit_bias + penalties)
        beams = [self.sequences[row] for row in group.rows]
        for rank, (row, beam, beam_score) in enumerate(zip(group.rows, beams, group.beam_scores, strict=True)):
            samples.add(row, params, beam.token_ids, rank, beam_score, beam.token_mask())
        return self._logits_sampler.sample(samples, logits, self._filled(beams))

    def _advance_group(
        self, group: _BeamGroup, results: list[SampleResult], chosen: Counter[int]
    ) -> list[tuple[int, Sequence]]:
        """Returns the beams that go on, each with its parent's place in the group. Their tokens join `chosen`."""
        continuations = list(self._continuations([self.sequences[row] for row in group.rows], results))
        going_on, group.beam_scores = list[tuple[int, Sequence]](), []
        for rank, (parent, candidate, beam) in enumerate(continuations):
            if beam.finish_reason == "stop" or candidate.token in self.request.all_stop_token_ids:
                if rank < self._width:
                    self._keep_if_good(group.finished, beam, candidate.beam_score)
            elif len(going_on) < self._width:
                going_on.append((parent, beam))
                group.beam_scores.append(candidate.beam_score)
                chosen[candidate.token] += 1
        # Unlike today's search, it judges by the best continuation even if that has ended.
        length = len(self.sequences[0].token_ids) + 1
        if not going_on or self._is_settled(group.finished, continuations[0][1].beam_score, length):
            return []
        if length < self.request.max_tokens:
            return going_on
        for (_, beam), beam_score in zip(going_on, group.beam_scores, strict=True):
            self._keep_if_good(group.finished, beam, beam_score)
        return []
