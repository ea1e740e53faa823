"""Joins transformers' caches into one, padded as for a batch: on the left, and a source on the right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers import DynamicCache, EncoderDecoderCache

# Any other kind of layer may hold more than these functions know of.
_JOINABLE = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)


def can_join(cache: Any) -> bool:
    if type(cache) is EncoderDecoderCache:
        has_whole_source = not any(layer.is_sliding for layer in cache.cross_attention_cache.layers)
        return has_whole_source and can_join(cache.self_attention_cache) and can_join(cache.cross_attention_cache)
    return type(cache) is DynamicCache and all(type(layer).__name__ in _JOINABLE for layer in cache.layers)


def has_only_states(cache: Any) -> bool:
    """Then it has no columns, and so no padding."""
    return type(cache) is DynamicCache and all(type(layer).__name__ == "LinearAttentionLayer" for layer in cache.layers)


def join(caches: Sequence[Any], width: int, source_width: int) -> Any:
    """Into the first, with so many columns. Any that are cut off must be padding."""
    if isinstance(first := caches[0], EncoderDecoderCache):
        _join_layers([cache.cross_attention_cache for cache in caches], source_width, pads_left=False)
        caches = [cache.self_attention_cache for cache in caches]
    _join_layers(caches, width, pads_left=True)
    return first


def _join_layers(caches: Sequence[Any], width: int, *, pads_left: bool) -> None:
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        first = layers[0]
        if getattr(first, "is_initialized", False) and first.keys is not None:
            kept = min(width, first.sliding_window - 1) if first.is_sliding else width
            for name in ("keys", "values"):
                parts = [_resized(getattr(layer, name), kept, pads_left) for layer in layers]
                setattr(first, name, torch.cat(parts))
            if first.is_sliding:
                first.cumulative_length = width
        if hasattr(first, "conv_states"):
            first.cumulative_length_linear.fill_(width)
            for name in ("conv_states", "recurrent_states"):
                states = getattr(first, name)
                for index in [index for index in states if states[index] is not None]:
                    states[index] = torch.cat([getattr(layer, name)[index] for layer in layers])


def _resized(tensor: torch.Tensor, width: int, pads_left: bool) -> torch.Tensor:
    change = width - tensor.shape[-2]
    return functional.pad(tensor, (0, 0, change, 0) if pads_left else (0, 0, 0, change))
