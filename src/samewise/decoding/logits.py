"""Samples from rows of logits that a runner has handed out: for callbacks, and for diverse beams."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from samewise import _native
from samewise._native import SampleResult, SamplerParams
from samewise.backends.runner import SampleRequests
from samewise.decoding.callbacks import Callbacks, Ids
from samewise.decoding.request import Request

Logits = NDArray[np.float32]

RETURN_LOGITS = SamplerParams(returns_logits=True)


def stacked(results: Iterable[SampleResult]) -> Logits:
    return np.stack([result.logits for result in results])


def lone_thread() -> _native.Device:
    """It works on whichever thread calls it. Every instruction set gives the same bits."""
    return _native.Device(_native.instruction_sets()[0], 1)


class LogitsSampler:
    """A callback gets all of a request's rows at once, as it would from transformers for that prompt alone."""

    def __init__(self, request: Request) -> None:
        self._request, self._callbacks, self._device = request, request.callbacks or Callbacks(), lone_thread()
        self._prompt = np.array(request.prompt_ids, np.int64)

    def sample(self, samples: SampleRequests, logits: Logits, outputs: list[list[int]]) -> list[SampleResult]:
        """`outputs` are by noise stream. Those that `samples` lacks only fill the callbacks' rows."""
        callbacks, rows, streams = self._callbacks, samples.rows.tolist(), samples.noise_streams.tolist()
        if callbacks.prefix_allowed_tokens_fn:
            ids = self._ids(outputs)
            samples.masks = [self._mask(ids[stream], mask) for stream, mask in zip(streams, samples.masks, strict=True)]
        processed = None
        # Logits that are not finite are the model's fault, which the sampler reports.
        if callbacks.logits_processors and np.isfinite(logits).all():
            scores, sources = np.empty((len(rows), logits.shape[1]), np.float32), np.zeros(len(outputs), np.intp)
            _native.score_tokens(self._device, logits, samples, rows, scores)
            sources[streams] = range(len(rows))
            processed = callbacks.process(self._ids(outputs), scores[sources])[streams]
        return _native.sample(self._device, logits, samples, 0, rows, processed)

    def stops(self, outputs: list[list[int]], num_rows: int) -> list[bool]:
        """Whether each meets a stopping criterion."""
        if not (self._callbacks.stopping_criteria and outputs):
            return []
        return self._callbacks.stops(self._ids(outputs + outputs[:1] * (num_rows - len(outputs))))

    def _ids(self, outputs: list[list[int]]) -> Ids:
        """A sample that has ended goes on with padding."""
        start = len(self._prompt)
        ids = np.full((len(outputs), start + max(map(len, outputs))), self._request.params.padding_token, np.int64)
        ids[:, :start] = self._prompt
        for row, output in zip(ids, outputs, strict=True):
            row[start : start + len(output)] = output
        return ids

    def _mask(self, ids: Ids, of_constraint: bytes) -> bytes:
        mask = np.packbits(self._callbacks.allowed(ids, self._request.vocab_size), bitorder="little")
        return (mask & np.frombuffer(of_constraint, np.uint8, len(mask)) if of_constraint else mask).tobytes()
