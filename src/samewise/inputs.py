"""The forms that a prompt or a recording can take. The names are vLLM's."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    add_special_tokens: NotRequired[bool]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    attention_mask: NotRequired[list[int]]


SingletonPrompt = str | list[int] | TextPrompt | TokensPrompt


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: SingletonPrompt
    decoder_prompt: NotRequired[SingletonPrompt | None]


Prompt = SingletonPrompt | ExplicitEncoderDecoderPrompt
PromptType = Prompt

Prompts = Prompt | Iterable[Prompt] | Mapping[str, Any]
"""One or many. A mapping with `input_ids` is a batch, as transformers' tokenizers return it."""

Audio = str | os.PathLike[str] | bytes | BinaryIO | tuple[Any, int] | Mapping[str, Any]
"""A file by its path, its bytes or open; samples and their rate; or those as `array` and `sampling_rate`."""

Conversation = Sequence[Mapping[str, Any]]
