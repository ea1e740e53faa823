"""What a request returns. The names are vLLM's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from samewise.settings import Setting

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


def ranked(entries: Mapping[int, Logprob]) -> list[int]:
    """A position's tokens, the likeliest first."""
    return sorted(entries, key=lambda token: entries[token].rank)


def mean_logprob(total: float, token_ids: Sequence[int]) -> float:
    """What `best_of` ranks by."""
    return total / max(len(token_ids), 1)


@dataclass(slots=True)
class CompletionOutput:
    """One generated sequence. In a stream, `text`, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    """Without the prompt or the decoder's start token, with the final EOS."""
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    """For each token: the token itself, then the likeliest ones."""
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token; None for EOS."""
    score: float | None = None
    """A beam's score: transformers' `sequences_scores`."""


@dataclass(slots=True)
class RequestMetrics:
    """Readings of `time.monotonic`."""

    arrival_time: float
    first_scheduled_time: float = 0.0
    token_times: list[float] = field(default_factory=list)


@dataclass(slots=True)
class RequestOutput:
    """The answer to one prompt."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    """For an encoder-decoder, the source."""
    outputs: list[CompletionOutput]
    finished: bool
    settings: Mapping[str, Setting] = field(repr=False)
    """Every setting's value, and where it came from."""
    notices: list[str]
    """What was ignored or inherited, in words."""
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """For each token of the prompt, or of the decoder's prompt. The first has none."""
    num_cached_tokens: int = 0
    decoder_prompt_token_ids: list[int] | None = None
    """What an encoder-decoder's output continues, from its start token on."""
    metrics: RequestMetrics | None = field(default=None, repr=False, compare=False)
    """Once it has finished."""
    weights_version: int = 0
    """Of the weights that made all of it: 0 for the checkpoint's, and then as `update_weights` counts."""

    @property
    def encoder_prompt(self) -> str | None:
        return None if self.decoder_prompt_token_ids is None else self.prompt

    @property
    def encoder_prompt_token_ids(self) -> list[int] | None:
        return None if self.decoder_prompt_token_ids is None else self.prompt_token_ids


@dataclass(slots=True)
class BeamSearchSequence:
    """As in vLLM, `tokens` and `text` include a decoder-only model's prompt."""

    tokens: list[int]
    text: str
    cum_logprob: float
    logprobs: list[dict[int, Logprob]]
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    score: float


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Every beam, best first."""
    settings: Mapping[str, Setting] = field(repr=False)
    notices: list[str]
    weights_version: int = 0
