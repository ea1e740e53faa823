"""The arguments of transformers' `generate` that are settings under another form."""

from collections.abc import Mapping
from typing import Any

from samewise.settings.fields import BY_ANY_NAME, read_values
from samewise.settings.foreign import SHORTHANDS
from samewise.settings.generation_file import generation_keys
from samewise.settings.resolve import beneath


def is_generation_config(value: Any) -> bool:
    return hasattr(value, "to_diff_dict")


def spelt_out(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """With a GenerationConfig's values beneath the other keywords."""
    settings = dict(keywords)
    if not is_generation_config(settings.get("generation_config")):
        return settings
    config = settings.pop("generation_config").to_diff_dict()
    own = {name: config[name] for name in SHORTHANDS if name in config} | generation_keys(config)
    lower, upper = read_values(own), read_values({name: settings.pop(name) for name in BY_ANY_NAME if name in settings})
    return beneath(lower, upper) | settings


def truncation_length(model_max_length: int | None, context: int) -> int:
    """What `truncation=True` cuts a prompt to: the tokenizer's limit, which for T5 is far below the context."""
    return model_max_length if model_max_length and model_max_length < context else -1
