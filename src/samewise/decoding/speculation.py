"""Drafts: tokens that a step verifies along with a sequence's last one.

A draft token is accepted only if the sampler picks it anyway, so no output depends on where it came from.
"""

from collections import defaultdict
from typing import NamedTuple

from samewise.decoding.request import Request
from samewise.decoding.sequence import Sequence

# These bound the Python time of a lookup: the latest occurrences that are tried, and how far back each is compared.
_OCCURRENCES_TRIED = 8
_LONGEST_MATCH = 6


class Proposal(NamedTuple):
    token: int
    confidence: int
    """A grade on the proposer's own scale. The policy learns how often each is accepted."""


class Draft:
    """It follows a sequence that has a token already, and so is past any forced BOS."""

    def __init__(self, request: Request, sequence: Sequence, most: int) -> None:
        self._request, self.sequence, self._most = request, sequence, most
        self._start = len(sequence.token_ids)
        self._constraint = sequence.constraint
        self.tokens: list[int] = []
        self.num_accepted = 0
        self.masks = [self._constraint.mask() if self._constraint else b""]
        """What the constraint allows after none of the tokens, after one, and so on."""

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= self._most

    def output(self, count: int | None = None) -> list[int]:
        """The sequence's, if that many tokens were accepted."""
        return self.sequence.token_ids + self.tokens[:count]

    def chosen(self) -> list[int]:
        """After the step: the accepted tokens, and the model's own next one."""
        return self.sequence.token_ids[self._start :]

    def allows(self, token: int) -> bool:
        mask = self.masks[-1]
        return token < self._request.vocab_size and (not mask or bool(mask[token // 8] >> token % 8 & 1))

    def append(self, token: int) -> bool:
        """One that it `allows`. A stop token is left out, since nothing after it needs verifying."""
        if token in self._request.all_stop_token_ids:
            return False
        if self._constraint:
            self._constraint = self._constraint if self.tokens else self._constraint.fork()
            self._constraint.consume(token)
        self.masks.append(self._constraint.mask() if self._constraint else b"")
        self.tokens.append(token)
        return True


class NgramIndex:
    """Prompt lookup: proposes whatever followed a sequence's last tokens before, in its source, prompt or output."""

    def __init__(self, request: Request) -> None:
        self._tokens: list[int] = []
        self._ends: defaultdict[int, list[int]] = defaultdict(list)  # Just after each occurrence of a token.
        self._extend([*(request.source_ids or ()), *request.prompt_ids])
        self._output_start = len(self._tokens)

    def propose(self, output: list[int], draft: list[int]) -> Proposal | None:
        """The token after these. The longer the match, the greater the confidence."""
        self._extend(output[len(self._tokens) - self._output_start :])
        tokens, count = self._tokens, len(self._tokens)
        tokens += draft  # For this lookup alone.
        try:
            ends = self._ends.get(tokens[-1], ())[-_OCCURRENCES_TRIED - 1 :]
            matches = [(self._match_length(end), end) for end in ends if end < len(tokens)]
            if not matches:
                return None
            length, end = max(matches)
            return Proposal(tokens[end], length - 1)
        finally:
            del tokens[count:]

    def _extend(self, tokens: list[int]) -> None:
        for end, token in enumerate(tokens, len(self._tokens) + 1):
            self._ends[token].append(end)
        self._tokens += tokens

    def _match_length(self, end: int) -> int:
        tokens, length = self._tokens, 1
        while length < min(end, _LONGEST_MATCH) and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        return length
