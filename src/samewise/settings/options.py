"""Every option of an engine, declared once: the keywords of `LLM`, and the CLI's flags."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from samewise.errors import InputError, brief, suggestion
from samewise.settings.fields import BY_ANY_NAME, LOGPROBS_MODE, SEED
from samewise.settings.kinds import DEVICE, FLAG, MAPPING, declare, fields_of, integer, one_of, pop_options, text
from samewise.settings.layers import SYSTEMS

_DTYPES = {"float": "float32", "fp32": "float32", "bf16": "bfloat16", "half": "float16", "fp16": "float16"}
_DTYPES |= {f"torch.{name}": name for name in ("float32", "bfloat16", "float16")}
_LOCATION = text(words="a hub id or a folder")


# fmt: off
@dataclass(frozen=True)
class ModelOptions:
    """Those that shape what a request means."""

    revision: str | None = declare(text(), None, "A branch, tag or commit on the hub.")
    download_dir: str | None = declare(text(words="a folder"), None,
        "Where downloads from the hub are kept. Unset: the hub's own cache.")
    trust_remote_code: bool = declare(FLAG, False,
        "Taken for vLLM's sake. samewise never runs a model's own code, and refuses a model that needs it.")
    adapter: str | None = declare(_LOCATION, None, "A PEFT LoRA adapter, merged as the model loads.")
    tokenizer: str | None = declare(_LOCATION, None, "Take the tokenizer from another hub id or folder.")
    tokenizer_revision: str | None = declare(text(), None, "The revision of that tokenizer.")
    chat_template: str | None = declare(text(1 << 20), None, "A Jinja template, or its file, in place of the model's.")
    generation_config: str = declare(text(words="auto, none, vllm or a path"), "auto",
        "The model layer: auto for the model's file, none (or vllm) to skip it, or a file or folder to use.")
    override_generation_config: dict[str, Any] | None = declare(MAPPING, None,
        "Settings that go above the model's, and below a request's.")
    defaults: str = declare(one_of(*SYSTEMS), "samewise", "Whose built-in defaults to use.")
    task: str | None = declare(text(), None, "An entry of config.json's task_specific_params, with its prefix.")
    max_model_len: int | None = declare(integer(1), None,
        "The most tokens in a sequence. Unset: the model's limit; 4096 for T5.")
    logprobs_mode: str = declare(LOGPROBS_MODE, "raw_logprobs", "The default for requests.")
    rollout: bool = declare(FLAG, False,
        "Sample from the model's own distribution: no model or override layer, temperature 1, temperature_logprobs, "
        "and no built-in length.")
    rollout_max_tokens: int | None = declare(integer(1), None,
        "In rollout mode, the length of a request that gives none.")


@dataclass(frozen=True)
class RunOptions:
    """Those that say how the model runs."""

    backend: str = declare(one_of("auto", "cpu", "torch", "transformers"), "auto",
        "What runs the model. auto is cpu, or transformers for a family that samewise lacks.")
    device: str | None = declare(DEVICE, None, "Where PyTorch runs. A GPU makes auto take the torch backend.")
    dtype: str = declare(one_of("auto", "float32", "bfloat16", "float16", spellings=_DTYPES), "auto",
        "auto loses nothing. Any other type rounds the weights to it, and on torch the products' inputs too.")
    quantization: str | None = declare(one_of("int8"), None,
        "Round weights and activations to 8 bits, and the cache to 16. Faster, but not transformers' answer.")
    threads: int | None = declare(integer(1, 1024), None,
        "Compute threads. Unset: the cores that this process may use.")
    max_num_seqs: int = declare(integer(1), 256, "The most sequences that run at once.")
    max_num_batched_tokens: int = declare(integer(1, 1 << 16), 512, "The tokens in one step.")
    kv_cache_memory_bytes: int | None = declare(integer(1, 1 << 60), None,
        "The cache's limit. Unset: a quarter of the RAM, or half a GPU's.")
    enable_prefix_caching: bool = declare(FLAG, True, "Reuse the work on prompts and sources that come again.")
    enable_vocabulary_screening: bool = declare(FLAG, True,
        "Compute only the logits that can win, where that is enough. No output changes.")
    enable_speculation: bool = declare(FLAG, True,
        "In a small batch, try out tokens that the text so far suggests. No output changes.")
    seed: int | None = declare(SEED, None, "Fixes the seeds that requests without one draw.")
# fmt: on


@dataclass(frozen=True)
class EngineConfig(RunOptions, ModelOptions):
    """A value for every option."""


OPTIONS = {option.name: option for option in fields_of(EngineConfig)}

# vLLM's options that change nothing here.
_HARMLESS = (
    *("enforce_eager", "gpu_memory_utilization", "swap_space", "cpu_offload_gb", "block_size", "disable_log_stats"),
    *("enable_chunked_prefill", "disable_custom_all_reduce", "compilation_config", "max_logprobs", "enable_sleep_mode"),
)
# Those that are harmless at one value, and what to say of any other.
_LACKING: dict[str, tuple[Any, str]] = {
    "tensor_parallel_size": (1, "samewise has no tensor parallelism. Run one engine for each machine."),
    "pipeline_parallel_size": (1, "samewise has no pipeline parallelism. Run one engine for each machine."),
    "skip_tokenizer_init": (False, "samewise needs a tokenizer. Name one with `tokenizer`."),
    "enable_lora": (False, "samewise does not switch adapters. Give one as `adapter`."),
    "hf_overrides": ({}, "samewise reads config.json as it is. Edit a copy of the model."),
    "hf_token": (None, "samewise takes the hub's login. Set HF_TOKEN, or run `hf auth login`."),
    "tokenizer_mode": ("auto", "samewise has one tokenizer. Leave it out."),
    "load_format": ("auto", "samewise finds the format itself. Leave it out."),
}


def read_options(given: Mapping[str, Any]) -> EngineConfig:
    """None is unset."""
    others = dict(given)
    config = pop_options(EngineConfig, others)
    for name, value in others.items():
        if name not in _HARMLESS and name not in _LACKING:
            hint = " It is a request's setting: pass it to generate, or in override_generation_config."
            raise InputError(
                f"There is no option {brief(name)}.{hint if name in BY_ANY_NAME else suggestion(name, OPTIONS)}"
            )
        if name in _LACKING and value is not None and value != _LACKING[name][0]:
            shown = name if name == "hf_token" else f"{name}={brief(value)}"
            raise InputError(f"{shown} is not supported: {_LACKING[name][1]}")
    if config.rollout_max_tokens and not config.rollout:
        raise InputError("rollout_max_tokens needs rollout. Otherwise put max_tokens in override_generation_config.")
    if config.rollout and given.get("logprobs_mode") is None:
        return replace(config, logprobs_mode="temperature_logprobs")
    return config


def is_option(name: str) -> bool:
    """Of the engine's, and not a request's setting as well."""
    return name in (*OPTIONS, *_HARMLESS, *_LACKING) and name not in BY_ANY_NAME
