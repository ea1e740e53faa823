"""Which of a model's attention layers share a page. csrc/graph/page_layout.h describes the result."""

from collections import defaultdict
from typing import NamedTuple

from samewise.models.ops import ModelDims

# Each group lengthens every page table, so one more must save this share of the memory.
_GROUP_COST = 0.02
_MOST_TRIALS = 64


class LayerGroups(NamedTuple):
    of_layer: list[int]
    windows: list[int]
    """Of each group's layers, or 0."""
    size: int
    """Of the fullest, in values for one token's keys."""


def group_layers(dims: ModelDims) -> LayerGroups:
    """Pages are all of one size, so the groups should be about equal, and each must have one window."""
    sizes = [layer.heads * layer.head_dim for layer in dims.kv_layers]
    windows = [layer.window if layer.window and layer.window < dims.max_positions else 0 for layer in dims.kv_layers]
    limits = [sum(sizes), *(count * max(sizes) for count in range(min(len(sizes), _MOST_TRIALS), 0, -1))]
    trials = (_fill(sizes, windows, limit) for limit in limits)
    return min(trials, key=lambda groups: groups.size * (count := len(groups.windows)) * (1 + _GROUP_COST * count))


def _fill(sizes: list[int], windows: list[int], limit: int) -> LayerGroups:
    of_layer, group_windows, filled, latest = list[int](), list[int](), defaultdict[int, int](int), dict[int, int]()
    for size, window in zip(sizes, windows, strict=True):
        if window not in latest or filled[latest[window]] + size > limit:
            latest[window] = len(group_windows)
            group_windows.append(window)
        of_layer.append(latest[window])
        filled[latest[window]] += size
    return LayerGroups(of_layer, group_windows, max(filled.values()))
