"""Which family runs a config.json."""

from collections.abc import Mapping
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


def family_of(config: Mapping[str, Any]) -> type[Family] | None:
    return _FAMILIES.get(str(config.get("model_type")))


def obstacle(config: Mapping[str, Any]) -> str | None:
    """What keeps the model off samewise's kernels, if anything."""
    model_type = config.get("model_type")
    if not (family := family_of(config)):
        return f"the model_type {brief(model_type)}"
    key = family.unsupported(config)
    return key and f"the model_type {model_type} with {key}={brief(config[key])}"


def describe(name: str, config: Mapping[str, Any]) -> Family:
    """The model that this config.json describes."""
    if lacking := obstacle(config):
        raise LoadError(
            f"{name} has {lacking}, and this backend runs only {', '.join(_FAMILIES)}. Use the transformers backend."
        )
    if isinstance(quantization := config.get("quantization_config"), dict):
        method = brief(quantization.get("quant_method"))
        raise LoadError(f"{name} is quantized with {method}, which samewise does not read. Use the original model.")
    try:
        family = _FAMILIES[config["model_type"]].model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{'.'.join(map(str, problem['loc']))} = {brief(problem['input'])}: " if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        raise LoadError(f"The config.json of {name} cannot be used ({where}{reason}). Mend that file.") from error
    if family.dims.num_layers * family.dims.num_kv_heads * family.dims.head_dim > _MOST_KEY_VALUES:
        raise LoadError(f"The config.json of {name} has too many layers, or too wide ones. Mend that file.")
    return family
