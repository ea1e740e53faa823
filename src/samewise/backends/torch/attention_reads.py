"""The weights of single heads of cross-attention, for the sample requests that ask for them."""

from collections.abc import Sequence

import torch

from samewise._native import SampleResult
from samewise.backends.runner import SampleRequests
from samewise.backends.torch.segments import Segments
from samewise.backends.torch_transfers import upload


class AttentionReads:
    def __init__(self, samples: SampleRequests) -> None:
        self._rows = samples.rows
        self._heads = {index: heads for index, params in enumerate(samples.params) if (heads := params.alignment_heads)}
        self._weights: dict[tuple[int, int, int], torch.Tensor] = {}
        """By the request, the layer and the head."""

    def read(self, layer: int, queries: torch.Tensor, pages: torch.Tensor, sources: Segments, scale: float) -> None:
        for index, wanted in self._heads.items():
            row = self._rows[index]
            source = next(each for each in sources.segments if row < each.first_row + each.rows)
            for head in (head for its_layer, head in wanted if its_layer == layer):
                keys = pages[upload(source.pages, pages.device), 0, :, head].flatten(0, 1)[: source.keys].float()
                query = queries[row].unflatten(0, (-1, keys.shape[1]))[head].clone()  # Aligned, whatever its row.
                self._weights[index, layer, head] = (keys @ query * scale).softmax(0)

    def add_to(self, results: Sequence[SampleResult]) -> None:
        for index, heads in self._heads.items():
            results[index].attention = torch.cat([self._weights[index, *head] for head in heads]).cpu().numpy()
