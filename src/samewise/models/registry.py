"""Which family runs a config.json."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from samewise.errors import LoadError, brief
from samewise.models.bart import Bart, Mbart
from samewise.models.family import Family
from samewise.models.gemma import Gemma3
from samewise.models.gpt2 import Gpt2
from samewise.models.llama import Llama, Mistral
from samewise.models.marian import M2m100, Marian, Pegasus
from samewise.models.qwen import Qwen2, Qwen3
from samewise.models.t5 import T5, Mt5, Umt5

_MOST_KEY_VALUES = 1 << 24  # For one token.

_FAMILIES: dict[str, type[Family]] = {
    "bart": Bart,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "llama": Llama,
    "m2m_100": M2m100,
    "marian": Marian,
    "mbart": Mbart,
    "mistral": Mistral,
    "mt5": Mt5,
    "pegasus": Pegasus,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "t5": T5,
    "umt5": Umt5,
}
# transformers' classes, today's and those that old files name.
_MODEL_TYPES = {
    "BartForConditionalGeneration": "bart",
    "Gemma3ForCausalLM": "gemma3_text",
    "GPT2LMHeadModel": "gpt2",
    "LlamaForCausalLM": "llama",
    "M2M100ForConditionalGeneration": "m2m_100",
    "MarianMTModel": "marian",
    "MBartForConditionalGeneration": "mbart",
    "MistralForCausalLM": "mistral",
    "MT5ForConditionalGeneration": "mt5",
    "PegasusForConditionalGeneration": "pegasus",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "T5ForConditionalGeneration": "t5",
    "T5WithLMHeadModel": "t5",
    "UMT5ForConditionalGeneration": "umt5",
}


def family_of(config: Mapping[str, Any]) -> type[Family] | None:
    """By model_type alone, as transformers' Auto classes choose."""
    return _FAMILIES.get(str(config.get("model_type")))


def architecture_of(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def model_type_of(config: Mapping[str, Any]) -> Any:
    """A file that states none may name a class of one of our families."""
    return config.get("model_type") or _MODEL_TYPES.get(architecture_of(config))


def obstacle(config: Mapping[str, Any], max_model_len: int | None = None) -> str | None:
    """What keeps the model off samewise's kernels, if anything."""
    if not (model_type := model_type_of(config)) and architecture_of(config):
        return f"the architecture {brief(architecture_of(config))}"
    if not (family := _FAMILIES.get(str(model_type))):
        return f"the model_type {brief(model_type)}"
    if key := family.unsupported(config):
        return f"the model_type {model_type} with {key}={brief(config[key])}"
    with suppress(ValidationError):  # `describe` says what is wrong.
        if max_model_len and (lacking := family.from_config(config).unsupported_length(max_model_len)):
            return f"the model_type {model_type} with {lacking}"
    return None


def describe(
    name: str, config: Mapping[str, Any], max_model_len: int | None = None, source: str = "config.json"
) -> Family:
    """The model that this config describes. `source` is where it is stored."""
    if lacking := obstacle(config, max_model_len):
        raise LoadError(f"{name} has {lacking}, which this backend does not run. Use the transformers backend.")
    try:
        family = _FAMILIES[model_type_of(config)].from_config(config)
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{'.'.join(map(str, problem['loc']))} = {brief(problem['input'])}: " if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        raise LoadError(f"The {source} of {name} cannot be used ({where}{reason}). Mend that file.") from error
    if family.dims.num_layers * family.dims.num_kv_heads * family.dims.head_dim > _MOST_KEY_VALUES:
        raise LoadError(f"The {source} of {name} has too many layers, or too wide ones. Mend that file.")
    return family
