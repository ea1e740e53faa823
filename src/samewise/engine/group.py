import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from samewise.decoding import Search
from samewise.errors import GenerationError
from samewise.outputs import CompletionOutput, RequestMetrics
from samewise.plan import Source


class Progress(NamedTuple):
    pieces: list[CompletionOutput]
    finished: bool
    error: GenerationError | None = None


@dataclass(slots=True)
class Row:
    """What the cache holds of one sequence."""

    id: int
    key: bytes
    """Stands for the source and all full pages."""
    pages: list[int] = field(default_factory=list)
    computed: int = 0


@dataclass(slots=True, eq=False, weakref_slot=True)
class Group:
    """The unit of scheduling: one request, with a row for each of its search's live sequences."""

    search: Search
    listener: Callable[[Progress], None]
    """Called on the engine's thread."""
    streams: bool = False
    """Whether the listener wants more than the end."""
    cached_tokens: int | None = None
    weights_version: int = 0
    metrics: RequestMetrics = field(default_factory=lambda: RequestMetrics(time.monotonic()))
    rows: list[Row] = field(default_factory=list)
    source: Source | None = None

    @property
    def length(self) -> int:
        return len(self.search.request.prompt) + len(self.search.live[0].tokens)

    def tokens(self, row: int, start: int, end: int) -> list[int]:
        prompt, output = self.search.request.prompt, self.search.live[row].tokens
        if start >= len(prompt):
            return output[start - len(prompt) : end - len(prompt)]
        return prompt[start:end] + output[: max(end - len(prompt), 0)]
