from typing import Self

from samewise.decoding.request import Request
from samewise.outputs import CompletionOutput, FinishReason, Logprob
from samewise.plan import Candidate, Choice
from samewise.text import Tokenizer

Logprobs = dict[int, Logprob]


def logprobs_of(chosen: Candidate, choice: Choice, tokenizer: Tokenizer | None) -> Logprobs:
    return {
        candidate.token: Logprob(
            candidate.logprob, candidate.rank, tokenizer.token_text(candidate.token) if tokenizer else None
        )
        for candidate in (chosen, *choice.likeliest)
    }


class Hypothesis:
    """One sequence as it grows, and why it ended."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._ending_tokens, self._max_tokens = request.ending_tokens, request["max_tokens"]
        self._watcher = request.transcript() if request["stop"] else None
        self._grammar = request.grammar.fork() if request.grammar else None
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] | None = None if request["logprobs"] is None else []
        self.cumulative_logprob = 0.0
        self.finish_reason: FinishReason | None = None if self._max_tokens else "length"
        self.stop_reason: int | str | None = None

    def fork(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__.copy()
        other.tokens = self.tokens.copy()
        if self.logprobs is not None:
            other.logprobs = self.logprobs.copy()
        other._watcher = self._watcher and self._watcher.fork()
        other._grammar = self._grammar and self._grammar.fork()
        return other

    def mask(self) -> bytes:
        return self._grammar.mask() if self._grammar else b""

    def extend(self, chosen: Candidate, choice: Choice) -> None:
        request, token = self._request, chosen.token
        self.tokens.append(token)
        self.cumulative_logprob += chosen.logprob
        if self.logprobs is not None:
            self.logprobs.append(logprobs_of(chosen, choice, request.tokenizer if request["detokenize"] else None))
        is_last = len(self.tokens) == self._max_tokens
        if is_last and request["forced_eos_token_id"]:
            self.finish_reason = "length"
        elif token in self._ending_tokens:
            self.finish_reason, self.stop_reason = "stop", None if token in request.eos_tokens else token
        elif self._watcher and (stop := self._watcher.push([token])):
            self.finish_reason, self.stop_reason = "stop", stop
        elif is_last:
            self.finish_reason = "length"
        elif self._grammar and not self._is_forced_first():
            self._grammar.consume(token)

    def _is_forced_first(self) -> bool:
        return self._request["forced_bos_token_id"] is not None and len(self._request.prompt) + len(self.tokens) == 2

    def dead_end(self) -> str | None:
        """Why the grammar allows no token here."""
        return self._grammar.dead_end() if self._grammar else None


class Delivery:
    """Hands out one output in pieces."""

    def __init__(self, request: Request, index: int) -> None:
        self._request, self._index = request, index
        self._transcript = request.transcript() if request["detokenize"] else None
        self._hidden = () if request["include_stop_str_in_output"] else request["stop_token_ids"] or ()
        self._sent, self._closed = 0, False

    def piece(self, hypothesis: Hypothesis, length: int | None = None) -> CompletionOutput | None:
        """What is new in the first `length` tokens, or in all of them and how they end."""
        last = length is None and hypothesis.finish_reason is not None
        tokens = hypothesis.tokens[self._sent : length]
        if self._closed or not (tokens or last):
            return None
        text = ""
        if self._transcript:
            self._transcript.push(tokens[:-1] if last and tokens and tokens[-1] in self._hidden else tokens)
            text = self._transcript.take(last=last)
        piece = CompletionOutput(self._index, text, tokens)
        if hypothesis.logprobs is not None:
            piece.logprobs = hypothesis.logprobs[self._sent : length]
        if self._request.measures and length is None:
            piece.cumulative_logprob = hypothesis.cumulative_logprob
        if last:
            piece.finish_reason, piece.stop_reason = hypothesis.finish_reason, hypothesis.stop_reason
        self._sent, self._closed = self._sent + len(tokens), last
        return piece
