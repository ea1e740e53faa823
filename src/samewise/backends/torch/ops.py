"""A model's operations on tensors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from samewise._native import PAGE_TOKENS
from samewise.backends.torch.forward_batch import ForwardBatch, Segments
from samewise.backends.torch.weights import TorchWeights
from samewise.backends.torch_support import TorchLora, low_rank_lookup, low_rank_product
from samewise.models.ops import Activation, LinearSpec, Observer, Padding, RelativeBias, Rotary

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class TorchOps:
    """`samewise.models.ops.Ops` for one pass. `pool` is [pages, layers, keys or values, 16, key heads, head_dim].

    Every value is float32, and is rounded to the pool's type only as it enters a product or the cache. So neither the
    residual stream nor what is added to it can overflow.
    """

    def __init__(
        self,
        weights: TorchWeights,
        kernels: ModuleType,
        pool: Tensor,
        batch: ForwardBatch,
        rows: Sequence[int] | None = None,
    ) -> None:
        """`rows` are those of the batch that the values hold, if they do not hold all."""
        self._weights, self._kernels, self._pool, self._batch = weights, kernels, pool, batch
        by_lora = defaultdict[TorchLora, list[int]](list)
        for index, lora in enumerate(batch.loras if rows is None else [batch.loras[row] for row in rows]):
            if lora:
                by_lora[lora].append(index)
        self._lora_rows = [(lora, batch.own.tensor(indices)) for lora, indices in by_lora.items()]

    def embed(self, table: LinearSpec, *, scale: float = 1.0) -> Tensor:
        x = self._weights.matrix((table,))[self._batch.tokens].float()
        self._add_adapters(x, table, low_rank_lookup, self._batch.tokens)
        return x * scale

    def add_positions(self, x: Tensor, table: LinearSpec, *, offset: int = 0, padding: Padding | None = None) -> Tensor:
        ids = self._batch.positions + offset
        if padding:
            pads = self._batch.tokens == padding.token
            before = pads.cumsum(0) - pads.long()
            if padding.is_skipped:
                ids = ids - before + before[torch.arange(len(ids), device=ids.device) - self._batch.positions]
            ids = ids.masked_fill(pads, padding.token)
        return x + self._weights.matrix((table,))[ids]

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def rms_norm(
        self, x: Tensor, name: str, epsilon: float, *, scale: float = 1.0, heads: int = 1, plus: float = 0.0
    ) -> Tensor:
        weight = self._weights.vector(f"{name}.weight", x.shape[1] // heads)
        y = functional.rms_norm(
            x.unflatten(1, (heads, -1)), weight.shape, weight + plus if plus else weight, epsilon
        ).flatten(1)
        return y if scale == 1 else y * scale

    def layer_norm(self, x: Tensor, name: str, epsilon: float) -> Tensor:
        weight, bias = (self._weights.vector(f"{name}.{part}", x.shape[1]) for part in ("weight", "bias"))
        return functional.layer_norm(x, x.shape[1:], weight, bias, epsilon)

    def linear(
        self,
        x: Tensor,
        layer: LinearSpec,
        *,
        activation: Activation | None = None,
        up: LinearSpec | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y, *factor = self.project(x, layer, *([up] if up else []))
        if activation:
            y = _ACTIVATIONS[activation](y)
        if factor:
            y = y * factor[0]
        return y if residual is None else y + residual

    def project(self, x: Tensor, *layers: LinearSpec) -> Sequence[Tensor]:
        y = self._kernels.matmul(x.to(self._pool.dtype), self._weights.matrix(layers))
        if (bias := self._weights.bias(layers)) is not None:
            y += bias
        parts = list(y.split([layer.outputs for layer in layers], 1))
        for part, layer in zip(parts, layers, strict=True):
            self._add_adapters(part, layer, low_rank_product, x)
        return parts

    def split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        return list(x.chunk(parts, 1))

    def rope_angles(self, rotary: Rotary) -> Tensor:
        angles = self._batch.positions[:, None].float() * self._weights.frequencies(rotary)
        return torch.cat([angles.cos(), angles.sin()], 1) * rotary.scale

    def rope(self, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles[:, None].chunk(2, 2)
        a, b = x.unflatten(1, (-1, angles.shape[1])).chunk(2, 2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], 2).flatten(1)

    def write_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        _write(self._pool[:, layer], self._batch.own, keys, values)

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        heads: int,
        scale: float,
        bias: RelativeBias | None = None,
    ) -> Tensor:
        segments, count = self._batch.within
        pages = self._pool.new_empty((count, 2, PAGE_TOKENS, heads, keys.shape[1] // heads))
        _write(pages, segments, keys, values)
        return self._attend(queries, pages, segments, scale, bias, causal=False)

    def paged_attention(
        self, queries: Tensor, layer: int, *, scale: float, bias: RelativeBias | None = None, window: int | None = None
    ) -> Tensor:
        return self._attend(
            queries, self._pool[:, layer], self._batch.own, scale, bias, causal=True, window=window or 0
        )

    def cross_attention(self, queries: Tensor, layer: int, *, scale: float) -> Tensor:
        return self._attend(queries, self._pool[:, layer], self._batch.source, scale, None, causal=False)

    def observe(self, x: Tensor, observer: Observer) -> None:
        observer(x.cpu().numpy().copy())

    def _add_adapters(
        self, y: Tensor, layer: LinearSpec, change: Callable[[Tensor, tuple[Tensor, Tensor]], Tensor], x: Tensor
    ) -> None:
        for lora, rows in self._lora_rows:
            if pair := lora.layers.get(layer.name):
                y[rows] += change(x[rows], pair)

    def _attend(
        self,
        queries: Tensor,
        pages: Tensor,
        segments: Segments,
        scale: float,
        bias: RelativeBias | None,
        *,
        causal: bool,
        window: int = 0,
    ) -> Tensor:
        by_head = queries.to(pages.dtype).unflatten(1, (-1, pages.shape[-1]))
        table = self._weights.by_distance(bias) if bias else None
        return self._kernels.attention(by_head, pages, segments, scale, table, causal, window).flatten(1)


def _write(pages: Tensor, segments: Segments, keys: Tensor, values: Tensor) -> None:
    numbers, offsets = segments.slots
    pages[numbers, :, offsets] = torch.stack([keys, values], 1).to(pages.dtype).unflatten(2, pages.shape[3:])
