from collections.abc import Sequence
from dataclasses import astuple
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from samewise import _native
from samewise.backends.cpu.weights import Weights
from samewise.ops import Activation, Dense, Observer, Padding, RelativeBias, Rotary


class Recorder:
    """`samewise.ops.Ops` that writes a native program instead of computing. A handle is a value's number in it."""

    def __init__(self, program: _native.Program, weights: Weights) -> None:
        self.program, self._weights, self._layers = program, weights, weights.layers

    def embed(self, table: Dense, *, scale: float = 1.0) -> int:
        return self.program.embed(self._weights.matrix([table]), scale)

    def add_positions(self, x: int, table: Dense, *, offset: int = 0, padding: Padding | None = None) -> int:
        matrix = self._weights.matrix([table], exact=True)
        return self.program.add_positions(x, matrix, offset, *(astuple(padding) if padding else (-1, False)))

    def add(self, x: int, y: int) -> int:
        return self.program.add(x, y)

    def rms_norm(
        self, x: int, name: str, epsilon: float, *, scale: float = 1.0, heads: int = 1, plus: float = 0.0
    ) -> int:
        weight = self._layers.floats(f"{name}.weight", self.program.width(x) // heads)
        return self.program.norm(
            x, weight + np.float32(plus) if plus else weight, None, epsilon, centred=False, scale=scale
        )

    def layer_norm(self, x: int, name: str, epsilon: float) -> int:
        weight, bias = (self._layers.floats(f"{name}.{part}", self.program.width(x)) for part in ("weight", "bias"))
        return self.program.norm(x, weight, bias, epsilon, centred=True, scale=1.0)

    def linear(
        self,
        x: int,
        layer: Dense,
        *,
        activation: Activation | None = None,
        times: Dense | None = None,
        residual: int | None = None,
    ) -> int:
        layers = [layer, times] if times else [layer]
        matrix = self._weights.matrix(layers, gated=times is not None)
        return self.program.linear(
            x, matrix, self._layers.bias(layers), _native.Activation[activation or "none"], residual
        )

    def project(self, x: int, *layers: Dense) -> Sequence[int]:
        y = self.program.linear(
            x, self._weights.matrix(layers), self._layers.bias(layers), _native.Activation.none, None
        )
        return self._slices(y, [layer.outputs for layer in layers])

    def split(self, x: int, parts: int) -> Sequence[int]:
        return self._slices(x, [self.program.width(x) // parts] * parts)

    def angles(self, rotary: Rotary) -> int:
        return self.program.angles(np.array(rotary.frequencies, np.float32), rotary.scale)

    def rope(self, x: int, angles: int) -> int:
        return self.program.rotate(x, angles)

    def write_cache(self, layer: int, keys: int, values: int) -> None:
        self.program.write_cache(layer, keys, values)

    def encoder_attention(
        self, queries: int, keys: int, values: int, *, heads: int, scale: float, bias: RelativeBias | None = None
    ) -> int:
        return self.program.attend_within(queries, keys, values, heads, scale, self._bias_by_distance(bias))

    def paged_attention(
        self, queries: int, layer: int, *, scale: float, bias: RelativeBias | None = None, window: int | None = None
    ) -> int:
        by_distance = self._bias_by_distance(bias)
        return self.program.attend_cache(queries, layer, _native.Keys.own, scale, by_distance, window or 0)

    def cross_attention(self, queries: int, layer: int, *, scale: float) -> int:
        return self.program.attend_cache(queries, layer, _native.Keys.source, scale, None, 0)

    def observe(self, x: int, observer: Observer) -> None:
        width = self.program.width(x)
        self.program.observe(x, lambda values: observer(np.frombuffer(values, np.float32).reshape(-1, width)))

    def _slices(self, x: int, widths: list[int]) -> list[int]:
        return [
            self.program.slice(x, end - width, width) for width, end in zip(widths, accumulate(widths), strict=True)
        ]

    def _bias_by_distance(self, bias: RelativeBias | None) -> NDArray[np.float32] | None:
        return None if bias is None else self._layers.by_distance(bias)
