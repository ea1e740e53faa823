"""What a request returns. The names are vLLM's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from samewise.settings import Setting

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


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
    num_cached_tokens: int = 0
    decoder_prompt_token_ids: list[int] | None = None
    """What an encoder-decoder's output continues, from its start token on."""

    @property
    def encoder_prompt(self) -> str | None:
        return None if self.decoder_prompt_token_ids is None else self.prompt

    @property
    def encoder_prompt_token_ids(self) -> list[int] | None:
        return None if self.decoder_prompt_token_ids is None else self.prompt_token_ids
