"""What the KV cache holds of one sequence, and how many pages that can come to."""

from bisect import bisect
from dataclasses import dataclass, field, replace
from typing import Self

from samewise._native import PAGE_TOKENS
from samewise.backends.runner import NO_PAGE, CacheLayout, pages_for


@dataclass(slots=True)
class PageTable:
    """vLLM calls it a block table."""

    sequence_id: int
    prefix_hash: bytes
    """Of the source and of all the tokens on full pages."""
    is_long: bool = False
    """Whether its keys have rope's long frequencies."""
    pages: list[int] = field(default_factory=list)
    """For each 16 tokens, a page for each group of layers; NO_PAGE where a window has passed."""
    states: dict[int, list[int]] = field(default_factory=dict)
    """The pages of its recurrent state after so many tokens. A step reads one and writes others."""
    num_computed: int = 0
    """The tokens whose keys and values are there, or will be after the step that is being planned."""
    num_passed: int = 0
    """It holds nothing that only the tokens before this one read."""
    num_shared: int = 0
    """How many of its first tokens another sequence has had too."""

    def held(self) -> list[int]:
        pages = [page for page in self.pages if page != NO_PAGE] if self.num_passed else self.pages
        return [*pages, *(page for state in self.states.values() for page in state)] if self.states else pages

    def states_of(self, start: int, end: int) -> list[int]:
        """As a span of those positions lists them."""
        return [page for count in sorted(self.states) if start <= count <= end for page in self.states[count]]

    def fork(self, sequence_id: int) -> Self:
        return replace(self, sequence_id=sequence_id, pages=self.pages.copy(), states=self.states.copy())


class PageNeeds:
    """Upper bounds, if nothing is shared. `longest_span` is the most tokens that a sequence runs in one step."""

    def __init__(self, layout: CacheLayout, longest_span: int) -> None:
        self.per_block, self.per_state = len(layout.windows), layout.state_pages
        self._num_unbounded = layout.windows.count(0)
        self._window_blocks = [pages_for(window) + 1 for window in layout.windows if window]
        self.longest_span = max(longest_span, 2 * PAGE_TOKENS)  # A draft model's span, with its draft.
        self._span_blocks = pages_for(self.longest_span) + 1

    def of_source(self, length: int) -> int:
        return pages_for(length) * self.per_block

    def to_grow(self, computed: int, length: int) -> int:
        """Beyond what it holds. A prefill may take over a cached window and state, and then needs its own."""
        blocks = pages_for(length) - pages_for(computed)
        pages = blocks * self._num_unbounded + min(length - computed, 2) * self.per_state
        for window in self._window_blocks:
            pages += min(blocks, window + self._span_blocks)
        return pages

    def of_sequence(self, length: int) -> int:
        blocks = pages_for(length)
        windows = sum(min(blocks, 2 * window + self._span_blocks) for window in self._window_blocks)
        return blocks * self._num_unbounded + windows + 3 * self.per_state

    def longest_sequence(self, pages: int, most: int) -> int:
        """That so many pages hold, up to `most` tokens."""
        if self.of_sequence(most) <= pages:
            return most
        return max(bisect(range(most), pages, key=self.of_sequence) - 1, 0)
