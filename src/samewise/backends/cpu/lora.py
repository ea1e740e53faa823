"""Packs a request's adapter to match the products that the model was recorded with."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from samewise._native import Lora, LowRank
from samewise.backends.runner import LoraWeights
from samewise.models.ops import LinearSpec


class Product(NamedTuple):
    """One matmul or one lookup of embeddings, which may serve several layers."""

    layers: Sequence[LinearSpec]
    gated: bool = False
    order: tuple[int, ...] = ()
    """The columns of the input that it takes, if a quantized checkpoint has reordered them."""

    def pack(self, weights: LoraWeights) -> LowRank | None:
        starts = accumulate((layer.outputs for layer in self.layers), initial=0)
        parts = [
            (start, np.ascontiguousarray(pair.down[:, self.order]) if self.order else pair.down, pair.up)
            for start, layer in zip(starts, self.layers, strict=False)
            if (pair := weights.get(layer.name))
        ]
        if not parts:
            return None
        # A lone layer's matrices have its sizes, which for an embedding are the other way round.
        _, down, up = parts[0]
        is_joined = len(self.layers) > 1 and not self.gated
        outputs = sum(layer.outputs for layer in self.layers) if is_joined else len(up)
        return LowRank(outputs, down.shape[1], self.gated, parts)


class LoraSlots:
    """Numbers the products. They keep their numbers when the model is recorded again, so adapters outlast an update."""

    def __init__(self) -> None:
        self._slots: dict[tuple[str, ...], tuple[int, Product]] = {}

    def slot_of(self, product: Product) -> int:
        names = tuple(layer.name for layer in product.layers)
        return self._slots.setdefault(names, (len(self._slots), product))[0]

    def pack(self, weights: LoraWeights) -> Lora:
        return Lora([product.pack(weights) for _, product in self._slots.values()])
