from typing import Any

import numpy as np
import torch

from samewise.backends.weight_loader import too_large
from samewise.backends.weight_schema import Arrays, WeightSchema
from samewise.checkpoint.names import short_name


class TransformersWeights:
    """A transformers model's tensors, held in float32 and rounded to `dtype`."""

    def __init__(self, model: Any, dtype: str) -> None:
        self._model, self._dtype = model, dtype
        self.schema = schema = WeightSchema(f"{model.base_model_prefix}.")
        self._is_discarded = False
        first_names: dict[int, str] = {}
        for name, tensor in self._tensors().items():
            if not tensor.is_floating_point():
                schema.unused.add(name)
            elif (first := first_names.setdefault(id(tensor), name)) != name:
                schema.aliases[name] = first
            else:
                schema.shapes[name], tensor.data = tuple(tensor.shape), self._rounded(name, tensor.data)
                if not isinstance(tensor, torch.nn.Parameter):
                    schema.buffers.add(name)

    def update(self, weights: Arrays, device: Any) -> None:
        changes = {
            name: self._rounded(name, torch.tensor(array.astype(np.float32, copy=False), device=device))
            for name, array in self.schema.validate(weights, whole=self._is_discarded).items()
        }
        tensors = self._tensors()
        for name, values in changes.items():
            tensors[name].data = values
        self._is_discarded = False

    def discard(self) -> None:
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)
        self._is_discarded = True

    def _tensors(self) -> dict[str, Any]:
        named = self._model.state_dict(keep_vars=True)
        return {short_name(name, self.schema.prefix): tensor for name, tensor in named.items()}

    def _rounded(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if self._dtype in ("auto", "float32"):
            # On AMD, MKL's sums depend on the alignment, which in a mapped checkpoint is the file's.
            return tensor.clone() if tensor.data_ptr() % 64 else tensor
        rounded = tensor.to(getattr(torch, self._dtype))
        if (rounded.isinf() & tensor.isfinite()).any():
            raise too_large(name, self._dtype)
        return rounded.to(tensor.dtype)
