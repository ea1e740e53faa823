"""Records a model's code as a native graph."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from itertools import accumulate, groupby

import numpy as np

from samewise import _native
from samewise.backends.cpu.grouped import Packing
from samewise.backends.cpu.lora import Product
from samewise.backends.cpu.weights import PackedWeights, Role
from samewise.models.ops import (
    Activation,
    Blanks,
    BlockKeys,
    DeltaSpec,
    ExpertsSpec,
    LinearSpec,
    Observer,
    Padding,
    RelativeBias,
    Rotary,
    TensorSpec,
)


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
        """Of the linear layers so far, if they may be rounded."""

    def embed(self, table: LinearSpec, *, scale: float = 1.0, blanks: Blanks | None = None) -> int:
        slot = self._weights.lora_slots.slot_of(Product([table]))
        return self._graph.embed(self._weights.matrix([table], Role.VOCABULARY), scale, slot, *blanks or ())

    def features(self, width: int) -> int:
        return self._graph.input(width)

    def stack_taps(self, *taps: tuple[int, int]) -> int:
        return self._graph.stack_taps(taps)

    def add_positions(self, x: int, table: LinearSpec, *, offset: int = 0, padding: Padding | None = None) -> int:
        matrix = self._weights.matrix([table], Role.EXACT)
        return self._graph.add_positions(x, matrix, offset, *(astuple(padding) if padding else (-1, False)))

    def add(self, x: int, y: int) -> int:
        return self._graph.add(x, y)

    def scale(self, x: int, by: float | TensorSpec) -> int:
        return self._graph.scale(x, self._loader.tensor(by).item() if isinstance(by, TensorSpec) else by)

    def gate(self, x: int, gates: int, activation: Activation) -> int:
        return self._graph.gate(x, gates, _native.Activation[activation])

    def soft_cap(self, x: int, cap: float) -> int:
        return self._graph.soft_cap(x, cap)

    def rms_norm(
        self, x: int, name: str | None, epsilon: float, *, scale: float = 1.0, heads: int = 1, plus: float = 0.0
    ) -> int:
        width = self._graph.width(x) // heads
        weight = self._loader.floats(f"{name}.weight", width) if name else np.ones(width, np.float32)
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
        y = self._graph.gate(
            self._product(x, [up]), self._product(x, [layer]), _native.Activation[activation or "none"]
        )
        return y if residual is None else self._graph.add(y, residual)

    def project(self, x: int, *layers: LinearSpec) -> Sequence[int]:
        """A quantized checkpoint may store them in different formats, which then get a product each."""
        runs = (list(run) for _, run in groupby(layers, self._packing))
        return [y for run in runs for y in self._slices(self._product(x, run), [layer.outputs for layer in run])]

    def experts(self, x: int, router_logits: int, experts: ExpertsSpec) -> int:
        pairs = [
            (self._matrix([gate, up], Role.EXPERT, gated=True), self._matrix([down], Role.EXPERT))
            for gate, up, down in map(experts.layers, range(experts.count))
        ]
        block = _native.Experts(pairs, _native.Activation[experts.activation], experts.top_k, experts.normalizes)
        return self._graph.experts(x, router_logits, block)

    def split(self, x: int, widths: Sequence[int], *, heads: int = 1) -> Sequence[int]:
        if heads > 1:
            parts = np.split(np.arange(heads * sum(widths)).reshape(heads, -1), np.cumsum(widths), axis=1)
            x = self._graph.gather(x, np.concatenate(parts, axis=None).tolist())
        return self._slices(x, [heads * width for width in widths])

    def rope_angles(self, rotary: Rotary) -> int:
        short, long, scales = (np.array(each, np.float32) for each in astuple(rotary)[:3])
        return self._graph.rope_angles(short, long, scales, rotary.period)

    def rope(self, x: int, angles: int, head_dim: int) -> int:
        return self._graph.rope(x, angles, head_dim)

    def write_cache(self, layer: int, keys: int, values: int) -> None:
        self._graph.write_cache(layer, keys, values)

    def encoder_attention(
        self,
        queries: int,
        keys: int,
        values: int,
        *,
        heads: int,
        scale: float,
        bias: RelativeBias | None = None,
        cap: float | None = None,
        window: int | None = None,
        global_keys: BlockKeys[int] | None = None,
    ) -> int:
        far, scoring = None, self._scoring(scale, cap, bias)
        if given := global_keys:
            far = _native.GlobalKeys(given.keys, given.values, given.block, self._loader.by_distance(given.bias))
        return self._graph.encoder_attention(queries, keys, values, heads, scoring, window or 0, far)

    def block_sums(self, x: int, block: int) -> int:
        return self._graph.block_sums(x, block)

    def paged_attention(
        self, queries: int, layer: int, *, scale: float, bias: RelativeBias | None = None, cap: float | None = None
    ) -> int:
        return self._graph.paged_attention(queries, layer, _native.Keys.own, self._scoring(scale, cap, bias))

    def cross_attention(self, queries: int, layer: int, *, scale: float, cap: float | None = None) -> int:
        return self._graph.paged_attention(queries, layer, _native.Keys.source, self._scoring(scale, cap, None))

    def delta_net(self, mixed: int, strengths: int, steps: int, layer: int, spec: DeltaSpec) -> int:
        convolution, step_bias, log_rate = map(self._loader.tensor, (spec.convolution, spec.step_bias, spec.log_rate))
        by_tap, activation = np.ascontiguousarray(convolution.T), _native.Activation[spec.activation]
        return self._graph.delta_net(mixed, strengths, steps, layer, by_tap, step_bias, log_rate, activation)

    def observe(self, x: int, observer: Observer) -> None:
        width = self._graph.width(x)
        self._graph.observe(x, lambda values: observer(np.frombuffer(values, np.float32).reshape(-1, width)))

    def _packing(self, layer: LinearSpec) -> Packing | None:
        return self._weights.packing(layer, self._role_of(layer))

    def _role_of(self, layer: LinearSpec) -> Role:
        return Role.EXACT if layer.is_exact else self._role

    def _matrix(self, layers: Sequence[LinearSpec], role: Role, *, gated: bool = False) -> _native.Matrix:
        matrix = self._weights.matrix(layers, role, gated=gated)
        if role is not Role.EXACT:
            self.matrices.append(matrix)
        return self._copies.get(matrix, matrix)

    def _product(
        self,
        x: int,
        layers: Sequence[LinearSpec],
        activation: Activation | None = None,
        residual: int | None = None,
        *,
        gated: bool = False,
    ) -> int:
        matrix = self._matrix(layers, self._role_of(layers[0]), gated=gated)
        if order := packing.order if (packing := self._packing(layers[0])) else ():
            x = self._graph.gather(x, order)
        slot = self._weights.lora_slots.slot_of(Product(layers, gated, order))
        bias, function = self._loader.bias(layers), _native.Activation[activation or "none"]
        return self._graph.linear(x, matrix, bias, function, residual, slot)

    def _slices(self, x: int, widths: list[int]) -> list[int]:
        return [self._graph.slice(x, end - width, width) for width, end in zip(widths, accumulate(widths), strict=True)]

    def _scoring(self, scale: float, cap: float | None, bias: RelativeBias | None) -> _native.Scoring:
        return _native.Scoring(scale, cap or 0.0, self._loader.by_distance(bias) if bias else None)
