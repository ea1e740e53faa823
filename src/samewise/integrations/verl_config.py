"""What verl's rollout and model configs mean for the engine. It needs no verl, unlike the plugin's package."""

from typing import Any

from samewise.settings.options import OPTIONS

# The fields that verl's own engines read and ours does not, with verl's defaults.
_IDLE = {
    **dict.fromkeys(("enable_chunked_prefill", "disable_log_stats", "enable_sleep_mode"), True),
    **dict.fromkeys(("enforce_eager", "enable_rollout_routing_replay"), False),
    **dict.fromkeys(("cudagraph_capture_sizes", "standalone_gpu_memory_utilization", "quantization_config_file")),
    "load_format": "dummy",
    "scheduling_policy": "fcfs",
}
_OWN = "+actor_rollout_ref.rollout.engine_kwargs.samewise"


def engine_options(rollout: Any, model: Any) -> tuple[dict[str, Any], list[str]]:
    """`LLM`'s options, and a sentence on each field that is not applied.

    verl's defaults cannot be told from a user's choice. The two that would change the samples are named, not applied.
    """
    own = dict((rollout.engine_kwargs or {}).get("samewise") or {})
    largest_step = OPTIONS["max_num_batched_tokens"].kind.limits["le"]
    is_on_gpu = str(own.get("device") or ("cuda" if own.get("backend") == "torch" else "cpu")).startswith("cuda")
    options = {
        "tokenizer": model.local_tokenizer_path,
        "chat_template": model.custom_chat_template,
        "dtype": None if rollout.dtype == "bfloat16" else rollout.dtype,
        "logprobs_mode": None if rollout.logprobs_mode == "processed_logprobs" else rollout.logprobs_mode,
        "quantization": rollout.quantization,
        "gpu_memory_utilization": rollout.gpu_memory_utilization if is_on_gpu else None,
        "max_num_seqs": rollout.max_num_seqs,
        "max_num_batched_tokens": min(rollout.max_num_batched_tokens, largest_step),
        "enable_prefix_caching": rollout.enable_prefix_caching,
        "rollout_max_tokens": rollout.response_length,
    }
    has_rules = rollout.top_k > 0 or rollout.top_p < 1 or rollout.repetition_penalty != 1
    notes = []
    for field, is_unapplied, instead, option in (
        ("dtype", rollout.dtype == "bfloat16", "the weights stay as the trainer sends them", "dtype"),
        ("gpu_memory_utilization", not is_on_gpu, "the engine runs on the CPU", "kv_cache_memory_bytes"),
        (
            "logprobs_mode",
            has_rules and rollout.logprobs_mode == "processed_logprobs",
            "logprobs are taken before filters and penalties, as the trainer takes them",
            "logprobs_mode",
        ),
    ):
        if is_unapplied and option not in own:
            notes.append(f"rollout.{field}={getattr(rollout, field)} is not applied: {instead}. Set {_OWN}.{option}.")
    if rollout.max_num_batched_tokens > largest_step:
        notes.append(f"rollout.max_num_batched_tokens shrank to samewise's limit of {largest_step}.")
    if idle := _idle_fields(rollout, model):
        notes.append(f"These fields of verl have no effect in samewise: {', '.join(idle)}.")
    return options | own | {"rollout": True}, notes


def _idle_fields(rollout: Any, model: Any) -> list[str]:
    engines = (rollout.engine_kwargs or {}).items()
    return [
        *(f"rollout.{name}" for name, default in _IDLE.items() if getattr(rollout, name) != default),
        *(f"rollout.engine_kwargs.{name}" for name, given in engines if given and name != "samewise"),
        *(f"model.override_config.{name}" for name in model.override_config or ()),
    ]
