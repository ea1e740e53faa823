"""LongT5's attention over nearby tokens and blocks of tokens, for one source."""

import math

import torch
from torch import Tensor

from samewise.backends.torch.sums import tree_sum

_QUERIES_AT_ONCE = 256


def block_sums(x: Tensor, block: int) -> Tensor:
    sums, count = torch.zeros_like(x), len(x) // block
    if count:
        sums[:count] = tree_sum(x[: count * block].unflatten(0, (count, block)), 1)
        sums[count - 1] += tree_sum(x[count * block :], 0)
    return sums


def attend_near_and_far(
    queries: Tensor, near: tuple[Tensor, Tensor, Tensor], far: tuple[Tensor, Tensor, Tensor], window: int, block: int
) -> Tensor:
    """Each kind has keys, values and a bias by distance. The queries are scaled, and all is [rows, heads, head_dim]."""

    def scored(rows: Tensor, positions: Tensor, kind: tuple[Tensor, ...], keys: Tensor) -> Tensor:
        reach = kind[2].shape[1] // 2
        bias = kind[2][:, (keys - positions[:, None]).clamp(-reach, reach) + reach]
        return torch.einsum("qhd,khd->hqk", queries[rows], kind[0][keys]) + bias

    all_rows, outputs = torch.arange(len(queries), device=queries.device), []
    blocks = all_rows[: len(queries) // block]
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        rows = all_rows[first : first + _QUERIES_AT_ONCE]
        keys = all_rows[max(first - window, 0) : first + _QUERIES_AT_ONCE + window]
        nearby = scored(rows, rows, near, keys).masked_fill((keys - rows[:, None]).abs() >= window, -math.inf)
        distant = scored(rows, (rows // block).clamp(max=len(blocks) - 1), far, blocks)
        shares = torch.cat([nearby, distant], 2).softmax(2)
        outputs.append(torch.einsum("hqk,khd->qhd", shares, torch.cat([near[1][keys], far[1][blocks]])))
    return torch.cat(outputs)
