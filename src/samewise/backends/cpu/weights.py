"""Turns the layers that a model names into packed matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise._native import Device, Matrix, Storage
from samewise.backends.layers import Layers
from samewise.ops import Dense


class Weights:
    def __init__(self, device: Device, layers: Layers) -> None:
        self._device, self.layers = device, layers
        # By the tensors that each holds, in order, so that a tied head shares the embedding's panels.
        self.matrices: dict[tuple[tuple[str, ...], bool], Matrix] = {}

    def matrix(self, layers: Sequence[Dense], *, gated: bool = False) -> Matrix:
        """One matrix with the outputs of all the layers; or, if gated, of its two halves."""
        key = self.layers.names(layers), gated
        if key not in self.matrices:
            self.matrices[key] = self._pack(layers, gated)
        return self.matrices[key]

    def _pack(self, layers: Sequence[Dense], gated: bool) -> Matrix:
        arrays = self.layers.matrices(layers)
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
        if self.layers.dtype != "auto":
            return Storage[self.layers.dtype]
        needs = {
            self._device.narrowest_storage(array) if array.dtype == np.float32 else Storage[array.dtype.name]
            for array in arrays
        }
        return needs.pop() if len(needs) == 1 else Storage.float32
