"""A transcription's settings, as transformers takes them."""

from typing import Any

import torch

from samewise.errors import InputError
from samewise.settings.fields import ALL_FIELDS
from samewise.settings.resolve import ResolvedParams
from samewise.tokenization.spoken_languages import code_of

_IN_CONFIG = (
    *("num_beams", "length_penalty", "early_stopping", "sequence_bias", "repetition_penalty", "no_repeat_ngram_size"),
    *("bad_words_ids", "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens"),
    *("renormalize_logits", "forced_bos_token_id", "forced_eos_token_id", "bos_token_id", "decoder_start_token_id"),
    *("max_initial_timestamp_index", "condition_on_prev_tokens"),
)
_LACKING = (
    *("logit_bias", "presence_penalty", "frequency_penalty", "bad_words", "allowed_token_ids", "structured_outputs"),
    *("ignore_eos", "num_beam_groups"),
)


def check_comparable(params: ResolvedParams) -> None:
    if params.do_sample or params.falls_back:
        raise InputError(
            "compare cannot judge samples, since transformers draws with another generator. "
            "Leave out the temperatures and the other sampling settings."
        )
    for name in _LACKING:
        if ALL_FIELDS[name].is_on(params.settings[name].value):
            raise InputError(
                f"transformers' Whisper has no {params.cite(name)}, so there is nothing to compare with. Leave it out."
            )


def config_values(params: ResolvedParams, context: int) -> dict[str, Any]:
    """For the model's GenerationConfig, where None switches the model's own value off. As an argument it would not."""
    values = {name: getattr(params, name) for name in _IN_CONFIG}
    counts_new = params.why_unused("max_length") and params.max_tokens
    values["max_new_tokens"] = params.max_tokens if counts_new else None
    values["max_length"] = context if params.why_unused("max_length") else params.max_length
    values["min_new_tokens"] = params.min_tokens if params.why_unused("min_length") else None
    values["min_length"] = 0 if params.why_unused("min_length") else params.min_length
    if endings := params.eos_token_id:
        values["eos_token_id"] = endings if len(endings) > 1 else endings[0]
    return values | dict.fromkeys(("language", "task", "logprob_threshold", "no_speech_threshold"))


def call_arguments(params: ResolvedParams, tokenizer: Any, *, is_multilingual: bool, is_long: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "temperature": 0.0,
        "return_timestamps": is_long or bool(params.return_timestamps),
        "return_token_timestamps": params.times_tokens,
    }
    if is_multilingual:
        arguments |= {"language": params.language and code_of(params.language), "task": params.task}
    if prompt := params.prompt_ids if not params.prompt else tokenizer.get_prompt_ids(params.prompt).tolist():
        arguments["prompt_ids"] = torch.tensor(prompt)
    for name in ("prompt_condition_type", "logprob_threshold", "no_speech_threshold"):
        if not params.why_unused(name):
            arguments[name] = getattr(params, name)
    return arguments
