"""A model's operations on tensors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from samewise._native import PAGE_TOKENS
from samewise.backends.torch import global_attention
from samewise.backends.torch.attention_reads import AttentionReads
from samewise.backends.torch.delta_net import DeltaInputs, run_delta_net
from samewise.backends.torch.forward_batch import DecoderBatch, EncoderBatch
from samewise.backends.torch.page_pool import TorchPages
from samewise.backends.torch.segments import Segments
from samewise.backends.torch.sums import tree_sum
from samewise.backends.torch.weights import TorchWeights
from samewise.backends.torch_support import TorchLora
from samewise.backends.torch_transfers import upload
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

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}


class TorchOps:
    """`samewise.models.ops.Ops` for one pass.

    Every value is float32, and is rounded to the pool's type only as it enters a product or the cache. So neither the
    residual stream nor what is added to it can overflow.
    """

    def __init__(
        self,
        weights: TorchWeights,
        kernels: ModuleType,
        pool: TorchPages,
        batch: EncoderBatch | DecoderBatch,
        rows: Sequence[int] | None = None,
        reads: AttentionReads | None = None,
    ) -> None:
        """`rows` are those of the batch that the values hold, if they do not hold all."""
        self._weights, self._kernels, self._pool, self._batch = weights, kernels, pool, batch
        self._reads = reads
        by_lora = defaultdict[TorchLora, list[int]](list)
        for index, lora in enumerate(batch.loras if rows is None else [batch.loras[row] for row in rows]):
            if lora:
                by_lora[lora].append(index)
        self._lora_rows = [(lora, upload(indices, batch.device)) for lora, indices in by_lora.items()]

    def embed(self, table: LinearSpec, *, scale: float = 1.0, blanks: Blanks | None = None) -> Tensor:
        tokens = self._batch.tokens
        if blanks:
            for token in blanks.tokens:
                tokens = tokens.masked_fill(tokens == token, blanks.read_as)
        x = self._weights.matrix((table,))[tokens].float()
        self._add_adapters(x, table, lambda down, rows: down.T[tokens[rows]])
        return x * scale

    def features(self, width: int) -> Tensor:
        return self._encoder_batch.features

    def stack_taps(self, *taps: tuple[Tensor, int]) -> Tensor:
        def shifted(source: Tensor, distance: int) -> Tensor:
            reach = abs(distance)
            return functional.pad(source, (0, 0, reach, reach))[reach + distance :][: len(source)]

        columns = [torch.cat([shifted(source, distance) for source in self._by_source(x)]) for x, distance in taps]
        return torch.stack(columns, 2).flatten(1)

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

    def scale(self, x: Tensor, by: float | TensorSpec) -> Tensor:
        return x * (self._weights.tensor(by) if isinstance(by, TensorSpec) else by)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return x * _ACTIVATIONS[activation](gates)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def rms_norm(
        self, x: Tensor, name: str | None, epsilon: float, *, scale: float = 1.0, heads: int = 1, plus: float = 0.0
    ) -> Tensor:
        width = x.shape[1] // heads
        weight = self._weights.vector(f"{name}.weight", width) if name else None
        weight = weight + plus if plus and weight is not None else weight
        y = self._kernels.norm(x.reshape(-1, width), weight, None, epsilon, centred=False).view(x.shape)
        return y if scale == 1 else y * scale

    def layer_norm(self, x: Tensor, name: str, epsilon: float) -> Tensor:
        weight, bias = (self._weights.vector(f"{name}.{part}", x.shape[1]) for part in ("weight", "bias"))
        return self._kernels.norm(x, weight, bias, epsilon, centred=True)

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
            self._add_adapters(part, layer, lambda down, rows: self._kernels.matmul(x[rows], down))
        return parts

    def experts(self, x: Tensor, router_logits: Tensor, experts: ExpertsSpec) -> Tensor:
        """The rows are sorted by expert on the device, so the host need not wait to learn their choices."""
        logits, chosen = router_logits.sort(dim=1, descending=True, stable=True)
        weights, top_k = (logits - logits[:, :1]).exp(), experts.top_k
        shares = weights[:, :top_k] / tree_sum(weights[:, :top_k] if experts.normalizes else weights)[:, None]
        by_expert, order = chosen[:, :top_k].flatten().sort(stable=True)
        bounds = torch.searchsorted(by_expert, torch.arange(experts.count + 1, device=x.device))
        (widening, down), dtype = self._weights.experts(experts), self._pool.dtype
        gates, h = self._kernels.grouped_matmul(x.to(dtype)[order // top_k], widening, bounds, len(x)).chunk(2, 1)
        h = self._kernels.grouped_matmul(self.gate(h, gates, experts.activation).to(dtype), down, bounds, len(x))
        by_row = torch.empty_like(h).index_copy_(0, order, h).unflatten(0, (-1, top_k))
        return tree_sum(by_row * shares[..., None], 1)

    def split(self, x: Tensor, widths: Sequence[int], *, heads: int = 1) -> Sequence[Tensor]:
        return [part.flatten(1) for part in x.unflatten(1, (heads, -1)).split(list(widths), 2)]

    def rope_angles(self, rotary: Rotary) -> Tensor:
        constant, positions = self._weights.constant, self._batch.positions[:, None]
        frequencies = constant(rotary.frequencies)
        if rotary.long_frequencies != rotary.frequencies:
            frequencies = torch.where(self._batch.are_long[:, None] > 0, constant(rotary.long_frequencies), frequencies)
        angles, periods = positions.float() * frequencies, positions // rotary.period
        scales = constant(rotary.scales)[periods.clamp(max=len(rotary.scales) - 1)]
        return torch.cat([angles.cos(), angles.sin()], 1) * scales

    def rope(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        (cos, sin), half = angles[:, None].chunk(2, 2), angles.shape[1] // 2
        a, b, rest = x.unflatten(1, (-1, head_dim)).split([half, half, head_dim - 2 * half], 2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2).flatten(1)

    def write_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        _write(self._pool.layers[layer], self._batch.slots[self._group_of(layer)], keys, values)

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        heads: int,
        scale: float,
        bias: RelativeBias | None = None,
        cap: float | None = None,
        window: int | None = None,
        global_keys: BlockKeys[Tensor] | None = None,
    ) -> Tensor:
        if far := global_keys:
            assert bias and window and not cap  # noqa: PT018
            near_bias, far_bias = map(self._weights.by_distance, (bias, far.bias))
            parts = (queries * scale, keys, values, far.keys, far.values)
            sources = zip(*(self._by_source(part.unflatten(1, (heads, -1))) for part in parts), strict=True)
            outputs = [
                global_attention.attend_near_and_far(q, (k, v, near_bias), (far_k, far_v, far_bias), window, far.block)
                for q, k, v, far_k, far_v in sources
            ]
            return torch.cat(outputs).flatten(1)
        (segments, slots, count), head_dim = self._encoder_batch.within, queries.shape[1] // heads
        pages = self._pool.data.new_empty((count, 2, PAGE_TOKENS, keys.shape[1] // head_dim, head_dim))
        _write(pages, slots, keys, values)
        return self._attend(queries, pages, segments, scale, bias, cap, causal=False, window=window or 0)

    def block_sums(self, x: Tensor, block: int) -> Tensor:
        return torch.cat([global_attention.block_sums(source, block) for source in self._by_source(x)])

    def paged_attention(
        self, queries: Tensor, layer: int, *, scale: float, bias: RelativeBias | None = None, cap: float | None = None
    ) -> Tensor:
        group = self._group_of(layer)
        segments, window = self._decoder_batch.own_by_group[group], self._pool.layout.groups.windows[group]
        return self._attend(queries, self._pool.layers[layer], segments, scale, bias, cap, causal=True, window=window)

    def cross_attention(self, queries: Tensor, layer: int, *, scale: float, cap: float | None = None) -> Tensor:
        segments = self._decoder_batch.source_by_group[self._group_of(layer)]
        if self._reads:
            self._reads.read(layer, queries, self._pool.layers[layer], segments, scale)
        return self._attend(queries, self._pool.layers[layer], segments, scale, None, cap, causal=False)

    def delta_net(self, mixed: Tensor, strengths: Tensor, steps: Tensor, layer: int, spec: DeltaSpec) -> Tensor:
        convolution, step_bias, log_rate = map(self._weights.tensor, (spec.convolution, spec.step_bias, spec.log_rate))
        decay = torch.exp(-log_rate.exp() * functional.softplus(steps + step_bias))
        given = DeltaInputs(mixed, convolution[:, 0].T, _ACTIVATIONS[spec.activation], strengths.sigmoid(), decay)
        out = mixed.new_empty((*steps.shape, self._pool.layout.dims.delta.value_dim))
        for spans in self._decoder_batch.state_spans:
            run_delta_net(self._pool, layer, spans, given, out)
        return out.flatten(1)

    def observe(self, x: Tensor, observer: Observer) -> None:
        observer(x.cpu().numpy().copy())

    @property
    def _encoder_batch(self) -> EncoderBatch:
        assert isinstance(self._batch, EncoderBatch)
        return self._batch

    @property
    def _decoder_batch(self) -> DecoderBatch:
        assert isinstance(self._batch, DecoderBatch)
        return self._batch

    def _group_of(self, layer: int) -> int:
        return self._pool.layout.groups.of_layer[layer]

    def _by_source(self, x: Tensor) -> Sequence[Tensor]:
        return list(x.split([segment.rows for segment in self._batch.own]))

    def _add_adapters(self, y: Tensor, layer: LinearSpec, project_down: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`project_down` takes an adapter's down matrix and its rows."""
        for lora, rows in self._lora_rows:
            if pair := lora.layers.get(layer.name):
                down, up = pair
                y[rows] += self._kernels.matmul(project_down(down, rows), up)

    def _attend(
        self,
        queries: Tensor,
        pages: Tensor,
        segments: Segments,
        scale: float,
        bias: RelativeBias | None,
        cap: float | None,
        *,
        causal: bool,
        window: int = 0,
    ) -> Tensor:
        by_head = queries.to(pages.dtype).unflatten(1, (-1, pages.shape[-1]))
        table = self._weights.by_distance(bias) if bias else None
        return self._kernels.attention(by_head, pages, segments, scale, table, causal, window, cap).flatten(1)


def _write(pages: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    numbers, offsets = slots.unbind(1)
    pages[numbers, :, offsets] = torch.stack([keys, values], 1).to(pages.dtype).unflatten(2, pages.shape[3:])
