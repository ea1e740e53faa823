"""A gated delta net on tensors, token by token as in csrc/kernels/delta_net.h."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from samewise.backends.torch.forward_batch import StateSpans
from samewise.backends.torch.page_pool import TorchPages
from samewise.backends.torch.sums import tree_sum


class DeltaInputs(NamedTuple):
    mixed: Tensor
    """[rows, channels], as is the convolution for its taps."""
    convolution: Tensor
    activation: Callable[[Tensor], Tensor]
    beta: Tensor
    decay: Tensor


def run_delta_net(pages: TorchPages, layer: int, spans: StateSpans, given: DeltaInputs, out: Tensor) -> None:
    """`out` is [rows, heads, value_dim]."""
    layout, shape = pages.layout, pages.layout.dims.delta
    widths, count = [shape.key_dim, shape.key_dim, shape.value_dim], spans.rows.shape[1]

    def by_head(x: Tensor) -> Tensor:
        heads = (shape.key_heads, shape.key_heads, shape.value_heads)
        parts = x.split([each * width for each, width in zip(heads, widths, strict=True)], -1)
        own = (part.unflatten(-1, (each, -1)) for part, each in zip(parts, heads, strict=True))
        return torch.cat([part.repeat_interleave(shape.value_heads // part.shape[-2], -2) for part in own], -1)

    numbers = layer * shape.value_heads + torch.arange(shape.value_heads, device=out.device)
    places, slots = spans.states[..., numbers // layout.heads_per_page], numbers % layout.heads_per_page
    before = pages.state_heads[places[:, 0], slots] if spans.reads else None
    before = out.new_zeros((len(places), shape.value_heads, layout.head_floats)) if before is None else before
    history = before[..., : layout.input_floats].unflatten(2, (shape.taps - 1, sum(widths)))
    state = before[..., layout.input_floats :].unflatten(2, (shape.key_dim, -1))

    inputs = torch.cat([history, by_head(given.mixed[spans.rows]).transpose(1, 2)], 2)  # [spans, heads, time, width]
    taps = by_head(given.convolution)
    convolved = reduce(add, (inputs[:, :, tap : tap + count] * taps[tap, :, None] for tap in range(shape.taps)))
    q, k, v = given.activation(convolved).split(widths, -1)
    q, k = (x * torch.rsqrt(tree_sum(x * x)[..., None] + 1e-6) for x in (q, k))
    q = q / shape.key_dim**0.5
    for step, rows in enumerate(spans.rows.T):
        key = k[:, :, step, :, None]
        state = state * given.decay[rows, :, None, None]
        delta = (v[:, :, step] - tree_sum(state * key, 2)) * given.beta[rows, :, None]
        state = state + key * delta[:, :, None]
        out[rows] = tree_sum(state * q[:, :, step, :, None], 2)
        if count - step <= places.shape[1] - spans.reads:
            kept = inputs[:, :, step + 1 : step + shape.taps]
            pages.state_heads[places[:, step - count], slots] = torch.cat([kept.flatten(2), state.flatten(2)], 2)
