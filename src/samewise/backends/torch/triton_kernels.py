"""The kernels of plain_kernels.py for a GPU.

Every tile has a fixed size, and no sum is split between programs, so the order of a row's arithmetic does not depend
on the other rows.
"""

import os

import torch
import triton
import triton.language as tl

from samewise._native import PAGE_TOKENS
from samewise.backends.torch.segments import KEY_TILE, QUERY_TILE, Segments

NAME = "Triton"
MATMUL_TILE = {"ROWS": 32, "COLUMNS": 64, "K": 64}
ATTENTION_TILE = {"QUERIES": QUERY_TILE, "KEYS": KEY_TILE, "PAGE": PAGE_TOKENS}
_NORM_TILE_VALUES = 2048

# The interpreter multiplies bfloat16 wrongly unless it is widened first.
_WIDEN = os.environ.get("TRITON_INTERPRET") == "1"


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN:
        a, b = a.to(tl.float32), b.to(tl.float32)
    # By default float32 would be cut to TF32.
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """With `bounds`, the grid's last axis is over groups of rows, each with a matrix of its own."""
    first, end = tl.program_id(0).to(tl.int64) * ROWS, rows.to(tl.int64)
    if bounds is not None:
        group = tl.program_id(2).to(tl.int64)
        first, end = first + tl.load(bounds + group), tl.load(bounds + group + 1)
        weight += group * columns * k
    if first >= end:
        return
    row = first + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, K):
        inner = start + tl.arange(0, K)
        a = tl.load(x + row * k + inner[None, :], (row < end) & (inner[None, :] < k), 0.0)
        b = tl.load(weight + column * k + inner[:, None], (column < columns) & (inner[:, None] < k), 0.0)
        sums = _dot(a, b, sums, WIDEN)
    tl.store(out + row * columns + column, sums, (row < end) & (column < columns))


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    y = tl.load(x + row * WIDTH + column, is_inside, 0.0)
    if CENTRED:
        y = tl.where(is_inside, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y /= tl.sqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + epsilon)
    if weight is not None:
        y *= tl.load(weight + column, column < WIDTH, 0.0)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, y, is_inside)


@triton.jit(do_not_specialize=["table_width", "window"])
def attention_kernel(
    queries: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    table_width: tl.tensor,
    page_stride: tl.tensor,
    reach: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    CAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One tile of a segment's queries, numbered token by token, against one key head.

    A tile of rows has GROUP tiles of queries, and the grid's last axis is over those.
    """
    key_head = tl.program_id(1)
    segment = table + tl.load(tiles + 2 * tl.program_id(0)) * table_width
    first = tl.load(tiles + 2 * tl.program_id(0) + 1) * GROUP + tl.program_id(2) * QUERIES
    count, length = tl.load(segment + 1), tl.load(segment + 3)
    if first >= count * GROUP:
        return
    query = first + tl.arange(0, QUERIES)[:, None]
    token, head = tl.minimum(query // GROUP, count - 1), key_head * GROUP + query % GROUP
    position = tl.load(segment + 2) + token
    d = tl.arange(0, PADDED_DIM)[None, :]
    place = ((tl.load(segment) + token) * KV_HEADS * GROUP + head) * HEAD_DIM + d
    q = tl.load(queries + place, d < HEAD_DIM, 0.0)
    length = tl.minimum(length, tl.max(position) + (1 if CAUSAL else window))

    highest = tl.full((QUERIES, 1), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES, 1), tl.float32)
    sums = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
    for start in range(tl.maximum(tl.min(position) - window + 1, 0) // KEYS * KEYS, length, KEYS):
        key = start + tl.arange(0, KEYS)
        page = tl.load(segment + 4 + key // PAGE, key < length, 0)
        slot = (pages + page * page_stride + (key % PAGE * KV_HEADS + key_head) * HEAD_DIM)[:, None] + d
        is_written = (key < length)[:, None] & (d < HEAD_DIM)
        k, v = tl.load(slot, is_written, 0.0), tl.load(slot + PAGE * KV_HEADS * HEAD_DIM, is_written, 0.0)
        scores = _dot(q, tl.trans(k), tl.zeros((QUERIES, KEYS), tl.float32), WIDEN) * scale
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if bias is not None:
            distance = tl.minimum(tl.maximum(key[None, :] - position, -reach), reach)
            scores += tl.load(bias + head * (2 * reach + 1) + reach + distance)
        # As in the plain kernel, a bad value spoils its score instead of the sum.
        poison = tl.sum(v.to(tl.float32) * 0.0, 1)
        v = tl.where(poison[:, None] == 0.0, v, tl.zeros_like(v))
        is_seen = key[None, :] <= position if CAUSAL else key[None, :] < length
        scores = tl.where(is_seen & (tl.abs(key[None, :] - position) < window), scores + poison[None, :], float("-inf"))

        higher = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
        base = tl.where(higher == float("-inf"), 0.0, higher)  # A query's window may not have begun.
        weights, shrink = tl.exp(scores - base), tl.exp(highest - base)
        total = total * shrink + tl.sum(weights, 1, keep_dims=True)
        sums = _dot(weights.to(v.dtype), v, sums * shrink, WIDEN)
        highest = higher
    tl.store(out + place, sums / total, (query // GROUP < count) & (d < HEAD_DIM))


def stored(weight: torch.Tensor) -> torch.Tensor:
    return weight.contiguous()


def matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return grouped_matmul(x, weight[None], None, len(x))


def grouped_matmul(x: torch.Tensor, weights: torch.Tensor, bounds: torch.Tensor | None, most_rows: int) -> torch.Tensor:
    (rows, k), (groups, columns, _) = x.shape, weights.shape
    out = x.new_empty((rows, columns), dtype=torch.float32)
    grid = (triton.cdiv(most_rows, MATMUL_TILE["ROWS"]), triton.cdiv(columns, MATMUL_TILE["COLUMNS"]), groups)
    matmul_kernel[grid](_dense(x), weights, out, bounds, rows, columns, k, **MATMUL_TILE, WIDEN=_WIDEN)
    return out


def norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, epsilon: float, *, centred: bool
) -> torch.Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    padded_width = triton.next_power_of_2(width)
    tile_rows = max(_NORM_TILE_VALUES // padded_width, 1)
    norm_kernel[(triton.cdiv(rows, tile_rows),)](
        _dense(x), weight, bias, out, rows, epsilon, width, padded_width, tile_rows, centred
    )
    return out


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
    queries = _dense(queries)
    out = torch.empty_like(queries, dtype=torch.float32)
    num_kv_heads, head_dim = pages.shape[3:]
    group, reach = queries.shape[1] // num_kv_heads, 0 if bias is None else bias.shape[1] // 2
    tiles, table = segments.tiles, segments.table
    padded_dim = max(triton.next_power_of_2(head_dim), 16)
    attention_kernel[len(tiles), num_kv_heads, group](
        *(queries, pages, out, tiles, table, bias, table.shape[1], pages.stride(0), reach, window or 1 << 30, scale),
        *(num_kv_heads, group, head_dim, padded_dim, causal, cap),
        **ATTENTION_TILE,
        WIDEN=_WIDEN,
        # Loading wide heads ahead would take more shared memory than the 99 KB of most cards.
        num_stages=3 if padded_dim * pages.itemsize < 1024 else 1,
    )
    return out


def _dense(x: torch.Tensor) -> torch.Tensor:
    """And aligned: Triton compiles another kernel for an unaligned address, which may sum in another order."""
    return x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous()
