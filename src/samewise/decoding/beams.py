"""transformers' beam search, one prompt at a time. docs/decoding.md states the algorithm."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samewise.decoding.hypothesis import Delivery, Hypothesis
from samewise.decoding.request import Request
from samewise.decoding.search import Search
from samewise.exact import power
from samewise.outputs import CompletionOutput
from samewise.plan import Candidate, Choice, Failure, Pick, best_offers


class _Finished(NamedTuple):
    score: float
    hypothesis: Hypothesis


class BeamSearch(Search):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._width: int = request["num_beams"]
        keep = max(2, 1 + len(request.ending_tokens))
        self._candidates = self._width * keep
        self._rules = request.rules(beams=True, keep=keep, candidates=self._candidates)
        self._sums = [0.0]
        self._finished: list[_Finished] = []  # Best first.
        self._deliveries = [Delivery(request, index) for index in range(request["n"])]
        self._agreed = 0

    def picks(self, row: int, position: int) -> list[Pick]:
        beam = self.live[row]
        return (
            [] if beam.finish_reason else [Pick(position, self._rules, beam.tokens, row, self._sums[row], beam.mask())]
        )

    def advance(self, choices: Sequence[Choice]) -> list[int]:
        if not choices:
            self._finished, self.live = [_Finished(0.0, self.live[0])] * len(self._deliveries), []
            return []
        beams, sums, parents = [], [], []
        for rank, (row, candidate) in enumerate(self._rank(choices)):
            beam = self.live[row].fork()
            beam.extend(candidate, choices[row])
            if not beam.finish_reason:
                beams.append(beam)
                sums.append(candidate.sum)
                parents.append(row)
                if len(beams) == self._width:
                    break
            elif rank < self._width:
                self._finished.append(_Finished(self._score(candidate.sum, len(beam.tokens)), beam))
                self._finished = sorted(self._finished, key=lambda finished: -finished.score)[: self._width]
        if not beams and not self._finished:
            raise self.failure(choices[0], self.live[0])
        self.live, self._sums = beams, sums
        if beams and not self._is_settled():
            return parents
        self._conclude()
        return []

    def drain(self) -> list[CompletionOutput]:
        if self.live:
            piece = self._deliveries[0].piece(self.live[0], self._agreed_length())
            return [piece] if piece else []
        pieces = []
        for delivery, (score, hypothesis) in zip(self._deliveries, self._finished, strict=False):
            if piece := delivery.piece(hypothesis):
                piece.score = score
                pieces.append(piece)
        return pieces

    def _rank(self, choices: Sequence[Choice]) -> list[tuple[int, Candidate]]:
        """The best continuations over all beams. A beam whose every token is masked just has none."""
        offers = best_offers(choices, self._candidates)
        for choice, beam in zip(choices, self.live, strict=True):
            if choice.failure is Failure.not_finite:
                raise self.failure(choice, beam)
        return sorted(offers, key=lambda offer: -offer[1].sum) if self.request["do_sample"] else offers

    def _score(self, total: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.float32(total) / np.float32(power(length, self.request["length_penalty"])))

    def _is_settled(self) -> bool:
        request = self.request
        if len(self._finished) < self._width:
            return False
        if request["early_stopping"] is True:
            return True
        could_grow = request["early_stopping"] == "never" and request["length_penalty"] > 0
        length = request["max_tokens"] if could_grow else len(self.live[0].tokens)
        return self._score(self._sums[0], length) <= self._finished[-1].score

    def _conclude(self) -> None:
        self.live = []
        for _, hypothesis in self._finished[: len(self._deliveries)]:
            self.note_ending(hypothesis)
        if len(self._finished) < len(self._deliveries):
            self.notices.append(
                f"The constraints leave only {len(self._finished)} of the n={len(self._deliveries)} sequences."
            )

    def _agreed_length(self) -> int:
        """A finished beam's last token is left for its last piece."""
        sequences = [*(beam.tokens for beam in self.live), *(beam.tokens[:-1] for _, beam in self._finished)]
        shortest = min(map(len, sequences))
        while self._agreed < shortest and len({tokens[self._agreed] for tokens in sequences}) == 1:
            self._agreed += 1
        return self._agreed
