"""The pool of pages as one tensor, and each layer's view of it."""

from collections import defaultdict

import torch

from samewise._native import PAGE_TOKENS
from samewise.backends.layer_groups import group_layers
from samewise.backends.runner import CacheLayout
from samewise.models.ops import ModelDims


class TorchPageLayout:
    """As on the cpu backend, a page holds one group's layers, or some heads of a recurrent state in float32."""

    def __init__(self, dims: ModelDims, dtype: torch.dtype) -> None:
        self.dims, self.dtype, self.groups, delta = dims, dtype, group_layers(dims), dims.delta
        filled = defaultdict[int, int](int)
        self.starts = []
        for group, layer in zip(self.groups.of_layer, dims.kv_layers, strict=True):
            self.starts.append(filled[group])
            filled[group] += 2 * PAGE_TOKENS * layer.heads * layer.head_dim
        self.input_floats = (delta.taps - 1) * (2 * delta.key_dim + delta.value_dim)
        """A head of a state is its convolution's last inputs, and then its matrix."""
        self.head_floats = self.input_floats + delta.key_dim * delta.value_dim
        self.page_bytes = max(max(filled.values()) * dtype.itemsize, 4 * self.head_floats)
        self.heads_per_page = self.page_bytes // 4 // self.head_floats
        state_pages = -(-delta.layers * delta.value_heads // self.heads_per_page)
        self.cache_layout = CacheLayout(tuple(self.groups.windows), state_pages, dims.rope_switch)


class TorchPages:
    def __init__(self, layout: TorchPageLayout, count: int, device: torch.device) -> None:
        self.layout, self.dtype = layout, layout.dtype
        self.spare_page = count
        """One more than the engine knows of, for the rows that pad a step."""
        width = layout.page_bytes // self.dtype.itemsize
        self.data = torch.empty((count + 1, width), dtype=self.dtype, device=device)
        self.layers = [
            self.data[:, start : start + 2 * PAGE_TOKENS * heads * head_dim].unflatten(1, (2, PAGE_TOKENS, heads, -1))
            for start, (heads, head_dim, _) in zip(layout.starts, layout.dims.kv_layers, strict=True)
        ]
        """Each is [pages, keys or values, 16, key heads, head_dim]."""
        used = self.data.view(torch.float32)[:, : layout.heads_per_page * layout.head_floats]
        self.state_heads = used.unflatten(1, (layout.heads_per_page, -1))
