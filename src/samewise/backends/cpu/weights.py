"""Turns the layers that a model names into packed matrices."""

from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise._native import Device, Matrix, Storage
from samewise.backends.cpu.grouped import Packing, choose_packing, pack_grouped
from samewise.backends.cpu.lora import LoraSlots
from samewise.backends.weight_loader import WeightLoader
from samewise.errors import InputError
from samewise.models.ops import LinearSpec


class Role(Enum):
    """It decides how far quantization goes."""

    LAYER = auto()
    VOCABULARY = auto()
    """Embeddings and the output layer, which lose too much in int4."""
    EXPERT = auto()
    """As a layer, but nothing can reorder its inputs."""
    EXACT = auto()
    """Tables of positions, and routers, which are never rounded."""


class PackedWeights:
    def __init__(self, device: Device, loader: WeightLoader, quantization: str | None) -> None:
        self._device, self.loader, self._quantization = device, loader, quantization
        self.on_packed: Callable[[int], object] | None = None
        """It hears how many weights each new matrix has."""
        self.formats: set[str] = set()
        """The checkpoint's names for those of the grouped matrices."""
        # By the tensors that each holds, in order, so that a tied head shares the embedding's panels.
        self.matrices: dict[tuple[tuple[str, ...], bool], Matrix] = {}
        self.lora_slots = LoraSlots()

    def packing(self, layer: LinearSpec, role: Role) -> Packing | None:
        """None unless the layer keeps the codes that its checkpoint has."""
        tensor = self.loader.quantized(layer)
        return choose_packing(tensor, self.loader.dtype, self._quantization, is_table=role is not Role.LAYER)

    def matrix(self, layers: Sequence[LinearSpec], role: Role, *, gated: bool = False) -> Matrix:
        """One matrix with the outputs of all the layers; or, if gated, of its two halves."""
        key = self.loader.names(layers), gated
        if key not in self.matrices:
            self.matrices[key] = self._pack(layers, role, gated)
            if self.on_packed:
                self.on_packed(self.matrices[key].size)
        return self.matrices[key]

    def without(self, changed: Collection[str]) -> "PackedWeights":
        """A set that shares the matrices which hold none of these tensors."""
        for (names, _), matrix in self.matrices.items():
            if matrix.storage in (Storage.int8, Storage.int4) and len({name in changed for name in names}) > 1:
                raise InputError(
                    f"In {self._quantization}, {', '.join(names)} are rounded together. Update all of them, or none."
                )
        rest = PackedWeights(self._device, self.loader, self._quantization)
        rest.matrices = {key: matrix for key, matrix in self.matrices.items() if set(key[0]).isdisjoint(changed)}
        rest.lora_slots = self.lora_slots
        return rest

    def unpack(self, layers: Sequence[LinearSpec], index: int) -> NDArray[np.float32]:
        names, layer = self.loader.names(layers), layers[index]
        matrix = self.matrices.get((names, False)) or self.matrices[names, True]
        array = np.empty((layer.outputs, layer.inputs), np.float32)
        matrix.unpack(sum(before.outputs for before in layers[:index]), array)
        return np.ascontiguousarray(array.T) if layer.transposed else array

    def _pack(self, layers: Sequence[LinearSpec], role: Role, gated: bool) -> Matrix:
        packing, *others = {self.packing(layer, role) for layer in layers}
        if packing and not others:
            tensors = [(layer, tensor) for layer in layers if (tensor := self.loader.quantized(layer))]
            self.formats.update(tensor.kind for _, tensor in tensors)
            return pack_grouped(self._device, packing, tensors, gated=gated)
        arrays = self.loader.matrices(layers)
        storage = self._storage(arrays, role)
        outputs = layers[0].outputs if gated else sum(layer.outputs for layer in layers)
        matrix, parts = Matrix(self._device, outputs, layers[0].inputs, storage, gated), []
        for array, layer in zip(arrays, layers, strict=True):
            bits = array if array.dtype == np.float32 else array.view(np.uint16)
            parts.append((bits.T if layer.transposed else bits, Storage[array.dtype.name]))
        matrix.fill(parts)
        return matrix

    def _storage(self, arrays: Sequence[NDArray[Any]], role: Role) -> Storage:
        if self._quantization and role is not Role.EXACT:
            return Storage.int8 if role is Role.VOCABULARY else Storage[self._quantization]
        if self.loader.dtype != "auto":
            return Storage[self.loader.dtype]
        needs = {
            self._device.narrowest_storage(array) if array.dtype == np.float32 else Storage[array.dtype.name]
            for array in arrays
        }
        return needs.pop() if len(needs) == 1 else Storage.float32
