"""The forms that a prompt can take. The names are vLLM's."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    add_special_tokens: NotRequired[bool]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


SingletonPrompt = str | list[int] | TextPrompt | TokensPrompt


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: SingletonPrompt
    decoder_prompt: NotRequired[SingletonPrompt | None]


Prompt = SingletonPrompt | ExplicitEncoderDecoderPrompt
PromptType = Prompt

Conversation = Sequence[Mapping[str, Any]]
