"""Runs of rows that read one list of pages, in the forms that the attention kernels take."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from samewise._native import PAGE_TOKENS
from samewise.backends.torch_transfers import Send, upload

QUERY_TILE, KEY_TILE = 16, 32
_LEAST_WIDTH = 16
_MOST_GATHERED_KEYS = 1 << 15


class Segment(NamedTuple):
    first_row: int
    rows: int
    first_position: int
    keys: int
    pages: Sequence[int]


class Segments:
    """Each form is made once, and serves every layer."""

    def __init__(self, segments: Sequence[Segment], send: Send, bucket: int = 0) -> None:
        """With a bucket, the table and the tiles are padded to that many rows, and the pages to a power of two."""
        self.segments, width = segments, max(len(segment.pages) for segment in segments)
        width = max(1 << (width - 1).bit_length(), _LEAST_WIDTH) if bucket else width
        self.table = send(_as_table(segments, max(bucket, len(segments)), width))
        """A row for each segment: its four numbers, then its pages."""
        tiles = [(index, row) for index, each in enumerate(segments) for row in range(0, each.rows, QUERY_TILE)]
        self.tiles = send(tiles + [(0, segments[0].rows)] * (bucket - len(tiles)))
        """(segment, first row) for tiles of its rows. One that starts at the segment's end is padding."""

    @cached_property
    def alike(self) -> list[tuple[int, torch.Tensor]]:
        """Tables of segments with one number of rows, with that number, each small enough to gather at once."""
        groups = defaultdict(list)
        for segment in self.segments:
            groups[segment.rows, segment.keys.bit_length()].append(segment)
        tables = []
        for (rows, bits), group in groups.items():
            size, width = max(_MOST_GATHERED_KEYS >> bits, 1), max(len(segment.pages) for segment in group)
            for some in (group[start : start + size] for start in range(0, len(group), size)):
                tables.append((rows, upload(_as_table(some, len(some), width), self.table.device)))
        return tables


def slots_of(segments: Sequence[Segment]) -> list[tuple[int, int]]:
    """Each row's page, and its place in that page."""
    return [
        (segment.pages[position // PAGE_TOKENS], position % PAGE_TOKENS)
        for segment in segments
        for position in range(segment.first_position, segment.first_position + segment.rows)
    ]


def _as_table(segments: Sequence[Segment], rows: int, width: int) -> NDArray[np.int64]:
    """Page 0 stands where there is none. No query sees its keys."""
    table = np.zeros((rows, 4 + width), np.int64)
    for row, segment in zip(table, segments, strict=False):
        row[: 4 + len(segment.pages)] = (*segment[:4], *segment.pages)
    return np.maximum(table, 0)
