from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch

from samewise.backends.layers import Layers
from samewise.ops import Dense, RelativeBias, Rotary


class Weights:
    """The tensors that a model names, on the device. Each is read on first use: in the runner's first step."""

    def __init__(
        self, layers: Layers, dtype: torch.dtype, device: torch.device, stored: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        matrices: dict[tuple[str, ...], torch.Tensor] = {}

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array.astype(np.float32, copy=False), device=device)

        @cache
        def matrix(parts: Sequence[Dense]) -> torch.Tensor:
            """[outputs, inputs]. A tied head gets the embedding's tensor."""
            if (names := layers.names(parts)) not in matrices:
                arrays = zip(layers.matrices(parts), parts, strict=True)
                matrices[names] = stored(
                    torch.cat([tensor(array.T if part.transposed else array).to(dtype) for array, part in arrays])
                )
            return matrices[names]

        @cache
        def bias(parts: Sequence[Dense]) -> torch.Tensor | None:
            return None if (array := layers.bias(parts)) is None else tensor(array)

        @cache
        def vector(name: str, width: int) -> torch.Tensor:
            return tensor(layers.floats(name, width))

        @cache
        def by_distance(relative: RelativeBias) -> torch.Tensor:
            return tensor(layers.by_distance(relative))

        @cache
        def frequencies(rotary: Rotary) -> torch.Tensor:
            return tensor(np.array(rotary.frequencies))

        self.matrix, self.bias, self.vector, self.by_distance, self.frequencies = (
            matrix,
            bias,
            vector,
            by_distance,
            frequencies,
        )
