"""The options of vLLM that samewise does not have. Each is either harmless, or refused by name."""

from collections.abc import Mapping
from typing import Any

from samewise.errors import InputError, brief

Lacking = Mapping[str, tuple[tuple[Any, ...], str]]
"""For each name: the values that change nothing, and what to say of any other."""

# They tune memory, speed or logs, concern images, or turn on what is always on here.
HARMLESS = (
    *("enforce_eager", "swap_space", "cpu_offload_gb", "block_size", "disable_log_stats"),
    *("enable_chunked_prefill", "disable_custom_all_reduce", "compilation_config", "max_logprobs", "enable_sleep_mode"),
    *("distributed_executor_backend", "enable_expert_parallel", "attention_backend"),
    *("max_seq_len_to_capture", "cudagraph_capture_sizes", "max_cudagraph_capture_size", "optimization_level"),
    *("num_gpu_blocks_override", "num_scheduler_steps", "long_prefill_token_threshold", "prefix_caching_hash_algo"),
    *("disable_cascade_attn", "max_parallel_loading_workers"),
    *("safetensors_load_strategy", "guided_decoding_backend", "max_loras", "max_lora_rank", "max_cpu_loras"),
    *("limit_mm_per_prompt", "mm_processor_cache_gb", "mm_encoder_tp_mode", "allowed_local_media_path"),
    *("language_model_only", "code_revision", "enable_lora", "fully_sharded_loras", "enable_auto_tool_choice"),
)
# To vLLM a task is a kind of model, and these ask for one that generates.
IDLE_TASKS = ("generate", "auto")
_STORED_QUANTIZATIONS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "gguf")

_CONFIG = "samewise reads config.json as it is. Edit a copy of the model."
_GENERATES = "samewise only generates text. Leave it out."
LACKING: Lacking = {
    **{
        f"{kind}_parallel_size": ((1,), f"samewise has no {kind} parallelism. Run one engine for each machine.")
        for kind in ("tensor", "pipeline", "data")
    },
    "skip_tokenizer_init": ((False,), "samewise needs a tokenizer. Name one with `tokenizer`."),
    **dict.fromkeys(("hf_overrides", "hf_config_path", "rope_scaling", "rope_theta"), (({},), _CONFIG)),
    "disable_sliding_window": ((False,), _CONFIG),
    "config_format": (("auto", "hf"), "samewise reads transformers' config.json. Leave it out."),
    "hf_token": ((), "samewise takes the hub's login. Set HF_TOKEN, or run `hf auth login`."),
    "tokenizer_mode": (("auto", "hf"), "samewise has one tokenizer. Leave it out."),
    "load_format": (("auto", "safetensors", "hf", "gguf"), "samewise finds the format itself. Leave it out."),
    "kv_cache_dtype": (("auto",), "samewise has no 8-bit cache. quantization int8 halves its size."),
    "model_impl": (("auto", "vllm"), "Choose what runs the model with `backend`."),
    "runner": (("auto", "generate"), _GENERATES),
    "convert": (("auto", "none"), _GENERATES),
    "scheduling_policy": (("fcfs", "priority"), "samewise has one policy, which takes priorities. Leave it out."),
    "structured_outputs_config": (({},), "samewise has one library for grammars, with no options. Leave it out."),
}


def names_a_storage(quantization: object) -> bool:
    """To vLLM these values say how the checkpoint is stored, which samewise reads from the checkpoint."""
    return isinstance(quantization, str) and quantization.lower() in _STORED_QUANTIZATIONS


def refuse_lacking(name: str, value: Any, lacking: Lacking = LACKING, spelling: str = "") -> None:
    """`spelling` is the name as the user wrote it."""
    if name in lacking and value is not None and value not in lacking[name][0]:
        shown = "" if name == "hf_token" or (spelling and value is True) else f"={brief(value)}"
        raise InputError(f"{spelling or name}{shown} is not supported: {lacking[name][1]}")
