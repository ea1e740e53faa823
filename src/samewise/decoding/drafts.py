"""Guesses at a sequence's next tokens: whatever followed its ending the last time, in the source, prompt or output."""

from collections import defaultdict

from samewise.decoding.request import Request

_PLACES_TRIED = 8
_LONGEST_MATCH = 6
# A guess spends one credit, and a right one earns several back, as it saves a step. Text that does not repeat thus
# runs out of credit, and then guesses only once in a while.
_MOST_CREDIT, _EARNED_BY_HIT, _EARNED_BY_STEP = 32.0, 12.0, 0.1


class Drafter:
    def __init__(self, request: Request) -> None:
        self._text: list[int] = []
        self._places: defaultdict[int, list[int]] = defaultdict(list)  # Just after each occurrence of a token.
        self._taken = 0
        self._credit = _MOST_CREDIT / 2
        self._append([*(request.source or ()), *request.prompt])

    def propose(self, output: list[int], most: int) -> list[int]:
        """The longer the match, the longer the guess."""
        self._append(output[self._taken :])
        self._taken = len(output)
        self._credit += _EARNED_BY_STEP
        earlier = self._places[self._text[-1]][-_PLACES_TRIED - 1 : -1]
        if not earlier or self._credit < 1:
            return []
        length, place = max(zip(map(self._match, earlier), earlier, strict=True))
        count = min(most, 2 * length, int(self._credit))
        draft = (self._text[place : place + count] * count)[:count]  # A loop goes on.
        self._credit = min(self._credit, _MOST_CREDIT) - len(draft)
        return draft

    def reward(self) -> None:
        self._credit += _EARNED_BY_HIT

    def _append(self, tokens: list[int]) -> None:
        for place, token in enumerate(tokens, len(self._text) + 1):
            self._places[token].append(place)
        self._text += tokens

    def _match(self, place: int) -> int:
        text, length = self._text, 1
        while length < min(place, _LONGEST_MATCH) and text[place - 1 - length] == text[-1 - length]:
            length += 1
        return length
