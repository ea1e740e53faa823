"""Reads one prompt or many from a call, also in the form that transformers' `generate` takes: a batch of tensors."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from samewise.errors import InputError, brief
from samewise.settings.kinds import to_python

_COLUMNS = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask", "labels", "token_type_ids")


def take_prompts(prompts: Any, keywords: dict[str, Any]) -> list[Any]:
    """Removes from the keywords those that are columns of a batch, and gives each prompt its part of them."""
    columns = {name: value for name in _COLUMNS if (value := keywords.pop(name, None)) is not None}
    given = [
        each for each in (prompts, keywords.pop("inputs", None), columns.pop("input_ids", None)) if each is not None
    ]
    if len(given) > 1:
        raise InputError("The call has two sets of prompts. Give only its first argument, or only input_ids.")
    prompts = given[0] if given else None
    if _is_batch(prompts):
        return _rows_of({**prompts, **columns})
    return _rows_of({"input_ids": prompts, **columns}) if columns else as_prompts(prompts)


def as_prompts(prompts: Any) -> list[Any]:
    return [row for each in _as_list(prompts) for row in (_rows_of(each) if _is_batch(each) else [each])]


def _is_batch(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and "input_ids" in prompt


def _as_list(prompts: Any) -> list[Any]:
    prompts = to_python(prompts)
    if isinstance(prompts, str | bytes | Mapping | set | frozenset) or not isinstance(prompts, Iterable):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(to_python(prompts[0]), Integral) else prompts


def _rows_of(batch: Mapping[str, Any]) -> list[Any]:
    """As in transformers' `generate`, labels play no part."""
    for name in batch:
        if name not in _COLUMNS or name == "token_type_ids":
            raise InputError(f"The batch has {brief(name)}, which samewise does not take. Leave it out.")
    if "labels" in batch and "decoder_input_ids" in batch:
        raise InputError(
            "The batch has labels and decoder_input_ids, which a collator makes from them. "
            "Leave out decoder_input_ids, or the labels if the output should go on from those ids."
        )
    prompts = _as_list(batch["input_ids"])
    prompts = _with_masks(prompts, _column(batch, "attention_mask", len(prompts)))
    if (decoder_prompts := _column(batch, "decoder_input_ids", len(prompts))) is None:
        if "decoder_attention_mask" in batch:
            raise InputError("decoder_attention_mask needs decoder_input_ids. Give those, or leave it out.")
        return prompts
    decoder_prompts = _with_masks(decoder_prompts, _column(batch, "decoder_attention_mask", len(prompts)))
    return [{"encoder_prompt": a, "decoder_prompt": b} for a, b in zip(prompts, decoder_prompts, strict=True)]


def _column(batch: Mapping[str, Any], name: str, count: int) -> list[Any] | None:
    """One row may serve all the prompts."""
    if batch.get(name) is None:
        return None
    if len(rows := _as_list(batch[name])) not in (1, count):
        raise InputError(f"{name} has {len(rows)} rows, for {count} prompts. Give one for each.")
    return rows if len(rows) == count else rows * count


def _with_masks(prompts: list[Any], masks: list[Any] | None) -> list[Any]:
    if masks is None:
        return prompts
    if any(isinstance(prompt, str | Mapping) for prompt in prompts):
        raise InputError("An attention mask goes with rows of token ids. Leave it out: a text is never padded.")
    return [{"prompt_token_ids": ids, "attention_mask": mask} for ids, mask in zip(prompts, masks, strict=True)]
