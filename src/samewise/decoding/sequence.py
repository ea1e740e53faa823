"""One generated sequence, and how much of it has been handed out."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from samewise._native import Candidate, SampleResult
from samewise.decoding.request import Request
from samewise.outputs import CompletionOutput, FinishReason, Logprob

Logprobs = dict[int, Logprob]


def logprobs_of(request: Request, chosen: Candidate, result: SampleResult) -> Logprobs:
    spell = request.tokenizer.token_text if request.params.detokenize else lambda _: None
    return {each.token: Logprob(each.logprob, each.rank, spell(each.token)) for each in (chosen, *result.top_logprobs)}


class Sequence:
    """A sample or a beam: its tokens after the prompt, and why it ended."""

    def __init__(self, request: Request) -> None:
        self._request, self._max_tokens = request, request.max_tokens
        self._stop_checker = request.new_stop_checker() if request.params.stop else None
        self.constraint = request.constraint.fork() if request.constraint else None
        self.lifted_bans = False
        """Whether the constraint has had to allow a token that another rule bans."""
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] | None = None if request.params.logprobs is None else []
        self.cumulative_logprob = 0.0
        self.attention: tuple[NDArray[np.float32], ...] = ()
        """Of the request's alignment heads, as each token was chosen."""
        self.finish_reason: FinishReason | None = None if self._max_tokens else "length"
        self.stop_reason: int | str | None = None

    def fork(self) -> Self:
        child = object.__new__(type(self))  # Beam search forks at every step, and `copy.copy` is several times slower.
        child.__dict__ = self.__dict__.copy()
        child.token_ids = self.token_ids.copy()
        if self.logprobs is not None:
            child.logprobs = self.logprobs.copy()
        child._stop_checker = self._stop_checker and self._stop_checker.fork()
        child.constraint = self.constraint and self.constraint.fork()
        return child

    def token_mask(self) -> bytes:
        return self.constraint.mask() if self.constraint else b""

    def append(self, chosen: Candidate, result: SampleResult) -> None:
        request, params, token = self._request, self._request.params, chosen.token
        self.token_ids.append(token)
        self.cumulative_logprob += chosen.logprob
        if self.logprobs is not None:
            self.logprobs.append(logprobs_of(request, chosen, result))
        if request.alignment_heads:
            self.attention += (result.attention,)
        is_last = len(self.token_ids) == self._max_tokens
        self.lifted_bans |= result.lifts_bans
        if is_last and params.forced_eos_token_id:
            self.finish_reason = "length"
            return
        if self.constraint and token not in params.eos_tokens and not self._ends_with_forced_bos():
            self.constraint.consume(token)
        if token in request.all_stop_token_ids:
            self.finish_reason, self.stop_reason = "stop", None if token in params.eos_tokens else token
        elif self._stop_checker and (stop := self._stop_checker.push([token])):
            self.finish_reason, self.stop_reason = "stop", stop
        elif is_last:
            self.finish_reason = "length"

    def label(self) -> str | None:
        """The choice that it spells whole."""
        return self.constraint.label() if self.constraint and self.stop_reason is None else None

    def _ends_with_forced_bos(self) -> bool:
        request = self._request
        return request.params.forced_bos_token_id is not None and len(request.prompt_ids) + len(self.token_ids) == 2


class OutputCursor:
    """Hands out one output in deltas. Under beams it may follow another sequence at each call."""

    def __init__(self, request: Request, index: int) -> None:
        params = request.params
        self._index, self._gives_logprob = index, params.computes_logprobs
        self._stop_checker = request.new_stop_checker() if params.detokenize else None
        # Tokens may decode to another text than they were made from, so a label is given whole, as it was written.
        self._gives_label = bool(request.constraint and request.constraint.has_labels and params.skip_special_tokens)
        self._hidden_tokens = request.hidden_tokens
        self._num_sent, self._is_closed = 0, False

    def advance(self, sequence: Sequence, length: int | None = None) -> CompletionOutput | None:
        """What is new in the first `length` tokens, or in all of them and how they end."""
        is_last = length is None and sequence.finish_reason is not None
        tokens = sequence.token_ids[self._num_sent : length]
        if self._is_closed or not (tokens or is_last):
            return None
        delta = CompletionOutput(self._index, "", tokens)
        if self._stop_checker:
            self._stop_checker.push_output(tokens, self._hidden_tokens, last=is_last)
            if is_last or not self._gives_label:
                delta.text = self._stop_checker.take(last=is_last)
            if is_last and self._gives_label and (label := sequence.label()) is not None:
                delta.text = label
        if sequence.logprobs is not None:
            delta.logprobs = sequence.logprobs[self._num_sent : length]
        if self._gives_logprob and length is None:
            delta.cumulative_logprob = sequence.cumulative_logprob
        if is_last:
            delta.finish_reason, delta.stop_reason = sequence.finish_reason, sequence.stop_reason
        self._num_sent, self._is_closed = self._num_sent + len(tokens), is_last
        return delta
