"""The kernels in plain PyTorch. They define what the Triton ones compute.

The products and attention take inputs of the model's type, accumulate in float32, and give float32.
"""

import math
from itertools import pairwise

import torch

from samewise.backends.torch.segments import Segments

NAME = "plain"


def stored(weight: torch.Tensor) -> torch.Tensor:
    """Widened once, since PyTorch's own half-precision product rounds its result to half precision."""
    return weight.float()


def matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[rows, k] by [outputs, k]."""
    return torch.nn.functional.linear(x.float(), weight.float())


def grouped_matmul(x: torch.Tensor, weights: torch.Tensor, bounds: torch.Tensor, most_rows: int) -> torch.Tensor:
    """The rows from `bounds[i]` to `bounds[i + 1]`, which are at most `most_rows`, by `weights[i]`."""
    groups = zip(pairwise(bounds.tolist()), weights, strict=True)
    return torch.cat([matmul(x[first:end], weight) for (first, end), weight in groups if end > first])


def norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, epsilon: float, *, centred: bool
) -> torch.Tensor:
    """Of each row, in float32. Only a centred one has a bias."""
    if centred:
        return torch.nn.functional.layer_norm(x, x.shape[1:], weight, bias, epsilon)
    return torch.nn.functional.rms_norm(x, [x.shape[1]], weight, epsilon)


def attention(
    queries: torch.Tensor,
    pages: torch.Tensor,
    segments: Segments,
    scale: float,
    bias: torch.Tensor | None,
    causal: bool,
    window: int = 0,
    cap: float | None = None,
) -> torch.Tensor:
    """`queries` is [rows, heads, head_dim], and `pages` is [pages, keys or values, 16, key heads, head_dim].

    `bias` has, for each head, a value for each (key - query) from -reach to reach. A query sees the keys that are
    less than `window` away, unless that is 0. `cap` is a soft cap on the scores.
    """
    out = torch.empty_like(queries, dtype=torch.float32)
    num_kv_heads = pages.shape[3]
    for count, table in segments.alike:
        steps = torch.arange(count, device=table.device)
        rows, positions, lengths = table[:, :1] + steps, table[:, 2:3] + steps, table[:, 3:4]
        keys, values = (pages[table[:, 4:], side].flatten(1, 2).float() for side in (0, 1))
        grouped = queries[rows].float().unflatten(2, (num_kv_heads, -1))
        scores = torch.einsum("sqhgd,skhd->hgsqk", grouped, keys) * scale
        if cap:
            scores = cap * torch.tanh(scores / cap)
        key_positions = torch.arange(keys.shape[1], device=table.device)
        if bias is not None:
            reach = bias.shape[1] // 2
            scores += bias[:, (key_positions - positions[..., None]).clamp(-reach, reach) + reach].unflatten(
                0, (num_kv_heads, -1)
            )
        # A hidden slot may hold anything, and 0 * NaN is not 0. So a bad value spoils its score, which gets masked.
        is_bad = ~values.sum(-1).isfinite()
        scores.masked_fill_(is_bad.permute(2, 0, 1)[:, None, :, None], math.nan)
        values.masked_fill_(is_bad[..., None], 0)
        scores.masked_fill_(key_positions >= (positions + 1 if causal else lengths)[..., None], -math.inf)
        if window:
            scores.masked_fill_((key_positions - positions[..., None]).abs() >= window, -math.inf)
        out[rows] = torch.einsum("hgsqk,skhd->sqhgd", scores.softmax(-1), values).flatten(2, 3)
    return out
