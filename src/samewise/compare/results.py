"""What a comparison finds. `samewise compare --json` prints these fields."""

from dataclasses import dataclass, field

from samewise.compare.judge import Verdict
from samewise.compare.layers import TraceReport


@dataclass(frozen=True)
class Likely:
    text: str
    logprob: float


@dataclass(frozen=True)
class Divergence:
    """The first token that differs. A token of None is the end of the output."""

    token: str | None
    reference_token: str | None
    likeliest: list[Likely]
    reference_likeliest: list[Likely]


@dataclass(frozen=True)
class Distance:
    """From the original model's distributions of the next token. A figure that is not finite is None."""

    tokens: int
    mean_kl_divergence: float | None
    max_kl_divergence: float | None
    same_likeliest: float | None
    """The share of the tokens at which both sides' likeliest is the same."""
    perplexity: float | None
    original_perplexity: float | None


@dataclass
class Case:
    prompt: str
    reference: list[str]
    """The texts of transformers in float32, which is the judge."""
    texts: list[str] = field(default_factory=list)
    verdict: Verdict = field(default_factory=lambda: Verdict("different"))
    divergence: Divergence | None = None
    error: str | None = None
    native: list[str] | None = None
    """The texts of transformers in the cell's type."""
    native_verdict: Verdict | None = None
    native_is_finite: bool = True


@dataclass(kw_only=True)
class SpeechCase(Case):
    """Its `prompt` is the recording's file, and its verdict's `sequence` is a window's number."""

    duration: float
    native_seconds: float
    seconds: float | None = None
    """How long each side took."""
    place: str | None = None
    """What differs first."""


@dataclass
class Cell:
    model: str
    engine: str
    """A backend or a URL."""
    dtype: str | None
    cases: list[Case] = field(default_factory=list)
    tokens_per_second: float | None = None
    native_tokens_per_second: float | None = None
    traced_prompt: str | None = None
    traces: list[TraceReport] = field(default_factory=list)
    bare_requests: str | None = None
    """What a server does with a request that has no settings."""
    changed_under_concurrency: int | None = None
    original: str | None = None
    """The model that the reference runs, if that is another."""
    distance: Distance | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def matches(self) -> int:
        return sum(case.verdict.passes for case in self.cases)

    @property
    def passes(self) -> bool:
        return not self.error and self.matches == len(self.cases) and not self.changed_under_concurrency
