"""A request inside the engine, and what the engine says of it."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from samewise._native import SampleResult
from samewise.backends.runner import EncodedSource, PackedLora, PartialEncoding, Spans
from samewise.decoding.request import Request
from samewise.decoding.search import Search
from samewise.decoding.searches import ExternalSearch, new_search
from samewise.engine.page_table import PageTable
from samewise.errors import GenerationError
from samewise.outputs import CompletionOutput, RequestMetrics


class EngineOutput(NamedTuple):
    deltas: list[CompletionOutput]
    finished: bool
    error: GenerationError | None = None
    logits: list[SampleResult] | None = None
    """Of each sequence of an external search, which is paused until it is told their next tokens."""


class NextTokens(NamedTuple):
    """What resumes an external search."""

    group: "SequenceGroup"
    parents: list[int]
    tokens: list[int]


class SequenceGroup:
    """The unit of scheduling: one request, whose samples or beams run and are preempted together."""

    def __init__(
        self,
        request: Request,
        listener: Callable[[EngineOutput], None],
        *,
        streams: bool = False,
        searches: Iterator[Search] | None = None,
    ) -> None:
        """`searches` take the place of the request's own, one after another. None may have more sequences than that."""
        self.request = request
        self.later_searches = searches or iter(())
        """They read the same source, which stays in its pages meanwhile."""
        self.search = next(self.later_searches, None) or (ExternalSearch if request.callbacks else new_search)(request)
        self.listener = listener
        """Called on the engine's thread: at the end, or if it `streams` at every token."""
        self.streams = streams
        self.lora: PackedLora | None = request.lora.packed if request.lora else None
        self.call_key: object = None
        """Groups with one key are one call, even if they are submitted apart. They must have one priority."""
        self.in_lockstep = False
        """Whether its caller resumes none of the call's groups until all have paused."""
        self.page_tables: list[PageTable] = []
        """One for each of the search's sequences, while the group runs."""
        self.source: EncodedSource | None = None
        self.source_length = request.source.length if request.source else 0
        self.origin_hash = b""
        """Of all that its pages depend on, but for its sequences' tokens."""
        self.source_hashes: list[bytes] = []
        """Of the source's pages."""
        self.source_encoding: PartialEncoding | None = None
        """While a long source is encoded over several steps."""
        self.num_encoded = 0
        """Of the source's tokens, how many were cached, or how many tokens' worth `source_encoding` has been given."""
        self.twin: SequenceGroup | None = None
        """The same search, with its pages in the draft model's cache."""
        self.is_prefilling = self.was_preempted = False
        self.has_placeholders = False
        """While a step is planned: whether its sequences end in tokens that the step in flight has yet to choose."""
        self.admission_step = 0
        self.num_cached_tokens: int | None = None
        """What the prefix cache gave when it was first scheduled."""
        self.weights_version = 0
        self.metrics = RequestMetrics(time.monotonic())

    def make_twin(self) -> "SequenceGroup":
        twin = copy.copy(self)
        twin.page_tables, twin.source, twin.source_encoding, twin.num_encoded = [], None, None, 0
        twin.lora = None  # It is for the main model's layers.
        self.twin = twin
        return twin

    def add_span(self, spans: Spans, index: int, start: int, tokens: list[int]) -> None:
        """Of that sequence, from that position."""
        table = self.page_tables[index]
        states = table.states_of(start, start + len(tokens)) if table.states else None
        spans.add(table.sequence_id, start, tokens, table.pages, self.source, self.lora, states, table.is_long)

    @property
    def num_tokens(self) -> int:
        """Of its source and of one sequence."""
        return self.source_length + self.search.length

    @property
    def is_recovering(self) -> bool:
        """Prefilling after a preemption. Another before its next token might keep it from ever finishing."""
        return self.is_prefilling and self.was_preempted
