"""Some of a step's sample requests, with a row of logits for each."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from samewise.backends.runner import SampleRequests
from samewise.backends.torch_sampler.params import DeviceParams, Ids
from samewise.backends.torch_transfers import upload


class RequestBlock:
    """It reads the requests on the host, and sends the device what the rules need."""

    def __init__(
        self,
        requests: SampleRequests,
        params: Mapping[int, DeviceParams],
        logits: Tensor,
        fill_placeholders: Callable[[Tensor], Tensor],
    ) -> None:
        """`params` has those of the block's requests, by their indices."""
        self.requests, self.indices, self.params = requests, list(params), list(params.values())
        self.logits, self.vocab_size, self._fill_placeholders = logits, logits.shape[1], fill_placeholders
        offsets = requests.outputs.offsets
        self.num_generated = [offsets[index + 1] - offsets[index] for index in self.indices]

    def output(self, row: int) -> Ids:
        outputs, index = self.requests.outputs, self.indices[row]
        return np.array(outputs.values[outputs.offsets[index] : outputs.offsets[index + 1]], np.int64)

    def rows_where(self, condition: Callable[[DeviceParams], object]) -> list[int]:
        return [row for row, params in enumerate(self.params) if condition(params)]

    def send(self, values: object, dtype: DTypeLike = np.int64) -> Tensor:
        return upload(values, self.logits.device, dtype)

    def send_tokens(self, tokens: Ids) -> Tensor:
        return self._fill_placeholders(self.send(tokens))

    def column(self, value_of: Callable[[DeviceParams], object], dtype: DTypeLike = np.float32) -> Tensor:
        """[rows, 1]"""
        return self.send([[value_of(params)] for params in self.params], dtype)

    def places(self, tokens: Mapping[int, Sequence[Ids]]) -> Tensor:
        """Where some lists of tokens for each row lie in the flattened scores."""
        rows = np.repeat(list(tokens), [sum(map(len, lists)) for lists in tokens.values()])
        flat = np.concatenate(list(chain.from_iterable(tokens.values())))
        return torch.add(self.send_tokens(flat), self.send(rows), alpha=self.vocab_size)
