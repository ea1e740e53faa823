"""Every option of an engine, declared once: the keywords of `LLM`, and the CLI's flags."""

from collections.abc import Mapping
from typing import Any

from samewise.errors import InputError, brief, suggestion
from samewise.settings.fields import BY_ANY_NAME, FIELDS, Field
from samewise.settings.kinds import Device, Flag, Integer, OneOf, Table, Text
from samewise.settings.layers import SYSTEMS

_DTYPES = {"float": "float32", "fp32": "float32", "bf16": "bfloat16", "half": "float16", "fp16": "float16"}
_DTYPES |= {f"torch.{name}": name for name in ("float32", "bfloat16", "float16")}

# fmt: off
# These shape what a request means; `explain` needs no others.
MEANING_OPTIONS = [
    Field("revision", Text(), None, "A branch, tag or commit on the hub."),
    Field("adapter", Text(words="a hub id or a folder"), None, "A PEFT LoRA adapter, merged as the model loads."),
    Field("tokenizer", Text(words="a hub id or a folder"), None, "Take the tokenizer from another hub id or folder."),
    Field("tokenizer_revision", Text(), None, "The revision of that tokenizer."),
    Field("chat_template", Text(1 << 20), None, "A Jinja template, or its file, in place of the model's."),
    Field("generation_config", Text(words="auto, none, vllm or a path"), "auto",
          "The model layer: auto for the model's file, none (or vllm) to skip it, or a file or folder to use."),
    Field("override_generation_config", Table(), None, "Settings that go above the model's, and below a request's."),
    Field("defaults", OneOf(*SYSTEMS), "samewise", "Whose built-in defaults to use."),
    Field("task", Text(), None, "An entry of config.json's task_specific_params, with its prefix."),
    Field("max_model_len", Integer(1), None, "The most tokens in a sequence. Unset: the model's limit; 4096 for T5."),
    Field("logprobs_mode", FIELDS["logprobs_mode"].kind, "raw_logprobs", "The default for requests."),
    Field("rollout", Flag(), False,
          "Sample from the model's own distribution: no model or override layer, temperature 1, temperature_logprobs, "
          "and no built-in length."),
    Field("rollout_max_tokens", Integer(1), None, "In rollout mode, the length of a request that gives none."),
]
RUN_OPTIONS = [
    Field("backend", OneOf("auto", "cpu", "torch", "transformers"), "auto",
          "What runs the model. auto is cpu, or transformers for a family that samewise lacks."),
    Field("device", Device(), None, "Where PyTorch runs. A GPU makes auto take the torch backend."),
    Field("dtype", OneOf("auto", "float32", "bfloat16", "float16", spellings=_DTYPES), "auto",
          "auto loses nothing. Any other type rounds the weights to it, and on torch the products' inputs too."),
    Field("quantization", OneOf("int8"), None,
          "Round weights and activations to 8 bits, and the cache to 16. Faster, but not transformers' answer."),
    Field("threads", Integer(1, 1024), None, "Compute threads. Unset: the cores that this process may use."),
    Field("max_num_seqs", Integer(1), 256, "The most sequences that run at once."),
    Field("max_num_batched_tokens", Integer(1, 1 << 16), 512, "The tokens in one step."),
    Field("kv_cache_memory_bytes", Integer(1, 1 << 60), None,
          "The cache's limit. Unset: a quarter of the RAM, or half a GPU's."),
    Field("enable_prefix_caching", Flag(), True, "Reuse the work on prompts and sources that come again."),
    Field("enable_vocabulary_screening", Flag(), True,
          "Compute only the logits that can win, where that is enough. No output changes."),
    Field("enable_speculation", Flag(), True,
          "In a small batch, try out tokens that the text so far suggests. No output changes."),
    Field("seed", FIELDS["seed"].kind, None, "Fixes the seeds that requests without one draw."),
]
# fmt: on
OPTIONS = {option.name: option for option in (*MEANING_OPTIONS, *RUN_OPTIONS)}

# vLLM's options that change nothing here.
_HARMLESS = (
    *("enforce_eager", "gpu_memory_utilization", "swap_space", "cpu_offload_gb", "block_size", "disable_log_stats"),
    *("enable_chunked_prefill", "disable_custom_all_reduce", "compilation_config", "max_logprobs", "enable_sleep_mode"),
)
# Those that are harmless at one value, and what to say of any other.
_LACKING: dict[str, tuple[Any, str]] = {
    "tensor_parallel_size": (1, "samewise has no tensor parallelism. Run one engine for each machine."),
    "pipeline_parallel_size": (1, "samewise has no pipeline parallelism. Run one engine for each machine."),
    "trust_remote_code": (False, "samewise never runs a model's own code. Leave it out."),
    "skip_tokenizer_init": (False, "samewise needs a tokenizer. Name one with `tokenizer`."),
    "enable_lora": (False, "samewise does not switch adapters. Give one as `adapter`."),
    "hf_overrides": ({}, "samewise reads config.json as it is. Edit a copy of the model."),
    "hf_token": (None, "samewise takes the hub's login. Set HF_TOKEN, or run `hf auth login`."),
    "tokenizer_mode": ("auto", "samewise has one tokenizer. Leave it out."),
    "load_format": ("auto", "samewise finds the format itself. Leave it out."),
}


def read_options(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A value for every option, and notices. None is unset."""
    values = {name: option.default for name, option in OPTIONS.items()}
    idle = []
    for name, value in given.items():
        if name not in OPTIONS and name not in _HARMLESS and name not in _LACKING:
            hint = " It is a request's setting: pass it to generate, or in override_generation_config."
            raise InputError(
                f"There is no option {brief(name)}.{hint if name in BY_ANY_NAME else suggestion(name, OPTIONS)}"
            )
        if value is None:
            continue
        if name in OPTIONS:
            values[name] = OPTIONS[name].kind.parse(name, value)
        elif name in _LACKING and value != _LACKING[name][0]:
            shown = name if name == "hf_token" else f"{name}={brief(value)}"
            raise InputError(f"{shown} is not supported: {_LACKING[name][1]}")
        else:
            idle.append(name)
    if values["rollout_max_tokens"] and not values["rollout"]:
        raise InputError("rollout_max_tokens needs rollout. Otherwise put max_tokens in override_generation_config.")
    if values["rollout"] and given.get("logprobs_mode") is None:
        values["logprobs_mode"] = "temperature_logprobs"
    return values, [f"These options of vLLM have no effect in samewise: {', '.join(idle)}."] if idle else []


def is_option(name: str) -> bool:
    """Of the engine's, and not a request's setting as well."""
    return name in (*OPTIONS, *_HARMLESS, *_LACKING) and name not in BY_ANY_NAME
