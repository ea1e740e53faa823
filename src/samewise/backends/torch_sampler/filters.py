"""Top-k, top-p and min-p, as in csrc/sampler/filters.cpp. Each changes the scores in place."""

import math

import numpy as np
import torch
from torch import Tensor

from samewise.backends.torch_sampler.block import RequestBlock
from samewise.backends.torch_sampler.scores import integer_weights


def apply_filters(block: RequestBlock, scores: Tensor) -> None:
    for rows, keep in (
        (block.rows_where(lambda each: each.do_sample and 0 < each.top_k < block.vocab_size), _keep_top_k),
        (block.rows_where(lambda each: each.do_sample and each.top_p < 1), _keep_top_p),
        (block.rows_where(lambda each: each.do_sample and each.min_p > 0), _keep_min_p),
    ):
        if rows:
            chosen = block.send(rows)
            some = scores[chosen]
            scores[chosen] = some.masked_fill_(~keep(block, rows, some), -math.inf)


def _keep_top_k(block: RequestBlock, rows: list[int], scores: Tensor) -> Tensor:
    """With whatever ties with the last."""
    counts = [max(block.params[row].top_k, block.params[row].min_tokens_to_keep) for row in rows]
    return scores >= _kth_best(block, scores, counts)


def _keep_top_p(block: RequestBlock, rows: list[int], scores: Tensor) -> Tensor:
    ordered, tokens = scores.sort(dim=1, descending=True, stable=True)
    weights = integer_weights(ordered - ordered[:, :1])
    so_far = weights.cumsum(1)
    mass = block.send([[block.params[row].top_p] for row in rows], np.float64)
    least = block.send([[block.params[row].min_tokens_to_keep] for row in rows])
    is_kept = so_far - weights < (so_far[:, -1:] * mass).ceil().long()
    is_kept |= torch.arange(block.vocab_size, device=scores.device) < least
    return torch.empty_like(is_kept).scatter_(1, tokens, is_kept)


def _keep_min_p(block: RequestBlock, rows: list[int], scores: Tensor) -> Tensor:
    share = block.send([[block.params[row].min_p] for row in rows], np.float32)
    always_kept = _kth_best(block, scores, [block.params[row].min_tokens_to_keep for row in rows])
    return ((scores - scores.amax(1, keepdim=True)).exp() >= share) | (scores >= always_kept)


def _kth_best(block: RequestBlock, scores: Tensor, counts: list[int]) -> Tensor:
    places = np.minimum(counts, block.vocab_size) - 1
    return scores.topk(int(places.max()) + 1).values.gather(1, block.send(places[:, None]))
