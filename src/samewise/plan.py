"""The seam between the engine and a backend: a plan goes down, and a few tokens for each pick come back.

The bindings read these tuples by position.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from samewise._native import PAGE_TOKENS, Candidate, Choice, Failure, LogprobsMode, Rules, best_offers

__all__ = [
    "PAGE_TOKENS",
    "Candidate",
    "Choice",
    "Failure",
    "LogprobsMode",
    "Pick",
    "Rules",
    "Runner",
    "Source",
    "Span",
    "StepPlan",
    "best_offers",
]


class Source(NamedTuple):
    """An encoder's input. Its pages hold the keys and values that cross-attention reads."""

    tokens: list[int]
    pages: list[int]
    id: int


class Span(NamedTuple):
    """Consecutive tokens of one row, from position `start`. Position p lives in `pages[p // PAGE_TOKENS]`."""

    tokens: list[int]
    start: int
    pages: list[int]
    source: Source | None
    row: int


class Pick(NamedTuple):
    """A choice to make from the logits that follow one token. A token may have several."""

    position: int
    """Counts the tokens of all the plan's spans."""
    rules: Rules
    output: list[int]
    """The row's tokens after the prompt."""
    stream: int = 0
    """The sample's index or the beam's rank, which keys the noise."""
    sum: float = 0.0
    """The beam's sum so far."""
    mask: bytes = b""
    """A bit for each token that a grammar allows."""
    target: int = -1
    """A given token to score, in place of a choice."""


@dataclass(slots=True)
class StepPlan:
    """One step's work, done in the order of these fields.

    Within a layer every span's keys are written before any span attends, so a span may read a page that another fills.
    """

    forks: list[tuple[int, int]] = field(default_factory=list)
    """(parent, child): a new row that starts with all that its parent has seen."""
    released: list[int] = field(default_factory=list)
    """Rows and sources that will not come again. No id is used twice; after a failed step, one may be unknown."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """(from, to) pages."""
    sources: list[Source] = field(default_factory=list)
    """To be encoded."""
    spans: list[Span] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)


class Runner(Protocol):
    """Runs a model. A paged runner needs no ids, forks or releases; any other needs no pages or copies."""

    paged: bool
    """If not, it keeps one cache per row, and gets no prefix hits or chunks."""
    pages: int
    """How many pages' worth of tokens it may hold."""
    idle_pages: int
    """How many of them may stay filled only for the prefix cache."""
    free_tokens: int
    """A step with this many tokens takes hardly longer than with one, and gives each the same bits. 0 if not."""

    def step(self, plan: StepPlan) -> list[Choice]:
        """One choice for each pick."""
        ...

    def check(self, weights: Mapping[str, Any]) -> None:
        """Raises what `update` would, on account of the names and shapes. It changes nothing."""
        ...

    def update(self, weights: Mapping[str, Any]) -> None:
        """Takes all of these arrays, or none, asleep or awake. After a sleep that discards, none may be missing."""
        ...

    def sleep(self, *, discards: bool) -> None:
        """Gives back the cache's memory, and either moves the weights off a GPU or discards them."""
        ...

    def wake(self) -> None:
        """Only with weights."""
        ...
