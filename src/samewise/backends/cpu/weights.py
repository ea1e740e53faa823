"""Turns the layers that a model names into packed matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise._native import Device, Matrix, Storage
from samewise.checkpoint.tensors import Tensors, numpy_type
from samewise.errors import LoadError
from samewise.ops import Dense


class Weights:
    """`dtype` is "auto" for the narrowest lossless storage, or the type that every weight is rounded to."""

    def __init__(self, device: Device, tensors: Tensors, dtype: str) -> None:
        self._device, self._tensors, self._dtype = device, tensors, dtype
        # By the tensors that each holds, in order, so that a tied head shares the embedding's panels.
        self.matrices: dict[tuple[tuple[str, ...], bool], Matrix] = {}

    def matrix(self, layers: Sequence[Dense], *, gated: bool = False) -> Matrix:
        """One matrix with the outputs of all the layers; or, if gated, of its two halves."""
        names = tuple(self._tensors.find([f"{name}.weight" for name in (layer.name, *layer.tied)]) for layer in layers)
        if (names, gated) not in self.matrices:
            self.matrices[names, gated] = self._pack(names, layers, gated)
        return self.matrices[names, gated]

    def bias(self, layers: Sequence[Dense]) -> NDArray[np.float32] | None:
        biases = np.concatenate([self._bias(layer) for layer in layers])
        return biases if biases.any() else None

    def _bias(self, layer: Dense) -> NDArray[np.float32]:
        if layer.optional_bias and layer.optional_bias in self._tensors:
            return self.floats(layer.optional_bias, 1, layer.outputs).ravel()
        return self.floats(f"{layer.name}.bias", layer.outputs) if layer.bias else np.zeros(layer.outputs, np.float32)

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._read(name, shape).astype(np.float32)

    def _pack(self, names: Sequence[str], layers: Sequence[Dense], gated: bool) -> Matrix:
        arrays = [
            self._read(name, (layer.inputs, layer.outputs) if layer.transposed else (layer.outputs, layer.inputs))
            for name, layer in zip(names, layers, strict=True)
        ]
        storage = self._storage(arrays)
        outputs = layers[0].outputs if gated else sum(layer.outputs for layer in layers)
        matrix, first = Matrix(self._device, outputs, layers[0].inputs, storage, gated), 0
        for array, layer in zip(arrays, layers, strict=True):
            is_narrow = storage != Storage.float32 and array.dtype.name == storage.name
            array = array.view(np.uint16) if is_narrow else array.astype(np.float32, copy=False)
            matrix.fill(first, array.T if layer.transposed else array)
            first += layer.outputs
        return matrix

    def _storage(self, arrays: Sequence[NDArray[Any]]) -> Storage:
        if self._dtype != "auto":
            return Storage[self._dtype]
        needs = {
            self._device.narrowest_storage(array) if array.dtype == np.float32 else Storage[array.dtype.name]
            for array in arrays
        }
        return needs.pop() if len(needs) == 1 else Storage.float32

    def _read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        array = self._tensors.read(name, shape)
        if self._dtype == "auto":
            return array
        try:
            with np.errstate(over="raise", under="ignore"):
                return (
                    array
                    if array.dtype.name == self._dtype
                    else array.astype(np.float32, copy=False).astype(numpy_type(self._dtype), copy=False)
                )
        except FloatingPointError as error:
            raise LoadError(f"The tensor {name} has values too large for {self._dtype}. Use dtype 'auto'.") from error
