"""Sequences that share one of transformers' caches, and so one forward call."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Self, TypeVar

import torch

from samewise.backends.runner import PackedLora
from samewise.backends.transformers import caches

T = TypeVar("T")

# Rows go together while their padding is at most their tokens and this many more for each.
_FREE_PADDING = 32


class Batching(IntEnum):
    """How far a model gives each row of a batch the answer that it gets alone."""

    NONE = 0
    EQUAL_LENGTHS = 1
    """In the decoder. Sources may be padded."""
    PADDED = 2


@dataclass(eq=False)
class Cohort:
    tokens: list[list[int]]
    sources: list[torch.Tensor]
    """Each row's encoder states, if the model has an encoder."""
    lora: PackedLora | None
    cache: Any = None
    width: int = 0
    """Of the cache, with its padding."""
    source_width: int = 0
    source_inputs: dict[str, Any] = field(default_factory=dict)
    """The padded sources, until the rows change."""

    @property
    def longest(self) -> int:
        return max(map(len, self.tokens))

    def select(self, rows: list[int], *, is_still_needed: bool) -> Self:
        """Those rows, of which some may repeat. Unless this one is still needed, its cache goes to them."""
        own = list(range(len(self.tokens)))
        if rows == own and not is_still_needed:
            return self
        cache = copy.deepcopy(self.cache) if is_still_needed else self.cache
        if cache is not None and rows != own:
            cache.reorder_cache(torch.tensor(rows))
        tokens, sources = (
            [self.tokens[row].copy() for row in rows],
            self.sources and [self.sources[row] for row in rows],
        )
        return type(self)(tokens, sources, self.lora, cache, self.width, self.source_width)

    @classmethod
    def joined(cls, cohorts: Sequence[Self]) -> Self:
        """Also sheds the padding that no row needs any more, which could outgrow the context."""
        first = cohorts[0]
        is_tight = first.width == first.longest or not caches.can_join(first.cache)
        if len(cohorts) == 1 and is_tight:
            return first
        tokens = [row for cohort in cohorts for row in cohort.tokens]
        sources = [source for cohort in cohorts for source in cohort.sources]
        width, source_width = max(map(len, tokens)), max(map(len, sources), default=0)
        each = [cohort.cache for cohort in cohorts]
        cache = None if first.cache is None else caches.join(each, width, source_width)
        return cls(tokens, sources, first.lora, cache, width, source_width)


def alike(
    items: Sequence[T], lengths_of: Callable[[T], list[int]], batching: Batching, most_tokens: float
) -> Iterator[list[T]]:
    """Runs of items whose rows are worth padding to one length, and then come to at most so many tokens."""
    run: list[T] = []
    longest = rows = tokens = 0
    for item in sorted(items, key=lambda each: -max(lengths_of(each))):
        lengths = lengths_of(item)
        rows, tokens = rows + len(lengths), tokens + sum(lengths)
        allowed = {Batching.PADDED: 2 * tokens + _FREE_PADDING * rows, Batching.EQUAL_LENGTHS: tokens}.get(batching, 0)
        if run and rows * longest > min(allowed, most_tokens):
            yield run
            run, rows, tokens = [], len(lengths), sum(lengths)
        longest = longest if run else max(lengths)
        run.append(item)
    if run:
        yield run
