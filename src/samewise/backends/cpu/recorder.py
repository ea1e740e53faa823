"""Records a model's code as a native graph."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from samewise import _native
from samewise.backends.cpu.grouped import Packing
from samewise.backends.cpu.lora import Product
from samewise.backends.cpu.weights import PackedWeights, Role
from samewise.models.ops import Activation, LinearSpec, Observer, Padding, RelativeBias, Rotary


class Recorder:
    """`samewise.models.ops.Ops` that writes a native graph instead of computing. A handle is a value's number in it."""

    def __init__(
        self,
        graph: _native.Graph,
        weights: PackedWeights,
        copies: Mapping[_native.Matrix, _native.Matrix],
        *,
        is_head: bool = False,
    ) -> None:
        """The linear layers take `copies` in place of their matrices."""
        self._graph, self._weights, self._loader = graph, weights, weights.loader
        self._copies, self._role = copies, Role.VOCABULARY if is_head else Role.LAYER
        self.matrices: list[_native.Matrix] = []
        """Of the linear layers so far."""

    def embed(self, table: LinearSpec, *, scale: float = 1.0) -> int:
        slot = self._weights.lora_slots.slot_of(Product([table]))
        return self._graph.embed(self._weights.matrix([table], Role.VOCABULARY), scale, slot)

    def add_positions(self, x: int, table: LinearSpec, *, offset: int = 0, padding: Padding | None = None) -> int:
        matrix = self._weights.matrix([table], Role.POSITIONS)
        return self._graph.add_positions(x, matrix, offset, *(astuple(padding) if padding else (-1, False)))

    def add(self, x: int, y: int) -> int:
        return self._graph.add(x, y)

    def rms_norm(
        self, x: int, name: str, epsilon: float, *, scale: float = 1.0, heads: int = 1, plus: float = 0.0
    ) -> int:
        weight = self._loader.floats(f"{name}.weight", self._graph.width(x) // heads)
        return self._graph.norm(
            x, weight + np.float32(plus) if plus else weight, None, epsilon, centred=False, scale=scale
        )

    def layer_norm(self, x: int, name: str, epsilon: float) -> int:
        weight, bias = (self._loader.floats(f"{name}.{part}", self._graph.width(x)) for part in ("weight", "bias"))
        return self._graph.norm(x, weight, bias, epsilon, centred=True, scale=1.0)

    def linear(
        self,
        x: int,
        layer: LinearSpec,
        *,
        activation: Activation | None = None,
        up: LinearSpec | None = None,
        residual: int | None = None,
    ) -> int:
        if not up or self._packing(layer) == self._packing(up):
            return self._product(x, [layer, up] if up else [layer], activation, residual, gated=up is not None)
        y = self._graph.multiply(self._product(x, [layer], activation), self._product(x, [up]))
        return y if residual is None else self._graph.add(y, residual)

    def project(self, x: int, *layers: LinearSpec) -> Sequence[int]:
        """A quantized checkpoint may store them in different formats, which then get a product each."""
        runs = (list(run) for _, run in groupby(layers, self._packing))
        return [y for run in runs for y in self._slices(self._product(x, run), [layer.outputs for layer in run])]

    def split(self, x: int, parts: int) -> Sequence[int]:
        return self._slices(x, [self._graph.width(x) // parts] * parts)

    def rope_angles(self, rotary: Rotary) -> int:
        return self._graph.rope_angles(np.array(rotary.frequencies, np.float32), rotary.scale)

    def rope(self, x: int, angles: int) -> int:
        return self._graph.rope(x, angles)

    def write_cache(self, layer: int, keys: int, values: int) -> None:
        self._graph.write_cache(layer, keys, values)

    def encoder_attention(
        self, queries: int, keys: int, values: int, *, heads: int, scale: float, bias: RelativeBias | None = None
    ) -> int:
        return self._graph.encoder_attention(queries, keys, values, heads, scale, self._bias_by_distance(bias))

    def paged_attention(
        self, queries: int, layer: int, *, scale: float, bias: RelativeBias | None = None, window: int | None = None
    ) -> int:
        by_distance = self._bias_by_distance(bias)
        return self._graph.paged_attention(queries, layer, _native.Keys.own, scale, by_distance, window or 0)

    def cross_attention(self, queries: int, layer: int, *, scale: float) -> int:
        return self._graph.paged_attention(queries, layer, _native.Keys.source, scale, None, 0)

    def observe(self, x: int, observer: Observer) -> None:
        width = self._graph.width(x)
        self._graph.observe(x, lambda values: observer(np.frombuffer(values, np.float32).reshape(-1, width)))

    def _packing(self, layer: LinearSpec) -> Packing | None:
        return self._weights.packing(layer, self._role)

    def _product(
        self,
        x: int,
        layers: Sequence[LinearSpec],
        activation: Activation | None = None,
        residual: int | None = None,
        *,
        gated: bool = False,
    ) -> int:
        self.matrices.append(matrix := self._weights.matrix(layers, self._role, gated=gated))
        if order := packing.order if (packing := self._packing(layers[0])) else ():
            x = self._graph.gather(x, order)
        slot = self._weights.lora_slots.slot_of(Product(layers, gated, order))
        bias, function = self._loader.bias(layers), _native.Activation[activation or "none"]
        return self._graph.linear(x, self._copies.get(matrix, matrix), bias, function, residual, slot)

    def _slices(self, x: int, widths: list[int]) -> list[int]:
        return [self._graph.slice(x, end - width, width) for width, end in zip(widths, accumulate(widths), strict=True)]

    def _bias_by_distance(self, bias: RelativeBias | None) -> NDArray[np.float32] | None:
        return None if bias is None else self._loader.by_distance(bias)
