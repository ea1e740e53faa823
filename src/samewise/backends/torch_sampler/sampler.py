"""Shares a step's sample requests between the device and the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from samewise._native import SampleResult, SamplerParams
from samewise.backends.runner import SampleRequests
from samewise.backends.torch_sampler.block import RequestBlock
from samewise.backends.torch_sampler.candidates import choose_tokens, read_results, score_targets
from samewise.backends.torch_sampler.host import HostSampler, LogitsOf
from samewise.backends.torch_sampler.params import DeviceParams
from samewise.backends.torch_transfers import Download, upload

_BLOCK_SCORES = 1 << 24  # Sorting them takes about 800 MB.


class SentBlock(NamedTuple):
    params: dict[int, DeviceParams]
    candidates: Download
    are_targets: bool


@dataclass(slots=True)
class PendingSamples:
    requests: SampleRequests
    blocks: list[SentBlock]
    for_host: list[int]
    host: HostSampler
    logits_of: LogitsOf
    last_tokens: Tensor
    """What the requests' placeholders stand for."""

    def collect(self) -> dict[int, SampleResult]:
        """The host's rows have their logits computed only now. So do those that failed, which keeps none in memory."""
        results, for_host = {}, self.for_host.copy()
        for params, candidates, are_targets in self.blocks:
            found = read_results(list(params.values()), candidates.wait(), are_targets=are_targets)
            for index, result in zip(params, found, strict=True):
                if result:
                    results[index] = result
                else:
                    for_host.append(index)
        if len(for_host) > len(self.for_host):
            outputs = np.frombuffer(self.requests.outputs.values, np.int32)
            outputs[outputs < 0] = self.last_tokens.cpu().numpy()[~outputs[outputs < 0]]
        return results | self.host.sample(self.requests, for_host, self.logits_of)


class DeviceSampler:
    def __init__(self, device: torch.device, vocab_size: int) -> None:
        self._device, self._vocab_size, self._host = device, vocab_size, HostSampler()
        self._params = WeakKeyDictionary[SamplerParams, DeviceParams | None]()
        self._last_tokens = torch.zeros(1, dtype=torch.int64, device=device)
        """Each request's first candidate in the last step, and a spare, so that it is never empty."""

    def fill_placeholders(self, tokens: Tensor) -> Tensor:
        return torch.where(tokens < 0, self._last_tokens[(~tokens).clamp(min=0)], tokens)

    def sample(self, requests: SampleRequests, indices: Sequence[int], logits_of: LogitsOf) -> dict[int, SampleResult]:
        return self.submit(requests, indices, logits_of).collect()

    def submit(self, requests: SampleRequests, indices: Sequence[int], logits_of: LogitsOf) -> PendingSamples:
        """It does not wait for the device."""
        params = {index: each for index in indices if (each := self._read(requests.params[index]))}
        chosen = torch.zeros(len(requests) + 1, dtype=torch.int64, device=self._device)
        blocks, size = [], max(_BLOCK_SCORES // self._vocab_size, 1)
        for are_targets in (False, True):
            alike = [index for index in params if (requests.targets[index] >= 0) == are_targets]
            for start in range(0, len(alike), size):
                some = {index: params[index] for index in alike[start : start + size]}
                logits = logits_of([requests.rows[index] for index in some])
                block = RequestBlock(requests, some, logits.contiguous(), self.fill_placeholders)
                candidates = (score_targets if are_targets else choose_tokens)(block)
                chosen[upload(block.indices, self._device)] = candidates["tokens"][:, 0]
                blocks.append(SentBlock(some, Download(candidates, self._device), are_targets))
        last_tokens, self._last_tokens = self._last_tokens, chosen
        for_host = [index for index in indices if index not in params]
        return PendingSamples(requests, blocks, for_host, self._host, logits_of, last_tokens)

    def _read(self, params: SamplerParams) -> DeviceParams | None:
        if params not in self._params:
            self._params[params] = DeviceParams.of(params, self._vocab_size)
        return self._params[params]
