"""Which of a pass's rows belong together, as the kernels read it.

A decode pass is padded to one of a few shapes, and its inputs are sent before it starts, so that it can be captured.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from samewise._native import PAGE_TOKENS
from samewise.backends.runner import CacheLayout, Spans, first_block_seen, pages_for
from samewise.backends.torch.segments import KEY_TILE, Segment, Segments, slots_of
from samewise.backends.torch_support import TorchLora
from samewise.backends.torch_transfers import InputBuffers, Send, upload


class StateSpans(NamedTuple):
    """Spans with equally many rows and recurrent states."""

    rows: torch.Tensor
    states: torch.Tensor
    """[spans, states, pages]"""
    reads: bool
    """Whether each one's first state is the one before it."""


class ForwardBatch:
    """The tokens of one pass, one to a row."""

    def __init__(self, spans: Spans, device: torch.device, send: Send | None = None, padding: int = 0) -> None:
        """The rows of padding come last, and belong to no segment."""
        self.device, self._spans, self._send = device, spans, send or partial(upload, device=device)
        self.own = [
            Segment(row, end - row, start, start + end - row, spans.pages[index])
            for index, (start, (row, end)) in enumerate(zip(spans.starts, pairwise(spans.tokens.offsets), strict=True))
        ]
        self.loras: list[TorchLora | None] = [
            lora for lora, segment in zip(spans.loras, self.own, strict=True) for _ in range(segment.rows)
        ]
        """Each row's."""
        counts = np.diff(spans.tokens.offsets)
        positions = np.arange(counts.sum()) + np.repeat(np.subtract(spans.starts, spans.tokens.offsets[:-1]), counts)
        by_row = np.pad([spans.tokens.values, positions, np.repeat(spans.are_long, counts)], ((0, 0), (0, padding)))
        self.tokens, self.positions, self.are_long = self._send(by_row).unbind()


class EncoderBatch(ForwardBatch):
    def __init__(self, spans: Spans, layout: CacheLayout, device: torch.device) -> None:
        super().__init__(spans, device)
        self.slots = [self._send(slots_of(own)) for own in _by_group(self.own, layout)]
        """For each group of layers: each row's page, and its place in that page."""

    @cached_property
    def features(self) -> torch.Tensor:
        return upload(np.concatenate(self._spans.features), self.device, np.float32)

    @cached_property
    def within(self) -> tuple[Segments, torch.Tensor, int]:
        """The same rows on pages of their own, for self-attention; their slots; and how many pages that takes."""
        segments, used = [], 0
        for segment in self.own:
            segments.append(segment._replace(pages=range(used, used := used + pages_for(segment.keys))))
        return Segments(segments, self._send), self._send(slots_of(segments)), used


class DecoderBatch(ForwardBatch):
    def __init__(
        self, spans: Spans, layout: CacheLayout, device: torch.device, buffers: InputBuffers, spare_page: int
    ) -> None:
        """The rows of padding write to the spare page."""
        is_decode = len(spans.tokens.values) == len(spans) and not (layout.state_pages and 0 in spans.starts)
        bucket = bucket_of(len(spans)) if is_decode else 0
        padding = max(bucket - len(spans), 0)
        super().__init__(spans, device, buffers.new_step() if is_decode else None, padding)
        own, source = _by_group(self.own, layout), _by_group(self._source_segments(), layout)
        self.own_by_group = [Segments(each, self._send, bucket) for each in own]
        self.source_by_group = [Segments(each, self._send, bucket) for each in source if each]
        self.slots = [self._send(slots_of(each) + [(spare_page, 0)] * padding) for each in own]
        self.state_spans = self._state_spans(layout.state_pages, padding, spare_page) if layout.state_pages else []

    def _source_segments(self) -> list[Segment]:
        spans, segments = self._spans, list[Segment]()
        for index, (source_id, own) in enumerate(zip(spans.source_ids, self.own, strict=False)):
            # Neighbours with one source, such as beams, read it as the queries of one sequence.
            if segments and source_id == spans.source_ids[index - 1]:
                segments[-1] = segments[-1]._replace(rows=segments[-1].rows + own.rows)
            else:
                length, pages = spans.source_lengths[index], spans.source_pages[index]
                segments.append(Segment(own.first_row, own.rows, 0, length, pages))
        return segments

    def _state_spans(self, size: int, padding: int, spare_page: int) -> list[StateSpans]:
        alike = defaultdict(list)
        for index, segment in enumerate(self.own):
            states, rows = self._spans.states[index], range(segment.first_row, segment.first_row + segment.rows)
            alike[segment.rows, len(states), segment.first_position > 0].append((rows, states))
        for row in range(len(self.own), len(self.own) + padding):
            alike[1, 2 * size, True].append((range(row, row + 1), [spare_page] * 2 * size))
        return [
            StateSpans(
                self._send([rows for rows, _ in group]),
                self._send([states for _, states in group]).unflatten(1, (-1, size)),
                reads,
            )
            for (_, _, reads), group in alike.items()
        ]


def bucket_of(rows: int) -> int:
    """1, 2, 4, and then each multiple of 8."""
    return rows if rows < 3 else 4 if rows < 5 else -(-rows // 8) * 8


def _by_group(segments: Sequence[Segment], layout: CacheLayout) -> list[list[Segment]]:
    return [[_of_group(each, group, layout) for each in segments] for group in range(len(layout.windows))]


def _of_group(segment: Segment, group: int, layout: CacheLayout) -> Segment:
    """Without the keys that its window has passed. Only whole tiles go, so that every key keeps its place in one."""
    pages = segment.pages[group :: len(layout.windows)]
    shift = first_block_seen(segment.first_position, layout.windows[group]) * PAGE_TOKENS // KEY_TILE * KEY_TILE
    first_row, rows, first_position, keys, _ = segment
    return Segment(first_row, rows, first_position - shift, keys - shift, pages[shift // PAGE_TOKENS :])
