"""The arguments of transformers' `generate` that are settings under another form."""

from collections.abc import Mapping
from typing import Any

from samewise.errors import InputError, brief
from samewise.settings.fields import ALL_BY_ANY_NAME, BY_ANY_NAME, read_values
from samewise.settings.foreign import SHORTHANDS
from samewise.settings.generation_file import generation_keys
from samewise.settings.resolve import beneath
from samewise.settings.speech import SPEECH_FIELDS

_TRUNCATING = (True, "longest_first", "only_first")


def is_generation_config(value: Any) -> bool:
    return hasattr(value, "to_diff_dict")


def spelt_out(keywords: Mapping[str, Any], *, for_speech: bool = False) -> dict[str, Any]:
    """With a GenerationConfig's values beneath the other keywords."""
    settings = dict(keywords)
    if asks_truncation(settings.get("truncation")) and settings.get("truncate_prompt_tokens") is None:
        settings.pop("truncate_prompt_tokens", None)  # None is unset, and must not keep truncation from setting it.
    if not is_generation_config(settings.get("generation_config")):
        return settings
    config = settings.pop("generation_config").to_diff_dict()
    own = {name: config[name] for name in (*SHORTHANDS, *(SPEECH_FIELDS if for_speech else ())) if name in config}
    given = {name: settings.pop(name) for name in (ALL_BY_ANY_NAME if for_speech else BY_ANY_NAME) if name in settings}
    lower, upper = (read_values(each, for_speech=for_speech) for each in (own | generation_keys(config), given))
    return beneath(lower, upper) | settings


def asks_truncation(value: Any) -> bool:
    """With a single text, the tokenizer's strategies come to the same."""
    if value not in (None, False, "do_not_truncate", *_TRUNCATING):
        forms = "true, false, longest_first, only_first or do_not_truncate"
        raise InputError(f"truncation is {brief(value)}, but must be {forms}.")
    return value in _TRUNCATING


def truncation_length(model_max_length: int | None, context: int = 1 << 24) -> int:
    """What `truncation=True` cuts a prompt to: the tokenizer's limit, which for T5 is far below the context."""
    return model_max_length if model_max_length and model_max_length < context else -1
