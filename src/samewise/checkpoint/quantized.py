"""A quantized tensor of any format. It means its weights dequantized in float32.

The kernels compute a weight as fma(scale, code, offset), which rounds once. Every format here gives the same bits by
its own formula: its scale and offset are products with at most 24 significant bits, so only its last step can round.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
CodeType = Literal["bits4", "bits5", "bits6", "bits8", "table4", "fp8"]
ScaleType = Literal["halves", "nested", "nested_with_minimums", "floats"]

_PIECE_WEIGHTS = 1 << 19  # With its temporary copies, a piece stays in the processor's cache.


class GroupLayout(NamedTuple):
    """One that the kernels read. csrc/kernels/grouped_formats.h describes the types."""

    codes: CodeType
    scales: ScaleType
    groups: bytes
    """An int32 for each input."""

    @property
    def group_of_input(self) -> NDArray[np.int32]:
        return np.frombuffer(self.groups, np.int32)


class CodedRows(NamedTuple):
    """Each array has a row for each output."""

    codes: Bytes
    planes: Sequence[NDArray[Any]]
    """The parts of the scales, in the order of the layout's type."""


class QuantizedTensor(Protocol):
    @property
    def kind(self) -> str:
        """What users call its format."""
        ...

    @property
    def stored_bytes(self) -> int: ...

    @property
    def layout(self) -> GroupLayout | None:
        """None if no kernel can read it packed."""
        ...

    def read_codes(self, outputs: slice) -> CodedRows:
        """Only if it has a layout."""
        ...


def pieces(outputs: int, inputs: int) -> Iterator[slice]:
    """Ranges of outputs to read at a time, in multiples of 32, which no packed word or panel straddles."""
    step = max(_PIECE_WEIGHTS // inputs // 32, 1) * 32
    return (slice(start, min(start + step, outputs)) for start in range(0, outputs, step))


def even_groups(inputs: int, size: int) -> NDArray[np.int32]:
    return np.arange(inputs, dtype=np.int32) // size


def bit_fields(packed: Bytes, bits: int, axis: int) -> Bytes:
    """The fields of each byte, from the lowest, along a new axis."""
    return np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis)
