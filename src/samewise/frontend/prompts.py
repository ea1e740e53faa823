"""Reads the forms of a prompt into token ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from samewise.errors import InputError, Notice, brief
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.kinds import is_text, to_python

_MIN_CHARACTER_LIMIT, _CHARACTERS_PER_TOKEN = 1 << 20, 64
_FORMS = 'a text, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}'


@dataclass
class TokenizedPrompt:
    text: str | None
    token_ids: list[int]
    """For an encoder-decoder, the source."""
    decoder_ids: list[int] = field(default_factory=list)
    continues_text: bool = False
    """Whether the output is read as going on from a plain text."""
    notices: list[Notice] = field(default_factory=list)


def as_prompts(prompts: Any) -> list[Any]:
    """One prompt or many."""
    prompts = to_python(prompts)
    if isinstance(prompts, str | bytes | Mapping | set | frozenset) or not isinstance(prompts, Iterable):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


def tokenize_prompt(spec: ModelSpec, prompt: Any) -> TokenizedPrompt:
    if not (isinstance(prompt, Mapping) and "encoder_prompt" in prompt):
        return tokenize_single(spec, prompt, prefix=spec.prefix)
    if not spec.dims.has_encoder:
        raise InputError(f"{spec.name} has no encoder, so it takes no encoder_prompt. Give a plain prompt.")
    if extra := prompt.keys() - {"encoder_prompt", "decoder_prompt"}:
        raise InputError(f"A prompt with an encoder_prompt may have a decoder_prompt, but not {brief(extra.pop())}.")
    result = tokenize_single(spec, prompt["encoder_prompt"], prefix=spec.prefix)
    if prompt.get("decoder_prompt") is not None:
        decoder = tokenize_single(spec, prompt["decoder_prompt"], special_tokens=False, is_target=True)
        result.decoder_ids = decoder.token_ids
        result.notices += decoder.notices
    return result


def tokenize_single(
    spec: ModelSpec, prompt: Any, *, prefix: str = "", special_tokens: bool = True, is_target: bool = False
) -> TokenizedPrompt:
    if isinstance(prompt, Mapping):
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        special_tokens = bool(prompt.get("add_special_tokens", special_tokens))
        if (
            prompt.keys() - {"prompt", "prompt_token_ids", "add_special_tokens"}
            or not isinstance(text, str | None)
            or text is ids is None
        ):
            chat = " For messages, use chat." if "role" in prompt else ""
            raise InputError(f"A prompt is {_FORMS}, not {brief(prompt)}.{chat}")
    else:
        text, ids = (prompt, None) if isinstance(prompt, str) else (None, prompt)
    if ids is None and text is not None:
        return tokenize_text(spec, prefix + text, special_tokens=special_tokens, is_target=is_target)
    notices = (
        [Notice("not_applied", f"The task's prefix {brief(prefix)} is not put before token ids.")] if prefix else []
    )
    return TokenizedPrompt(text, _checked_ids(spec, ids), continues_text=not spec.dims.has_encoder, notices=notices)


def tokenize_text(spec: ModelSpec, text: str, *, special_tokens: bool, is_target: bool = False) -> TokenizedPrompt:
    if len(text) > (limit := _size_limit(spec)):
        raise InputError(f"The prompt has {len(text)} characters, and the limit is {limit}. Shorten or split it.")
    if not is_text(text):
        raise InputError(
            f"The prompt {brief(text)} holds half a surrogate pair, so it is not valid Unicode. "
            "Check how it was decoded."
        )
    tokenizer = spec.tokenizer
    ids = (tokenizer.encode_target if is_target else tokenizer.encode)(text, special_tokens)
    if ids and max(ids) >= spec.dims.vocab_size:
        raise InputError(
            f"The tokenizer gives the id {max(ids)}, but this model's ids run from 0 to {spec.dims.vocab_size - 1}. "
            "Use the tokenizer that the model was trained with."
        )
    notices = []
    if tokenizer.unk_token_id in ids and (unknown := tokenizer.unknown_in(text)):
        shown = ", ".join(map(brief, unknown[:8])) + (" and more" if len(unknown) > 8 else "")
        words = f"The tokenizer cannot spell {shown}: the model sees its unknown token there."
        notices.append(Notice("unknown_tokens", words))
    return TokenizedPrompt(text, ids, continues_text=not spec.dims.has_encoder, notices=notices)


def _size_limit(spec: ModelSpec) -> int:
    return max(_MIN_CHARACTER_LIMIT, _CHARACTERS_PER_TOKEN * spec.max_model_len)


def _checked_ids(spec: ModelSpec, given: Any) -> list[int]:
    ids = to_python(given)
    if not isinstance(ids, list | tuple | range):
        raise InputError(f"A prompt is {_FORMS}, not {brief(given)}.")
    if len(ids) > (limit := _size_limit(spec)):
        raise InputError(f"The prompt has {len(ids)} ids, and the limit is {limit}. Shorten or split it.")
    vocab_size = spec.dims.vocab_size
    for token in ids:
        is_integer = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not is_integer or not 0 <= token < vocab_size:
            chat = " For messages, use chat." if isinstance(token, Mapping) else ""
            raise InputError(
                f"The prompt has the id {brief(token)}, but this model's ids run from 0 to {vocab_size - 1}.{chat}"
            )
    return list(map(int, ids))
