"""Which family runs a config.json."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from samewise.errors import LoadError, brief
from samewise.models.bart import Bart, Mbart
from samewise.models.family import Family
from samewise.models.gemma2 import Gemma2
from samewise.models.gemma3 import Gemma3
from samewise.models.gemma4 import Gemma4
from samewise.models.gpt2 import Gpt2
from samewise.models.gpt_neox import GptNeox
from samewise.models.granite import Granite
from samewise.models.llama import Llama
from samewise.models.longt5 import LongT5
from samewise.models.marian import M2m100, Marian, Pegasus
from samewise.models.mistral import Ministral3, Mistral
from samewise.models.olmo2 import Olmo2
from samewise.models.opt import Opt
from samewise.models.phi3 import Phi3
from samewise.models.qwen import Qwen2, Qwen3
from samewise.models.qwen3_5 import Qwen35
from samewise.models.qwen3_moe import Qwen3Moe
from samewise.models.smollm3 import SmolLm3
from samewise.models.t5 import T5, Mt5, Umt5
from samewise.models.t5gemma import T5Gemma
from samewise.models.whisper import Whisper
from samewise.models.wrappers import text_config_of

_MOST_KEY_VALUES = 1 << 24  # For one token.
_MOST_STATE_VALUES = 1 << 30  # For one sequence, roughly.

# Each model_type has transformers' class for it, and our family. A wrapper has its text model's.
_TYPES: dict[str, tuple[str, type[Family] | None]] = {
    "bart": ("BartForConditionalGeneration", Bart),
    "gemma2": ("Gemma2ForCausalLM", Gemma2),
    "gemma3": ("Gemma3ForConditionalGeneration", None),
    "gemma3_text": ("Gemma3ForCausalLM", Gemma3),
    "gemma4": ("Gemma4ForConditionalGeneration", None),
    "gemma4_text": ("Gemma4ForCausalLM", Gemma4),
    "gpt2": ("GPT2LMHeadModel", Gpt2),
    "gpt_neox": ("GPTNeoXForCausalLM", GptNeox),
    "granite": ("GraniteForCausalLM", Granite),
    "llama": ("LlamaForCausalLM", Llama),
    "longt5": ("LongT5ForConditionalGeneration", LongT5),
    "m2m_100": ("M2M100ForConditionalGeneration", M2m100),
    "marian": ("MarianMTModel", Marian),
    "mbart": ("MBartForConditionalGeneration", Mbart),
    "ministral3": ("Ministral3ForCausalLM", Ministral3),
    "mistral": ("MistralForCausalLM", Mistral),
    "mistral3": ("Mistral3ForConditionalGeneration", None),
    "mt5": ("MT5ForConditionalGeneration", Mt5),
    "olmo2": ("Olmo2ForCausalLM", Olmo2),
    "opt": ("OPTForCausalLM", Opt),
    "pegasus": ("PegasusForConditionalGeneration", Pegasus),
    "phi3": ("Phi3ForCausalLM", Phi3),
    "qwen2": ("Qwen2ForCausalLM", Qwen2),
    "qwen3": ("Qwen3ForCausalLM", Qwen3),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", None),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", Qwen35),
    "qwen3_moe": ("Qwen3MoeForCausalLM", Qwen3Moe),
    "smollm3": ("SmolLM3ForCausalLM", SmolLm3),
    "t5": ("T5ForConditionalGeneration", T5),
    "t5gemma": ("T5GemmaForConditionalGeneration", T5Gemma),
    "umt5": ("UMT5ForConditionalGeneration", Umt5),
    "whisper": ("WhisperForConditionalGeneration", Whisper),
}
_FAMILIES = {model_type: family for model_type, (_, family) in _TYPES.items() if family}
_MODEL_TYPES = {name: model_type for model_type, (name, _) in _TYPES.items()} | {"T5WithLMHeadModel": "t5"}


def family_of(config: Mapping[str, Any]) -> type[Family] | None:
    """By model_type alone, as transformers' Auto classes choose."""
    return _FAMILIES.get(str(text_config_of(config, config.get("model_type"))["model_type"]))


def insists_on_tokenizer(config: Mapping[str, Any]) -> bool:
    """Whether transformers takes the family's tokenizer class, whatever the files name."""
    family = family_of(config)
    return bool(family and (family.insists_on_tokenizer or config["model_type"] == "qwen3_5"))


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
    config = text_config_of(config, model_type)
    if not (family := _FAMILIES.get(str(model_type := config["model_type"]))):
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
    config = text_config_of(config, model_type_of(config))
    try:
        family = _FAMILIES[config["model_type"]].from_config(config)
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{'.'.join(map(str, problem['loc']))} = {brief(problem['input'])}: " if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        raise LoadError(f"The {source} of {name} cannot be used ({where}{reason}). Mend that file.") from error
    delta, width = family.dims.delta, sum(layer.heads * layer.head_dim for layer in family.dims.kv_layers)
    state = delta.layers * delta.value_heads * (delta.key_dim + delta.taps) * (delta.value_dim + 2 * delta.key_dim)
    if width > _MOST_KEY_VALUES or state > _MOST_STATE_VALUES:
        raise LoadError(f"The {source} of {name} has too many layers, or too wide ones. Mend that file.")
    return family
