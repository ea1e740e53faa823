"""The model families, each written once against `samewise.ops`."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from samewise.errors import LoadError, brief
from samewise.models.bart import Bart
from samewise.models.family import Family
from samewise.models.gpt2 import Gpt2
from samewise.models.llama import Llama
from samewise.models.t5 import T5

__all__ = ["Family", "describe", "is_known"]

_FAMILIES: dict[str, type[Family]] = {
    "bart": Bart,
    "gpt2": Gpt2,
    "llama": Llama,
    "t5": T5,
}


def is_known(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in _FAMILIES


def describe(name: str, config: Mapping[str, Any]) -> Family:
    """The model that this config.json describes."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise LoadError(
            f"{name} has the model_type {brief(model_type)}, and this backend runs only "
            f"{', '.join(_FAMILIES)}. Use the transformers backend."
        )
    if isinstance(quantization := config.get("quantization_config"), dict):
        method = brief(quantization.get("quant_method"))
        raise LoadError(f"{name} is quantized with {method}, which samewise does not read. Use the original model.")
    try:
        return _FAMILIES[model_type].model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{'.'.join(map(str, problem['loc']))} = {brief(problem['input'])}: " if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        raise LoadError(f"The config.json of {name} cannot be used ({where}{reason}). Mend that file.") from error
