"""Models that also read images or sound keep their text model's config under `text_config`."""

from collections.abc import Mapping
from typing import Any

# The model_type of the text model, where its own config names none.
_WRAPPERS = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "mistral", "qwen3_5": "qwen3_5_text"}
_GEMMA4_PLACEHOLDERS = {"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884}


def text_config_of(config: Mapping[str, Any], model_type: Any) -> dict[str, Any]:
    """With its model_type. Any config that is no wrapper's stays as it is."""
    inner = config.get("text_config")
    if not (isinstance(model_type, str) and model_type in _WRAPPERS and isinstance(inner, dict)):
        return {**config, "model_type": model_type}
    is_tied = config.get("tie_word_embeddings", model_type != "qwen3_5") or inner.get("tie_word_embeddings")
    text = {**inner, "tie_word_embeddings": bool(is_tied), "model_type": _WRAPPERS[model_type]}
    if model_type == "mistral3":
        text["model_type"] = inner.get("model_type") or "mistral"
    elif model_type == "gemma3":
        text["final_logit_softcapping"] = None  # Only the bare text model applies it.
    elif model_type == "gemma4":
        tokens = (config.get(key, default) for key, default in _GEMMA4_PLACEHOLDERS.items())
        text["placeholders"] = [token for token in tokens if token is not None]
    return text
