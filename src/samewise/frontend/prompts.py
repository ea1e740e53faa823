"""Reads the forms of a prompt into token ids."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from samewise.errors import InputError, Notice, brief
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.padding import IGNORED_LABEL, masked, unpadded
from samewise.settings.kinds import is_text, to_python
from samewise.settings.lengths import UncountedLengthError

Role = Literal["prompt", "decoder_prompt", "target"]

TRUNCATE = "Shorten it, or pass truncate_prompt_tokens=-1"
_MIN_CHARACTER_LIMIT, _CHARACTERS_PER_TOKEN = 1 << 20, 64
_TOKENS_AT_A_CUT = 512  # Far more than cutting a text can add, by splitting a word or a special token.
_FORMS = 'a text, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}'
_KEYS = {"prompt", "prompt_token_ids", "attention_mask", "add_special_tokens"}


@dataclass
class TokenizedPrompt:
    text: str | None
    token_ids: list[int]
    """For an encoder-decoder, the source."""
    decoder_ids: list[int] = field(default_factory=list)
    continues_text: bool = False
    """Whether the output is read as going on from a plain text."""
    notices: list[Notice] = field(default_factory=list)


def tokenize_prompt(spec: ModelSpec, prompt: Any, *, must_fit: bool = False) -> TokenizedPrompt:
    """With `must_fit`, a text that is far beyond the context is refused before it is tokenized whole."""
    if not (isinstance(prompt, Mapping) and "encoder_prompt" in prompt):
        return tokenize_single(spec, prompt, prefix=spec.prefix, must_fit=must_fit)
    if not spec.dims.has_encoder:
        raise InputError(
            f"{spec.name} has no encoder, so it takes no encoder_prompt or decoder_input_ids. Give a plain one."
        )
    if extra := prompt.keys() - {"encoder_prompt", "decoder_prompt"}:
        raise InputError(f"A prompt with an encoder_prompt may have a decoder_prompt, but not {brief(extra.pop())}.")
    result = tokenize_single(spec, prompt["encoder_prompt"], prefix=spec.prefix, must_fit=must_fit)
    if prompt.get("decoder_prompt") is not None:
        decoder = tokenize_single(
            spec, prompt["decoder_prompt"], special_tokens=False, role="decoder_prompt", must_fit=True
        )
        result.decoder_ids = decoder.token_ids
        result.continues_text = not spec.tokenizer.special_ids.issuperset(decoder.token_ids)
        result.notices += decoder.notices
    return result


def tokenize_single(
    spec: ModelSpec,
    prompt: Any,
    *,
    prefix: str = "",
    special_tokens: bool = True,
    role: Role = "prompt",
    must_fit: bool = False,
) -> TokenizedPrompt:
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    parts = prompt if isinstance(prompt, Mapping) else {key: prompt}
    text, ids, mask = parts.get("prompt"), parts.get("prompt_token_ids"), parts.get("attention_mask")
    has_content = ids is not None or (text is not None and mask is None)
    if "multi_modal_data" in parts:
        raise InputError("samewise takes only text, so no multi_modal_data such as an image. Leave it out.")
    if parts.keys() - _KEYS or not isinstance(text, str | None) or not has_content:
        chat = " For messages, use chat." if "role" in parts else ""
        raise InputError(f"A prompt is {_FORMS}, not {brief(prompt)}.{chat}")
    if ids is None and text is not None:
        special_tokens = bool(parts.get("add_special_tokens", special_tokens))
        return tokenize_text(spec, prefix + text, special_tokens=special_tokens, role=role, must_fit=must_fit)
    ids, notices = _read_ids(spec, ids, mask, role)
    if prefix:
        notices.append(Notice("not_applied", f"The task's prefix {brief(prefix)} is not put before token ids."))
    return TokenizedPrompt(text, ids, continues_text=not spec.dims.has_encoder, notices=notices)


def tokenize_text(
    spec: ModelSpec, text: str, *, special_tokens: bool, role: Role = "prompt", must_fit: bool = False
) -> TokenizedPrompt:
    check_size(spec, text)
    if not is_text(text):
        raise InputError(
            f"The prompt {brief(text)} holds half a surrogate pair, so it is not valid Unicode. "
            "Check how it was decoded."
        )
    tokenizer = spec.tokenizer
    encode = tokenizer.encode if role == "prompt" else tokenizer.encode_target
    if must_fit:
        _refuse_by_its_start(spec, text, encode, role)
    ids = encode(text, special_tokens)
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


def size_limit(spec: ModelSpec) -> int:
    """The most characters or ids in a prompt, whatever is to be done with it."""
    return max(_MIN_CHARACTER_LIMIT, _CHARACTERS_PER_TOKEN * spec.max_model_len)


def check_size(spec: ModelSpec, prompt: Sized) -> None:
    if len(prompt) > (limit := size_limit(spec)):
        unit = "characters" if isinstance(prompt, str) else "ids"
        raise InputError(f"The prompt has {len(prompt)} {unit}, and the limit is {limit}. Shorten or split it.")


def fix_for_length(spec: ModelSpec, role: Role) -> str:
    can_grow = spec.dims.has_encoder and not spec.dims.has_fixed_positions
    return (TRUNCATE if role == "prompt" else "Shorten it") + (", or raise max_model_len" if can_grow else "")


def _refuse_by_its_start(spec: ModelSpec, text: str, encode: Callable[[str, bool], list[int]], role: Role) -> None:
    """Tokenizes ever longer starts of the text, which together are shorter than it."""
    too_many = spec.max_model_len + _TOKENS_AT_A_CUT
    length = 8 * too_many
    while 2 * length <= len(text):
        start = spec.tokenizer.settled_start(text, length)
        if (count := len(encode(start, False))) > too_many:
            name = "source" if role == "prompt" and spec.dims.has_encoder else role.replace("_", " ")
            raise UncountedLengthError(
                f"The {name} has {count} tokens in the first {len(start)} of its {len(text)} characters, "
                f"and the limit is {spec.max_model_len}. {fix_for_length(spec, role)}.",
                spec.max_model_len,
                count - _TOKENS_AT_A_CUT,
            )
        length *= 4


def _read_ids(spec: ModelSpec, given: Any, mask: Any, role: Role) -> tuple[list[int], list[Notice]]:
    ids = to_python(given)
    if not isinstance(ids, list | tuple | range):
        raise InputError(f"A prompt is {_FORMS}, not {brief(given)}.")
    check_size(spec, ids)
    ids = list(ids) if mask is None else masked(spec, list(ids), mask)
    while role == "target" and ids and to_python(ids[-1]) == IGNORED_LABEL:
        ids.pop()
    ids = _checked_ids(spec, ids, "target" if role == "target" else "prompt")
    return unpadded(spec, ids, has_start_token=role == "decoder_prompt") if mask is None else (ids, [])


def _checked_ids(spec: ModelSpec, ids: list[Any], what: str) -> list[int]:
    vocab_size = spec.dims.vocab_size
    for token in ids:
        is_integer = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not is_integer or not 0 <= token < vocab_size:
            advice = " For messages, use chat." if isinstance(token, Mapping) else ""
            if is_integer and token == IGNORED_LABEL:
                advice = " It may only pad the end of a target. Put what is not to be scored in the prompt."
            raise InputError(
                f"The {what} has the id {brief(token)}, but this model's ids run from 0 to {vocab_size - 1}.{advice}"
            )
    return list(map(int, ids))
