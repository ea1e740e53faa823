"""The layers of a quantized safetensors checkpoint. In every scheme, a weight is (code - zero) * scale."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.quantized import Bytes, CodedRows, GroupLayout, bit_fields, even_groups, pieces
from samewise.checkpoint.schemes import Scheme
from samewise.checkpoint.stores import TensorInfo, numpy_type

_FLOATS = ("float32", "bfloat16", "float16")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of eight outputs lies in their word.
_FP8_NAN = 0x7F


class LayerParts(NamedTuple):
    """The tensors of one module, by the last word of their names."""

    contents: Mapping[str, TensorInfo]
    read: Callable[[str], NDArray[Any]]

    def shape(
        self, name: str, dtypes: tuple[str, ...], wanted: tuple[int | None, ...] | None = None
    ) -> tuple[int, ...]:
        """Raises ValueError unless the tensor is as wanted. None stands for any length."""
        if not (found := self.contents.get(name)):
            raise ValueError(f"it has no {name}")
        if found.dtype not in dtypes:
            raise ValueError(f"its {name} has the type {found.dtype}")
        shape = found.shape
        fits = wanted is None or (
            len(shape) == len(wanted) and all(each in (None, own) for own, each in zip(shape, wanted, strict=True))
        )
        if 0 in shape or not fits:
            raise ValueError(f"its {name} has the shape {list(shape)}, which does not fit its other tensors")
        return shape


class QuantizedLayer(ABC):
    """Making one checks that its parts fit each other, and raises ValueError if not."""

    outputs: int
    inputs: int
    bits: int
    group_of_input: NDArray[np.int32]
    is_fp8 = False

    def __init__(self, parts: LayerParts, scheme: Scheme) -> None:
        self._parts, self._scheme = parts, scheme

    @abstractmethod
    def _codes(self, outputs: slice) -> Bytes: ...

    @abstractmethod
    def _scales_and_zeros(self, outputs: slice) -> tuple[NDArray[Any], NDArray[Any] | int]:
        """With a row for each output, and a column for each group."""

    @property
    def kind(self) -> str:
        return "FP8" if self.is_fp8 else f"{self.bits}-bit {self._scheme.name}"

    @property
    def stored_bytes(self) -> int:
        return self.outputs * (self.inputs * self.bits // 8 + 8 * (int(self.group_of_input.max()) + 1))

    @cached_property
    def layout(self) -> GroupLayout | None:
        """A float32 scale times a zero point may need more bits than an offset has."""
        scales, zeros = self._scales_and_zeros(slice(0, self.outputs))
        if scales.dtype == np.float32 and not isinstance(zeros, int):
            with np.errstate(all="ignore"):
                offsets = scales.astype(np.float64) * zeros
                if not np.array_equal(offsets, offsets.astype(np.float32), equal_nan=True):
                    return None
        if self.is_fp8:
            return GroupLayout("fp8", "floats", self.group_of_input.tobytes())
        return GroupLayout("bits8" if self.bits > 4 else "bits4", "floats", self.group_of_input.tobytes())

    def read_codes(self, outputs: slice) -> CodedRows:
        codes, (scales, zeros) = self._codes(outputs), self._scales_and_zeros(outputs)
        scales = scales.astype(np.float32)
        if self.is_fp8:  # The kernels have no NaN among the codes.
            scales[(codes & _FP8_NAN).max(axis=1) == _FP8_NAN] = np.nan
        used = int(self.group_of_input.max()) + 1
        with np.errstate(all="ignore"):
            planes = (scales, -scales * np.asarray(zeros, np.float32))
        return CodedRows(np.ascontiguousarray(codes), [np.ascontiguousarray(plane[:, :used]) for plane in planes])

    def dequantize(self) -> NDArray[np.float32]:
        weights = np.empty((self.outputs, self.inputs), np.float32)
        for outputs in pieces(self.outputs, self.inputs):
            codes, (scales, zeros) = self._codes(outputs), self._scales_and_zeros(outputs)
            values = (codes.view(numpy_type("float8_e4m3fn")) if self.is_fp8 else codes).astype(np.float32)
            values -= zeros if isinstance(zeros, int) else zeros[:, self.group_of_input]
            weights[outputs] = values * scales.astype(np.float32)[:, self.group_of_input]
        return weights

    def _block_size(self, length: int, blocks: int) -> int:
        """A size that the config names comes first, since the last block may be short."""
        fitting = [size for size in self._scheme.block_sizes if math.ceil(length / size) == blocks]
        if not fitting and length % blocks:
            raise ValueError(f"its {blocks} scales do not divide its {length} weights")
        return min(fitting, key=lambda size: length % size, default=length // blocks)

    def _read_groups(self, name: str, count: int) -> NDArray[np.int32]:
        if name not in self._parts.contents:
            return even_groups(self.inputs, self._block_size(self.inputs, count))
        self._parts.shape(name, ("I32", "I64"), (self.inputs,))
        groups = self._parts.read(name)
        if groups.min() < 0 or groups.max() >= min(count, self.inputs):
            raise ValueError(f"its {name} names a group that has no scale")
        return groups.astype(np.int32)


def _unpack(words: NDArray[Any], bits: int) -> Bytes:
    """The fields of the int32 words in each row, from the lowest."""
    return bit_fields(np.ascontiguousarray(words).view(np.uint8), bits, axis=-1).reshape(len(words), -1)


def _words(outputs: slice, bits: int) -> slice:
    return slice(outputs.start * bits // 32, math.ceil(outputs.stop * bits / 32))


class GptqLayer(QuantizedLayer):
    """Codes are packed along the inputs, and zero points along the outputs. Each layer may have its own bits."""

    def __init__(self, parts: LayerParts, scheme: Scheme) -> None:
        super().__init__(parts, scheme)
        words, self.outputs = parts.shape("qweight", ("I32",), (None, None))
        groups, _ = parts.shape("scales", _FLOATS, (None, self.outputs))
        self.bits, rest = divmod(32 * parts.shape("qzeros", ("I32",), (groups, None))[1], self.outputs)
        if rest or self.bits not in (2, 4, 8):
            raise ValueError("it does not have 2, 4 or 8 bits for each weight")
        self.inputs = words * 32 // self.bits
        self.group_of_input = self._read_groups("g_idx", groups)

    def _codes(self, outputs: slice) -> Bytes:
        return _unpack(self._parts.read("qweight")[:, outputs].T, self.bits)

    def _scales_and_zeros(self, outputs: slice) -> tuple[NDArray[Any], NDArray[Any]]:
        words = self._parts.read("qzeros")[:, _words(outputs, self.bits)].view(np.uint32)
        if self._scheme.stores_zero_minus_one:
            # To the whole word, since a zero point of 0 has borrowed from its neighbour.
            words = words + np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1))
        return self._parts.read("scales")[:, outputs].T, _unpack(words, self.bits).T


class AwqLayer(QuantizedLayer):
    """Codes and zero points are both packed along the outputs."""

    bits = 4

    def __init__(self, parts: LayerParts, scheme: Scheme) -> None:
        super().__init__(parts, scheme)
        self.inputs, words = parts.shape("qweight", ("I32",), (None, None))
        groups, self.outputs = parts.shape("scales", _FLOATS, (None, 8 * words))
        parts.shape("qzeros", ("I32",), (groups, words))
        self.group_of_input = even_groups(self.inputs, self._block_size(self.inputs, groups))

    def _codes(self, outputs: slice) -> Bytes:
        return self._by_output("qweight", outputs)

    def _scales_and_zeros(self, outputs: slice) -> tuple[NDArray[Any], NDArray[Any]]:
        return self._parts.read("scales")[:, outputs].T, self._by_output("qzeros", outputs)

    def _by_output(self, name: str, outputs: slice) -> Bytes:
        words = np.ascontiguousarray(self._parts.read(name)[:, _words(outputs, self.bits)].T)
        nibbles = [(words >> 4 * nibble).astype(np.uint8) & 15 for nibble in _AWQ_NIBBLES]
        return np.stack(nibbles, axis=1).reshape(-1, words.shape[1])


class ScaledLayer(QuantizedLayer):
    """FP8 and compressed-tensors: signed codes by output, and a scale for the tensor, an output, a group or a block."""

    def __init__(self, parts: LayerParts, scheme: Scheme) -> None:
        super().__init__(parts, scheme)
        self._is_packed = "weight_packed" in parts.contents
        if self._is_packed:
            self._read_packed_shape()
        else:
            self.bits, (self.outputs, self.inputs) = 8, parts.shape("weight", ("I8", "F8_E4M3"), (None, None))
            self.is_fp8 = parts.contents["weight"].dtype == "F8_E4M3"
        if "weight_global_scale" in parts.contents:
            raise ValueError("it has a weight_global_scale")
        # Despite its name, the first multiplies the codes as the second does.
        self._scale = "weight_scale_inv" if "weight_scale_inv" in parts.contents else "weight_scale"
        shape = parts.shape(self._scale, _FLOATS)
        rows, groups = (*shape, 1, 1)[:2]
        if math.prod(shape) > rows * groups:
            raise ValueError(f"its {self._scale} has more than two dimensions")
        self._grid, self._outputs_per_scale = (rows, groups), self._block_size(self.outputs, rows)
        self.group_of_input = self._read_groups("weight_g_idx", groups)
        self._has_zeros = "weight_zero_point" in parts.contents and not self.is_fp8
        self._packs_zeros = self._has_zeros and parts.contents["weight_zero_point"].dtype == "I32"
        if self._packs_zeros:
            parts.shape("weight_zero_point", ("I32",), (math.ceil(rows * self.bits / 32), groups))
        elif self._has_zeros:
            parts.shape("weight_zero_point", ("I8",), parts.contents[self._scale].shape)

    def _read_packed_shape(self) -> None:
        self._parts.shape("weight_shape", ("I64", "I32"), (2,))
        self.outputs, self.inputs = map(int, self._parts.read("weight_shape"))
        _, words = self._parts.shape("weight_packed", ("I32",), (self.outputs, None))
        self.bits = 4 if words == math.ceil(self.inputs / 8) else 8
        if words != math.ceil(self.inputs * self.bits / 32):
            raise ValueError("it does not have 4 or 8 bits for each weight")

    def _codes(self, outputs: slice) -> Bytes:
        if self._is_packed:
            return _unpack(self._parts.read("weight_packed")[outputs], self.bits)[:, : self.inputs]
        stored = self._parts.read("weight")[outputs].view(np.uint8)
        return stored if self.is_fp8 else stored ^ np.uint8(0x80)

    def _scales_and_zeros(self, outputs: slice) -> tuple[NDArray[Any], NDArray[Any] | int]:
        rows = np.arange(outputs.start, outputs.stop) // self._outputs_per_scale
        scales = self._parts.read(self._scale).reshape(self._grid)[rows]
        middle = 0 if self.is_fp8 else 1 << self.bits - 1
        if not self._has_zeros:
            return scales, middle
        zeros = self._parts.read("weight_zero_point")
        if self._packs_zeros:
            word, field = np.divmod(rows, 32 // self.bits)
            return scales, zeros[word] >> (field * self.bits)[:, None] & (1 << self.bits) - 1
        return scales, zeros.reshape(self._grid)[rows].astype(np.int16) + middle


def layer_type(scheme: Scheme, contents: Mapping[str, TensorInfo]) -> type[QuantizedLayer] | None:
    """None for a module that is not quantized."""
    if "qweight" in contents:
        return AwqLayer if scheme.name == "AWQ" else GptqLayer
    is_coded = "weight" in contents and contents["weight"].dtype not in (*_FLOATS, "float64")
    return ScaledLayer if is_coded or "weight_packed" in contents else None
