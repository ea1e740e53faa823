"""Every option of an engine, declared once: the keywords of `LLM`, and the CLI's flags."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from samewise.errors import InputError, brief, suggestion
from samewise.settings.fields import BY_ANY_NAME, LOGPROBS_MODE, SEED
from samewise.settings.kinds import (
    DEVICE,
    FLAG,
    MAPPING,
    Kind,
    declare,
    fields_of,
    integer,
    number,
    one_of,
    pop_options,
    text,
)
from samewise.settings.layers import SYSTEMS
from samewise.settings.speculative import SPECULATIVE, read_speculative
from samewise.settings.vllm_options import HARMLESS, IDLE_TASKS, LACKING, names_a_storage, refuse_lacking

SHARED_STEP_SECONDS = 0.08
SERVER_PREFIX_CACHE_TOKENS = 8192
GPU_STEP_TOKENS = 2048

_DTYPES = {"float": "float32", "fp32": "float32", "bf16": "bfloat16", "half": "float16", "fp16": "float16"}
_DTYPES |= {f"torch.{name}": name for name in ("float32", "bfloat16", "float16")}
_LOCATION = text(words="a hub id or a folder")
_SUFFIXED = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])")


def _size(high: int, *, automatic: tuple[Any, ...] = ()) -> Kind[Any]:
    """As in vLLM, 8k is 8,000 and 8K is 8,192. The `automatic` values leave the option unset."""
    plain = integer(1, high)

    def prepare(value: Any) -> Any:
        if isinstance(value, str) and (match := _SUFFIXED.fullmatch(value)):
            base, power = 1000 if match[2].islower() else 1024, "kmgt".index(match[2].lower()) + 1
            return int(Fraction(match[1]) * base**power)
        return None if value in automatic else plain.prepare(value)

    words = f"{plain.words}, or one such as 8k or 8K{', or auto' if automatic else ''}"
    return replace(plain, words=words, annotation=int | None, prepare=prepare)


def _as_lora_modules(value: Any) -> dict[Any, Any]:
    """A mapping, or vLLM's entries: NAME=PATH, or a JSON object with a name and a path."""
    if isinstance(value, Mapping):
        return {name: os.fspath(path) for name, path in value.items()}
    modules: dict[Any, Any] = {}
    for entry in [value] if isinstance(value, str) else value:
        fields = json.loads(entry) if str(entry).lstrip().startswith("{") and isinstance(entry, str) else entry
        name, path = (fields.get("name"), fields.get("path")) if isinstance(fields, dict) else str(fields).split("=", 1)
        if modules.setdefault(name, path) != path:
            raise ValueError
    return modules


_VARIABLES = replace(MAPPING, words='a mapping of variables, such as {"enable_thinking": false}')
_LORA_MODULES = Kind[dict[str, str]](
    "texts", "NAME=PATH for each adapter, with no name twice", dict, prepare=_as_lora_modules, items=(text(), text())
)


# fmt: off
@dataclass(frozen=True)
class ModelOptions:
    """Those that shape what a request means."""

    revision: str | None = declare(text(), None, "A branch, tag or commit on the hub.")
    gguf_file: str | None = declare(text(words="a file's name"), None,
        "The GGUF file to load from the model's repository or folder.")
    download_dir: str | None = declare(text(words="a folder"), None,
        "Where downloads from the hub are kept. Unset: the hub's own cache.")
    trust_remote_code: bool = declare(FLAG, False,
        "Taken for vLLM's sake. samewise never runs a model's own code, and refuses a model that needs it.")
    adapter: str | None = declare(_LOCATION, None, "A PEFT LoRA adapter, merged as the model loads.")
    lora_modules: dict[str, str] | None = declare(_LORA_MODULES, None,
        "LoRA adapters that a request may choose by name, as NAME=PATH or in Python as a dict.")
    tokenizer: str | None = declare(_LOCATION, None, "Take the tokenizer from another hub id or folder.")
    tokenizer_revision: str | None = declare(text(), None, "The revision of that tokenizer.")
    chat_template: str | None = declare(text(1 << 20), None, "A Jinja template, or its file, in place of the model's.")
    default_chat_template_kwargs: dict[str, Any] | None = declare(_VARIABLES, None,
        "Variables for the chat template, beneath each request's chat_template_kwargs.")
    tool_call_parser: str | None = declare(text(), None,
        "The format of tool calls, by vLLM's name for it. Unset: the one that the model's files show.")
    reasoning_parser: str | None = declare(text(), None,
        "The format of reasoning, by vLLM's name for it, or none to leave it in the content. Unset: as the files show.")
    generation_config: str = declare(text(words="auto, none, vllm or a path"), "auto",
        "The model layer: auto for the model's file, none (or vllm) to skip it, or a file or folder to use.")
    override_generation_config: dict[str, Any] | None = declare(MAPPING, None,
        "Settings that go above the model's, and below a request's.")
    defaults: str = declare(one_of(*SYSTEMS), "samewise", "Whose built-in defaults to use.")
    task: str | None = declare(text(), None, "An entry of config.json's task_specific_params, with its prefix.")
    max_model_len: int | None = declare(_size(1 << 24, automatic=("auto", -1)), None,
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
    quantization: str | None = declare(one_of("int8", "int4"), None,
        "Round the weights to 8 or 4 bits, activations to 8 and the cache to 16. Faster, but not transformers' answer. "
        "In int8, a quantized checkpoint keeps its weights.")
    threads: int | None = declare(integer(1, 1024), None,
        "Compute threads. Unset: the cores that this process may use.")
    max_num_seqs: int = declare(integer(1), 256, "The most sequences that run at once.")
    max_num_batched_tokens: int = declare(_size(1 << 16), 512,
        f"The tokens in one step. On a GPU the default is {GPU_STEP_TOKENS}.")
    max_step_seconds: float | None = declare(number(gt=0, le=3600), None,
        f"About how long a step may take beyond one token for each call. Unset: {SHARED_STEP_SECONDS} in a server or "
        "while calls share the engine, and otherwise no limit.")
    kv_cache_memory_bytes: int | None = declare(_size(1 << 60), None,
        "The cache's limit. Unset: a quarter of the RAM, or half of what is free on a GPU.")
    gpu_memory_utilization: float | None = declare(number(gt=0, le=1), None,
        "The share of a GPU's memory for the weights, a step's work and the cache together. It sizes the cache, "
        "unless kv_cache_memory_bytes does.")
    async_scheduling: bool = declare(FLAG, False,
        "On the torch backend, plan each step while the device runs the last. No output changes.")
    enable_prefix_caching: bool = declare(FLAG, True, "Reuse the work on prompts and sources that come again.")
    prefix_cache_tokens: int | None = declare(_size(1 << 40), None,
        "How many tokens of finished requests stay cached for later ones, if that is more than 256 MB holds. "
        f"Unset: {SERVER_PREFIX_CACHE_TOKENS} in a server.")
    enable_vocabulary_screening: bool = declare(FLAG, True,
        "Compute only the logits that can win, where that is enough. No output changes.")
    enable_speculation: bool = declare(FLAG, True,
        "In a small batch, verify draft tokens from the text so far, or from a 4-bit copy of the model. "
        "No output changes.")
    speculative_config: dict[str, Any] | None = declare(SPECULATIVE, None,
        "A smaller model with the same vocabulary, to draft in place of that copy. No output changes.")
    use_tqdm_on_load: bool = declare(FLAG, True, "On a terminal, show a progress bar while a large model loads.")
    seed: int | None = declare(SEED, None, "Fixes the seeds that requests without one draw.")
# fmt: on


@dataclass(frozen=True)
class EngineConfig(RunOptions, ModelOptions):
    """A value for every option."""


OPTIONS = {option.name: option for option in fields_of(EngineConfig)}


def read_options(given: Mapping[str, Any]) -> EngineConfig:
    """None is unset."""
    others = dict(given)
    if others.get("task") in IDLE_TASKS:
        del others["task"]
    if names_a_storage(others.get("quantization")):
        del others["quantization"]
    config = pop_options(EngineConfig, others)
    for name, value in others.items():
        if name not in HARMLESS and name not in LACKING:
            hint = " It is a request's setting: pass it to generate, or in override_generation_config."
            raise InputError(
                f"There is no option {brief(name)}.{hint if name in BY_ANY_NAME else suggestion(name, OPTIONS)}"
            )
        refuse_lacking(name, value)
    read_speculative(config.speculative_config)
    if config.rollout_max_tokens and not config.rollout:
        raise InputError("rollout_max_tokens needs rollout. Otherwise put max_tokens in override_generation_config.")
    if config.rollout and given.get("logprobs_mode") is None:
        return replace(config, logprobs_mode="temperature_logprobs")
    return config


def is_option(name: str) -> bool:
    """Of the engine's, and not a request's setting as well."""
    return name in (*OPTIONS, *HARMLESS, *LACKING) and name not in BY_ANY_NAME
