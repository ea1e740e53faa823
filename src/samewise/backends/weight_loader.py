"""Reads the layers that a model names from its checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.backends.weight_schema import Arrays, WeightSchema
from samewise.checkpoint.quantized import QuantizedTensor
from samewise.checkpoint.stores import numpy_type
from samewise.checkpoint.tensors import TensorReader
from samewise.errors import LoadError
from samewise.models.ops import LinearSpec, RelativeBias, TensorSpec

ReadBack = Callable[[Sequence[LinearSpec], int], NDArray[Any]]
"""Gives back one part of a matrix that a runner holds, as it was stored."""


def too_large(name: str, dtype: str) -> LoadError:
    return LoadError(f"The tensor {name} has values too large for {dtype}. Use dtype 'auto'.")


class WeightLoader:
    """`dtype` is the type that every weight is rounded to, or "auto" to keep the file's."""

    def __init__(self, tensors: TensorReader, dtype: str) -> None:
        self._tensors, self.dtype = tensors, dtype
        self.schema = WeightSchema(tensors.prefix, unused=set(tensors))
        self._names: dict[LinearSpec, str] = {}
        self._vectors: dict[str, NDArray[np.float32]] = {}
        self._changes: Arrays = {}
        self._read_back: ReadBack | None = None

    @contextmanager
    def updating(self, changes: Arrays, read_back: ReadBack) -> Iterator[None]:
        """Within it, reads get the changes, or else what the runner holds. The checkpoint is never read again."""
        before = self._vectors.copy()
        self._changes, self._read_back = changes, read_back
        try:
            self._vectors |= {name: self._read(name).astype(np.float32) for name in changes.keys() & before.keys()}
            yield
        except BaseException:
            self._vectors = before
            raise
        finally:
            self._changes, self._read_back = {}, None

    def names(self, layers: Sequence[LinearSpec]) -> tuple[str, ...]:
        """Of the tensors that hold their weights. Tied layers get the same name."""
        return tuple(self._names.get(layer) or self._register(layer) for layer in layers)

    def matrices(self, layers: Sequence[LinearSpec]) -> list[NDArray[Any]]:
        """As stored, so transposed where the layer says so. A convolution's taps join its channels."""
        return [self._matrix(layers, index, name) for index, name in enumerate(self.names(layers))]

    def quantized(self, layer: LinearSpec) -> QuantizedTensor | None:
        """Its packed form, if the checkpoint has one that the adapter leaves as it is."""
        [name] = self.names([layer])
        return self._tensors.quantized(name, self.schema.shapes[name])

    def stored_kind(self, layer: LinearSpec) -> str | None:
        return self._tensors.stored_kind(*self.names([layer]))

    def bias(self, layers: Sequence[LinearSpec]) -> NDArray[np.float32] | None:
        biases = np.concatenate([self._bias(layer) for layer in layers])
        return biases if (biases != 0).any() else None  # On floats, `any` warns of a signalling NaN.

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        if name not in self._vectors:
            self.schema.shapes[name] = shape
            array = self._tensors.read(self._tensors.find([name]), shape)
            self._vectors[name] = self._rounded(name, array).astype(np.float32)
        return self._vectors[name]

    def tensor(self, spec: TensorSpec) -> NDArray[np.float32]:
        if not spec.is_trained:
            self.schema.buffers.add(spec.name)
        return self.floats(spec.name, *spec.shape)

    def by_distance(self, bias: RelativeBias) -> NDArray[np.float32]:
        """For each head, a value for each (key - query) from -reach to reach."""
        table = self.floats(f"{bias.name}.weight", bias.buckets, bias.heads)
        return np.ascontiguousarray(table[list(bias.bucket_by_distance)].T)

    def _matrix(self, layers: Sequence[LinearSpec], index: int, name: str) -> NDArray[Any]:
        if name not in self._changes and name not in self._tensors and (formula := layers[index].formula):
            return self._rounded(name, formula())
        if self._read_back and name not in self._changes:
            return self._read_back(layers, index)
        array = self._read(name, transposed=layers[index].transposed)
        return array.reshape(len(array), -1) if layers[index].taps else array

    def _register(self, layer: LinearSpec) -> str:
        own, *tied = (f"{name}.weight" for name in (layer.name, *layer.tied))
        self._names[layer] = name = self._tensors.find([own, *tied])
        schema = self.schema
        schema.shapes[name] = layer.stored_shape
        schema.aliases[own] = name
        if layer.formula and name not in self._tensors:
            schema.buffers.add(name)
        for other in tied:
            if other not in self._tensors or self._tensors.find([other, name], adapted=False) == name:
                schema.aliases.setdefault(other, name)
        return name

    def _bias(self, layer: LinearSpec) -> NDArray[np.float32]:
        bias, own = np.zeros(layer.outputs, np.float32), f"{layer.name}.bias"
        if layer.bias:
            bias = self.floats(own, layer.outputs)
        elif self._tensors.is_patched(own):
            self.schema.buffers.add(own)
            bias = self.floats(own, layer.outputs)
        if name := layer.optional_bias:
            self.schema.buffers.add(name)
            if name not in self._tensors:
                self.schema.shapes[name] = (1, layer.outputs)
                self._vectors.setdefault(name, np.zeros((1, layer.outputs), np.float32))
            bias = bias + self.floats(name, 1, layer.outputs).ravel()
        return bias

    def _read(self, name: str, *, transposed: bool = False) -> NDArray[Any]:
        if self._read_back:
            return self._rounded(name, self._changes[name])
        return self._rounded(name, self._tensors.read(name, self.schema.shapes[name], transposed=transposed))

    def _rounded(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if self.dtype in ("auto", array.dtype.name):
            return array
        try:
            with np.errstate(over="raise", under="ignore"):
                return array.astype(np.float32, copy=False).astype(numpy_type(self.dtype), copy=False)
        except FloatingPointError as error:
            raise too_large(name, self.dtype) from error
