"""Passes over rows of scores, whose bits do not depend on the other rows or on the order in which a device sums."""

import torch
from torch import Tensor

# Weights of at most 1 are summed as integers, which is exact in any order. 2**24 of them fit.
_ONE = 2.0**38


def integer_weights(below_highest: Tensor) -> Tensor:
    return (below_highest.exp() * _ONE).long()


def log_softmax(scores: Tensor) -> Tensor:
    below_highest = scores - scores.amax(1, keepdim=True)
    total = integer_weights(below_highest).sum(1, keepdim=True)
    return below_highest - (total.double() / _ONE).log().float()


def best_tokens(scores: Tensor, count: int) -> Tensor:
    """Best first, and ties to the lowest id, which `topk` alone does not promise."""
    return scores.argmax(1, keepdim=True) if count == 1 else _sort_keys(scores).topk(count).indices


def ranks(scores: Tensor, tokens: Tensor) -> Tensor:
    """In that order, from 1."""
    keys = _sort_keys(scores)
    return torch.stack([(keys >= own[:, None]).sum(1) for own in keys.gather(1, tokens).unbind(1)], 1)


def _sort_keys(scores: Tensor) -> Tensor:
    """Integers in the order of the floats, with the token beneath. Adding 0 turns -0 into 0."""
    bits = (scores + 0.0).view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ordered.long() * 2**32 - torch.arange(scores.shape[1], device=scores.device)
