"""Proposers of draft tokens. A draft token is accepted only if the sampler picks it anyway, so no output changes."""

from collections import defaultdict
from typing import Protocol
from weakref import WeakKeyDictionary

from samewise.decoding.request import Request
from samewise.decoding.search import Search

# These bound the Python time of a proposal: the latest occurrences that are tried, and how far back each is compared.
_OCCURRENCES_TRIED = 8
_LONGEST_MATCH = 6
# A draft token spends one credit, and an accepted one earns several back, as it saves a step. Text that does not
# repeat thus runs out of credit, and then drafts only once in a while.
_MOST_CREDIT, _EARNED_BY_ACCEPTANCE, _EARNED_BY_STEP = 32.0, 12.0, 0.1


class Proposer(Protocol):
    def propose(self, searches: list[Search], budget: int) -> list[list[int]]:
        """A draft for each search, of at most its `max_draft_tokens`, and of `budget` tokens in all."""
        ...

    def on_accepted(self, search: Search) -> None:
        """Called once for each accepted draft token."""
        ...


class NgramProposer:
    """Prompt lookup: drafts whatever followed a sequence's last tokens before, in its source, prompt or output."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Search, _NgramIndex] = WeakKeyDictionary()

    def propose(self, searches: list[Search], budget: int) -> list[list[int]]:
        drafts = []
        for search in searches:
            draft = []
            if (most := min(budget, search.max_draft_tokens())) > 0:
                index = self._indexes.get(search) or self._indexes.setdefault(search, _NgramIndex(search.request))
                draft = index.propose(search.sequences[0].token_ids, most)
                budget -= len(draft)
            drafts.append(draft)
        return drafts

    def on_accepted(self, search: Search) -> None:
        self._indexes[search].credit += _EARNED_BY_ACCEPTANCE


class _NgramIndex:
    def __init__(self, request: Request) -> None:
        self._tokens: list[int] = []
        self._ends: defaultdict[int, list[int]] = defaultdict(list)  # Just after each occurrence of a token.
        self._num_output_tokens = 0
        self.credit = _MOST_CREDIT / 2
        self._extend([*(request.source_ids or ()), *request.prompt_ids])

    def propose(self, output: list[int], most: int) -> list[int]:
        """The longer the match, the longer the draft."""
        self._extend(output[self._num_output_tokens :])
        self._num_output_tokens = len(output)
        self.credit += _EARNED_BY_STEP
        earlier = self._ends[self._tokens[-1]][-_OCCURRENCES_TRIED - 1 : -1]
        if not earlier or self.credit < 1:
            return []
        length, end = max(zip(map(self._match_length, earlier), earlier, strict=True))
        count = min(most, 2 * length, int(self.credit))
        # A match that reaches the end of the tokens is a loop, so it repeats.
        draft = (self._tokens[end : end + count] * count)[:count]
        self.credit = min(self.credit, _MOST_CREDIT) - len(draft)
        return draft

    def _extend(self, tokens: list[int]) -> None:
        for end, token in enumerate(tokens, len(self._tokens) + 1):
            self._ends[token].append(end)
        self._tokens += tokens

    def _match_length(self, end: int) -> int:
        tokens, length = self._tokens, 1
        while length < min(end, _LONGEST_MATCH) and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        return length
