"""Names that other engines take and that are not settings here."""

from collections.abc import Iterable
from typing import Any

from samewise.errors import InputError, brief, suggestion
from samewise.settings.kinds import to_python

# Keys that change transformers' tokens and not ours, with the values at which they do nothing.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    **dict.fromkeys(("max_time", "dola_layers"), ()),
    **dict.fromkeys(("constraints", "force_words_ids", "watermarking_config"), ([], {})),
}
_CALLBACK = "It is no setting, but a keyword of LLM's generate, chat and stream."
# Names that other engines take: the values that change nothing, and what to do instead of any other.
FOREIGN: dict[str, tuple[tuple[Any, ...], str]] = {
    "logits_processor": (([],), f"{_CALLBACK} Elsewhere, use logit_bias, bad_words or structured_outputs."),
    "logits_processors": (([],), "Give LLM.generate a logits_processor in transformers' form, or use logit_bias."),
    "prefix_allowed_tokens_fn": ((), f"{_CALLBACK} Elsewhere, use allowed_token_ids or structured_outputs."),
    "stopping_criteria": (([],), f"{_CALLBACK} Elsewhere, use stop or stop_token_ids."),
    "streamer": ((), "Use LLM.stream."),
    "output_kind": ((), "Use LLM.stream for pieces."),
    "guided_decoding": ((), "Use structured_outputs."),
    "extra_args": (({},), "Leave it out."),
    "lora_request": ((), "It is a keyword of LLM's methods. To a server, send the adapter's name as model."),
    "tokenization_kwargs": (({},), "Use truncate_prompt_tokens, or pass token ids."),
    "spaces_between_special_tokens": ((True,), "Leave it out."),
    "truncation": (
        (False, "do_not_truncate"),
        "Give truncate_prompt_tokens the tokenizer's model_max_length, to which transformers cuts: 512 for T5.",
    ),
    **{name: (neutral, "Leave it out.") for name, neutral in UNIMPLEMENTED.items()},
    "use_cache": ((True, False), "Leave it out."),
}
# Switches of transformers' `generate`, and the settings that each stands for when it is on.
SHORTHANDS: dict[str, dict[str, Any]] = {
    "output_scores": {"logprobs": 0, "logprobs_mode": "processed_logprobs"},
    "output_logits": {"logprobs": 0},
    "return_dict_in_generate": {},
}
# Its other arguments, in the form of FOREIGN. None: any value is harmless. No server takes them.
_TRANSFORMERS_ONLY: dict[str, tuple[tuple[Any, ...] | None, str]] = {
    # These change only how it computes, or say where a GenerationConfig came from.
    **dict.fromkeys(
        (
            *("tokenizer", "synced_gpus", "low_memory", "prefill_chunk_size", "compile_config", "disable_compile"),
            *("max_cache_len", "continuous_batching_config", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
            *("_from_model_config", "transformers_version"),
        ),
        (None, ""),
    ),
    "cache_implementation": (
        ("dynamic", "static", "offloaded", "offloaded_static", "sliding_window", "hybrid", "paged"),
        "Leave it out.",
    ),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), ((False,), "It gives tokens and logprobs only.")),
    **dict.fromkeys(("inputs_embeds", "encoder_outputs", "position_ids"), ((), "Give texts or token ids.")),
    **dict.fromkeys(
        ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"),
        ((), "It belongs to the prompts, so only LLM.generate, stream and score take it, as a keyword."),
    ),
    "forced_decoder_ids": (
        ([],),
        "Give LLM.generate decoder_input_ids, or use tgt_lang for a language's token. Whisper takes language and task.",
    ),
    "padding": ((False, "do_not_pad"), "Leave it out: prompts are batched without padding."),
    "return_tensors": ((False,), "Leave it out: each output has a list of token_ids."),
    "past_key_values": ((), "Give the whole prompt: the engine reuses its earlier work by itself."),
    **dict.fromkeys(
        (
            *("assistant_model", "assistant_tokenizer", "num_assistant_tokens", "num_assistant_tokens_schedule"),
            *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight", "is_assistant"),
            *("assistant_lookbehind", "target_lookbehind", "speculation_type", "use_mtp"),
        ),
        ((False,), "Leave it out: the engine speculates by itself, or with the model in speculative_config."),
    ),
    **dict.fromkeys(
        ("negative_prompt_ids", "negative_prompt_attention_mask", "custom_generate", "cache_config"),
        ((), "Leave it out."),
    ),
}


def check_foreign(name: Any, value: Any, settings: Iterable[str]) -> None:
    if (entry := FOREIGN.get(name) or _TRANSFORMERS_ONLY.get(name)) is None:
        raise InputError(f"There is no setting {brief(name)}.{suggestion(str(name), settings)}")
    harmless, advice = entry
    if value is not None and harmless is not None and to_python(value) not in harmless:
        raise InputError(f"samewise does not support {name}. {advice}")
