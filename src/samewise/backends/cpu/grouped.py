"""Which of a quantized checkpoint's layers stay packed, and their matrices."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from samewise import _native
from samewise.checkpoint.quantized import GroupLayout, QuantizedTensor, pieces
from samewise.models.ops import LinearSpec

_INTEGER_RUN = 16  # The integer kernel needs this many consecutive inputs in one group.


class Packing(NamedTuple):
    """Layers can share a matrix only if theirs are equal."""

    layout: GroupLayout
    rounds_activations: bool
    order: tuple[int, ...] = ()
    """The inputs, as the matrix has them, unless that is their own order."""


def choose_packing(
    tensor: QuantizedTensor | None, dtype: str, quantization: str | None, *, is_table: bool
) -> Packing | None:
    """None if the layer is dequantized, and then stored as any dense one is. A table is also read by its rows."""
    if not tensor or dtype not in ("auto", "float32") or quantization == "int4" or not (layout := tensor.layout):
        return None
    return _for_integers(layout, is_table) if quantization else Packing(layout, rounds_activations=False)


@lru_cache(maxsize=16)
def _for_integers(layout: GroupLayout, is_table: bool) -> Packing | None:
    """Integer sums are the same in any order, so the inputs of GPTQ's scattered groups can be brought together."""
    groups = layout.group_of_input
    order = np.argsort(groups, kind="stable")
    is_scattered, starts = bool((np.diff(groups) < 0).any()), np.flatnonzero(np.diff(groups[order])) + 1
    if layout.codes == "fp8" or (starts % _INTEGER_RUN).any() or (is_scattered and is_table):
        return None
    return Packing(layout._replace(groups=groups[order].tobytes()), True, tuple(order.tolist()) * is_scattered)


@lru_cache(maxsize=16)
def _grouping(layout: GroupLayout, rounds_activations: bool) -> _native.Grouping:
    types = _native.Codes[layout.codes], _native.Scales[layout.scales]
    return _native.Grouping(*types, layout.group_of_input.tolist(), rounds_activations)


def pack_grouped(
    device: _native.Device, packing: Packing, parts: Sequence[tuple[LinearSpec, QuantizedTensor]], *, gated: bool
) -> _native.Matrix:
    outputs = parts[0][0].outputs if gated else sum(layer.outputs for layer, _ in parts)
    matrix = _native.Matrix(device, outputs, _grouping(packing.layout, packing.rounds_activations), gated)
    first, order = 0, np.array(packing.order, np.intp)
    for layer, tensor in parts:
        for piece in pieces(layer.outputs, layer.inputs):
            codes, planes = tensor.read_codes(piece)
            matrix.fill_codes(first + piece.start, codes.take(order, axis=1) if packing.order else codes, planes)
        first += layer.outputs
    return matrix
