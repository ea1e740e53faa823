"""What a request returns. The names are vLLM's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

from samewise.errors import Notice
from samewise.lora.request import LoRARequest
from samewise.settings import Setting

FinishReason = Literal["stop", "length", "tool_calls"]

_JSON_INFINITY = 9999.0  # As in vLLM.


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


@dataclass(frozen=True, slots=True)
class FunctionCall:
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In OpenAI's form."""

    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


@dataclass(slots=True)
class CompletionOutput:
    """One generated sequence. In a stream, its texts and lists hold only what is new."""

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
    content: str | None = field(default=None, compare=False)
    """In a chat: the text without the reasoning and the calls."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's form, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text if self.content is None else self.content}
        if self.reasoning:
            message |= {"reasoning": self.reasoning, "reasoning_content": self.reasoning}  # vLLM's two names.
        if self.tool_calls:
            message |= {"content": self.content or None, "tool_calls": to_jsonable(self.tool_calls)}
        return message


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
    notices: list[Notice]
    """What was ignored or inherited. Each is a text, with a `code`."""
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """For each token of the prompt, or of the decoder's prompt. The first has none."""
    num_cached_tokens: int = 0
    decoder_prompt_token_ids: list[int] | None = None
    """What an encoder-decoder's output continues, from its start token on."""
    metrics: RequestMetrics | None = field(default=None, repr=False, compare=False)
    """Once it has finished."""
    weights_version: int = 0
    """Of the weights that made all of it: 0 for the checkpoint's, and then as `update_weights` counts."""
    lora_request: LoRARequest | None = None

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
    notices: list[Notice]
    weights_version: int = 0


@dataclass(frozen=True, slots=True)
class TranscriptionWord:
    start: float
    end: float
    text: str
    """With the space before it, and its punctuation."""


@dataclass(slots=True)
class TranscriptionSegment:
    """Times are seconds from the recording's start. From `seek` to `no_speech_prob`, the values are its window's."""

    start: float
    end: float
    text: str
    token_ids: list[int]
    """With its timestamps, and without the EOS."""
    seek: int
    """Where the window starts, in hundredths of a second."""
    temperature: float
    compression_ratio: float
    avg_logprob: float | None = None
    """With `logprobs` or `logprob_threshold`."""
    no_speech_prob: float | None = None
    """With `logprobs`, or where `no_speech_threshold` had need of it."""
    logprobs: list[dict[int, Logprob]] | None = None
    """Of the scores after every rule, without the temperature."""
    token_timestamps: list[float] | None = None
    """When each token ends."""
    words: list[TranscriptionWord] | None = None


@dataclass(slots=True)
class Transcription:
    """Of one recording. In a stream, the text and the segments are those of one window."""

    text: str
    """The segments' texts, joined. As in transformers, it usually starts with a space."""
    language: str | None
    """The code of what is spoken, as given or detected."""
    segments: list[TranscriptionSegment]
    duration: float
    seconds_done: float
    finished: bool
    settings: Mapping[str, Setting] = field(repr=False)
    notices: list[Notice]
    weights_version: int = 0

    @property
    def token_ids(self) -> list[int]:
        """What transformers' `generate` returns."""
        return [token for segment in self.segments for token in segment.token_ids]

    @property
    def words(self) -> list[TranscriptionWord]:
        """Empty unless they were asked for."""
        return [word for segment in self.segments for word in segment.words or ()]


def finite(value: float) -> float:
    """JSON has no infinity."""
    return math.copysign(_JSON_INFINITY, value) if math.isinf(value) else value


def to_jsonable(value: Any) -> Any:
    """Dataclasses as dicts, without their timings and private fields; every number finite or None."""
    if is_dataclass(value):
        names = (each.name for each in fields(value) if each.name != "metrics" and not each.name.startswith("_"))
        return {name: to_jsonable(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_jsonable, value))
    if isinstance(value, float):
        return None if math.isnan(value) else finite(value)
    return value
