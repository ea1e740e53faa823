"""One window of a recording: several searches, one after another, over one encoding of its sound."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import NamedTuple

from samewise._native import Candidate, SampleResult, SamplerParams
from samewise.backends.runner import SampleRequests
from samewise.decoding.request import Request
from samewise.decoding.search import Search
from samewise.decoding.searches import new_search
from samewise.decoding.sequence import Sequence
from samewise.models.portable_math import power
from samewise.outputs import CompletionOutput, mean_logprob
from samewise.settings import Setting


class Probe(Search):
    """It asks about one token after `prompt_ids`, and none of the request's rules applies."""

    def __init__(self, request: Request, prompt_ids: list[int], params: SamplerParams, target: int = -1) -> None:
        super().__init__(replace(request, prompt_ids=prompt_ids, constraint=None), params)
        self._target = target
        self.answer: Candidate

    def request_next_token(self, samples: SampleRequests, index: int, row: int) -> None:
        samples.add(row, self._sampler_params, [], target=self._target)

    def advance(self, results: list[SampleResult]) -> list[int]:
        if not results[0].candidates:
            raise self._error_for(results[0], self.sequences[0])
        self.answer, self.sequences = results[0].candidates[0], []
        return []

    def ranked(self) -> list[Sequence]:
        return []

    def take_deltas(self) -> list[CompletionOutput]:
        return []

    def _rows_for_callbacks(self) -> list[list[int]]:
        return []


class WindowAttempt(NamedTuple):
    sequence: Sequence
    temperature: float
    compression_ratio: float
    avg_logprob: float | None


@dataclass
class Window:
    """The engine runs its `searches`. The caller then reads the last fields."""

    request: Request
    """Its prompt is any earlier text, and from `start` on the start token, the language and the task."""
    start: int
    seek: int
    """Its first frame, which keys its noise."""
    languages: list[int]
    """If there are any, the likeliest of them takes the place of the token after the start."""
    no_speech_token: int | None
    attempt: WindowAttempt | None = None
    no_speech_prob: float | None = None
    is_silent: bool = False

    def searches(self) -> Iterator[Search]:
        """Each has ended when the next is asked for."""
        if self.languages:
            yield from self._detect_language()
        params = self.request.params
        temperatures = [params.temperature if params.do_sample else 0.0, *(params.fallback_temperatures or ())]
        for number, temperature in enumerate(temperatures):
            yield (search := new_search(self._request_at(temperature, number)))
            self.attempt = attempt = self._measure(search.ranked()[0], temperature)
            is_unsure = _is_above(params.logprob_threshold, attempt.avg_logprob)
            if params.logprobs is not None or (is_unsure and params.no_speech_threshold is not None):
                yield from self._weigh_silence()
            self.is_silent = is_unsure and _is_above(self.no_speech_prob, params.no_speech_threshold)
            repeats_itself = _is_above(attempt.compression_ratio, params.compression_ratio_threshold)
            if self.is_silent or not (is_unsure or repeats_itself):
                return

    def _detect_language(self) -> Iterator[Search]:
        prompt = self.request.prompt_ids.copy()
        yield (probe := Probe(self.request, [prompt[self.start]], SamplerParams(allowed_token_ids=self.languages)))
        prompt[self.start + 1] = probe.answer.token
        self.request = replace(self.request, prompt_ids=prompt)

    def _weigh_silence(self) -> Iterator[Search]:
        """For a window without speech, the model was trained to write a token of its own in place of the language."""
        if self.no_speech_prob is None and self.no_speech_token is not None:
            prompt = self.request.prompt_ids[: self.start + 1]
            yield (probe := Probe(self.request, prompt, SamplerParams(), self.no_speech_token))
            self.no_speech_prob = power(math.e, probe.answer.logprob)

    def _request_at(self, temperature: float, number: int) -> Request:
        """Sampling drops the beams. No two attempts or windows share their noise."""
        params = self.request.params
        values: dict[str, object] = {"do_sample": temperature > 0, "fallback_temperatures": None}
        if temperature > 0:
            key = blake2b(f"{params.seed} {self.seek} {number}".encode(), digest_size=8).digest()
            values |= {"temperature": temperature, "num_beams": 1, "seed": int.from_bytes(key)}
        settings = {name: Setting(value, "request") for name, value in values.items()}
        return replace(self.request, params=params.updated(**settings))

    def _measure(self, sequence: Sequence, temperature: float) -> WindowAttempt:
        """transformers compresses the ids, with the EOS, in the fewest bytes that hold the vocabulary's size."""
        tokens, params = sequence.token_ids, self.request.params
        size = (self.request.vocab_size.bit_length() + 7) // 8
        packed = b"".join(token.to_bytes(size, "little") for token in tokens)
        mean = mean_logprob(sequence.cumulative_logprob, tokens) if params.measures_windows else None
        return WindowAttempt(sequence, temperature, len(packed) / len(zlib.compress(packed)), mean)


def _is_above(value: float | None, other: float | None) -> bool:
    return value is not None and other is not None and value > other
