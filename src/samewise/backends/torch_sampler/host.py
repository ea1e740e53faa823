"""The way from PyTorch's logits to the native sampler."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch

from samewise import _native
from samewise.backends import machine
from samewise.backends.runner import SampleRequests

LogitsOf = Callable[[list[int]], torch.Tensor]
"""Gives the float32 logits of some of the step's rows."""

_BLOCK_ROWS = 256  # Bounds the memory of the logits.


class HostSampler:
    def __init__(self) -> None:
        # One thread, since PyTorch's own keep the other cores busy between its operations.
        self._device = _native.Device(machine.instruction_set(), 1)

    def sample(
        self, requests: SampleRequests, indices: Sequence[int], logits_of: LogitsOf
    ) -> dict[int, _native.SampleResult]:
        """Answers the requests with these indices."""
        results: dict[int, _native.SampleResult] = {}
        for start in range(0, len(indices), _BLOCK_ROWS):
            block = indices[start : start + _BLOCK_ROWS]
            place_of = {row: place for place, row in enumerate(dict.fromkeys(requests.rows[index] for index in block))}
            logits = logits_of(list(place_of)).contiguous().cpu().numpy()
            # The native sampler takes consecutive requests.
            for _, pairs in groupby(enumerate(block), lambda pair: pair[1] - pair[0]):
                run = [index for _, index in pairs]
                places = [place_of[requests.rows[index]] for index in run]
                results.update(zip(run, _native.sample(self._device, logits, requests, run[0], places), strict=True))
        return results
