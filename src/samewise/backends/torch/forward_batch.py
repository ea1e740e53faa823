"""Which of a pass's rows belong together, as the kernels read it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from samewise._native import PAGE_TOKENS
from samewise.backends.runner import CacheLayout, Spans, first_block_seen, pages_for
from samewise.backends.torch_support import TorchLora

_MOST_GATHERED_KEYS = 1 << 15


class Segment(NamedTuple):
    """Consecutive rows that read one list of pages."""

    first_row: int
    rows: int
    first_position: int
    keys: int
    pages: Sequence[int]


class Segments:
    """Each form is made once, and serves every layer."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments, self.device = segments, device
        self._tiles: dict[tuple[int, int], torch.Tensor] = {}

    def tensor(self, values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    @cached_property
    def slots(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's page, and its place in that page."""
        places = [
            (segment.pages[position // PAGE_TOKENS], position % PAGE_TOKENS)
            for segment in self.segments
            for position in range(segment.first_position, segment.first_position + segment.rows)
        ]
        pages, offsets = self.tensor(places).unbind(1)
        return pages, offsets

    @cached_property
    def table(self) -> torch.Tensor:
        """A row for each segment: its four numbers, then its pages."""
        return self._table(self.segments)

    @cached_property
    def alike(self) -> list[tuple[int, torch.Tensor]]:
        """Tables of segments with one number of rows, with that number, each small enough to gather at once."""
        groups = defaultdict(list)
        for segment in self.segments:
            groups[segment.rows, segment.keys.bit_length()].append(segment)
        tables = []
        for (rows, bits), group in groups.items():
            size = max(_MOST_GATHERED_KEYS >> bits, 1)
            tables += [(rows, self._table(group[start : start + size])) for start in range(0, len(group), size)]
        return tables

    def tiles(self, heads: int, size: int) -> torch.Tensor:
        """(segment, first query) for tiles of `size` queries, where each row has `heads` of them."""
        if (heads, size) not in self._tiles:
            starts = [
                (i, first) for i, segment in enumerate(self.segments) for first in range(0, segment.rows * heads, size)
            ]
            self._tiles[heads, size] = self.tensor(starts)
        return self._tiles[heads, size]

    def _table(self, segments: Sequence[Segment]) -> torch.Tensor:
        width = max(len(segment.pages) for segment in segments)
        return self.tensor(
            [[*segment[:4], *segment.pages, *[0] * (width - len(segment.pages))] for segment in segments]
        )


class StateSpans(NamedTuple):
    """Spans with equally many rows and recurrent states."""

    rows: torch.Tensor
    states: torch.Tensor
    """[spans, states, pages]"""
    reads: bool
    """Whether each one's first state is the one before it."""


class ForwardBatch:
    """The tokens of one pass, one to a row."""

    def __init__(self, spans: Spans, layout: CacheLayout, device: torch.device) -> None:
        self._spans, self._layout = spans, layout
        own: list[Segment] = []
        source: list[Segment] = []
        self.loras: list[TorchLora | None] = []
        """Each row's."""
        for index, (start, (row, end)) in enumerate(zip(spans.starts, pairwise(spans.tokens.offsets), strict=True)):
            own.append(Segment(row, end - row, start, start + end - row, spans.pages[index]))
            self.loras += [spans.loras[index]] * (end - row)
            if not spans.source_ids:
                continue
            # Neighbours with one source, such as beams, read it as the queries of one sequence.
            if source and spans.source_ids[index] == spans.source_ids[index - 1]:
                source[-1] = source[-1]._replace(rows=end - source[-1].first_row)
            else:
                source.append(Segment(row, end - row, 0, spans.source_lengths[index], spans.source_pages[index]))
        self.own = Segments(own, device)
        self.own_by_group, self.source_by_group = (
            [
                Segments([_of_group(each, group, layout) for each in kind], device)
                for group in range(len(layout.windows))
            ]
            for kind in (own, source)
        )
        self.tokens = self.own.tensor(spans.tokens.values.tolist())
        self.positions = self.own.tensor([at for each in own for at in range(each.first_position, each.keys)])

    @cached_property
    def features(self) -> torch.Tensor:
        return torch.cat([torch.tensor(each, device=self.own.device) for each in self._spans.features])

    @cached_property
    def are_long(self) -> torch.Tensor:
        flags = zip(self._spans.are_long, self.own.segments, strict=True)
        return self.own.tensor([is_long for is_long, segment in flags for _ in range(segment.rows)]).bool()

    @cached_property
    def state_spans(self) -> list[StateSpans]:
        alike = defaultdict(list)
        for index, segment in enumerate(self.own.segments):
            states, rows = self._spans.states[index], range(segment.first_row, segment.first_row + segment.rows)
            alike[segment.rows, len(states), segment.first_position > 0].append((rows, states))
        tensor, size = self.own.tensor, self._layout.state_pages
        return [
            StateSpans(
                tensor([each[0] for each in group]), tensor([each[1] for each in group]).unflatten(1, (-1, size)), reads
            )
            for (_, _, reads), group in alike.items()
        ]

    @cached_property
    def within(self) -> tuple[Segments, int]:
        """The same rows on pages of their own, for an encoder, and how many pages that takes."""
        segments, used = [], 0
        for segment in self.own.segments:
            segments.append(segment._replace(pages=range(used, used := used + pages_for(segment.keys))))
        return Segments(segments, self.own.device), used


def _of_group(segment: Segment, group: int, layout: CacheLayout) -> Segment:
    """Without the pages that its window has passed, so that its positions count from the first that is left."""
    pages = segment.pages[group :: len(layout.windows)]
    passed = first_block_seen(segment.first_position, layout.windows[group])
    shift = passed * PAGE_TOKENS
    return segment._replace(
        first_position=segment.first_position - shift, keys=segment.keys - shift, pages=pages[passed:]
    )
