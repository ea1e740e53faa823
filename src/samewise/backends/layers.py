"""Reads the layers that a model names from its checkpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.tensors import Tensors, numpy_type
from samewise.errors import LoadError
from samewise.ops import Dense, RelativeBias


def too_large(name: str, dtype: str) -> LoadError:
    return LoadError(f"The tensor {name} has values too large for {dtype}. Use dtype 'auto'.")


class Layers:
    """`dtype` is the type that every weight is rounded to, or "auto" to keep the file's."""

    def __init__(self, tensors: Tensors, dtype: str) -> None:
        self._tensors, self.dtype = tensors, dtype

    def names(self, layers: Sequence[Dense]) -> tuple[str, ...]:
        """Of the tensors that hold their weights. Tied layers get the same name."""
        return tuple(self._tensors.find([f"{name}.weight" for name in (layer.name, *layer.tied)]) for layer in layers)

    def matrices(self, layers: Sequence[Dense]) -> list[NDArray[Any]]:
        """As stored, so transposed where the layer says so."""
        return [
            self._read(name, (layer.inputs, layer.outputs) if layer.transposed else (layer.outputs, layer.inputs))
            for name, layer in zip(self.names(layers), layers, strict=True)
        ]

    def bias(self, layers: Sequence[Dense]) -> NDArray[np.float32] | None:
        biases = np.concatenate([self._bias(layer) for layer in layers])
        return biases if biases.any() else None

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._read(name, shape).astype(np.float32)

    def by_distance(self, bias: RelativeBias) -> NDArray[np.float32]:
        """For each head, a value for each (key - query) from -reach to reach."""
        table = self.floats(f"{bias.name}.weight", bias.buckets, bias.heads)
        return np.ascontiguousarray(table[list(bias.bucket_by_distance)].T)

    def _bias(self, layer: Dense) -> NDArray[np.float32]:
        if layer.optional_bias and layer.optional_bias in self._tensors:
            return self.floats(layer.optional_bias, 1, layer.outputs).ravel()
        return self.floats(f"{layer.name}.bias", layer.outputs) if layer.bias else np.zeros(layer.outputs, np.float32)

    def _read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        array = self._tensors.read(name, shape)
        if self.dtype in ("auto", array.dtype.name):
            return array
        try:
            with np.errstate(over="raise", under="ignore"):
                return array.astype(np.float32, copy=False).astype(numpy_type(self.dtype), copy=False)
        except FloatingPointError as error:
            raise too_large(name, self.dtype) from error
