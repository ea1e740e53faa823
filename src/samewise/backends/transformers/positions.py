"""The two ways in which transformers' rotary positions depend on more than a token's own position."""

from typing import Any

_RESTARTING = ("phi3", "phimoe", "phi4_multimodal")


def dynamic_ropes(model: Any) -> list[Any]:
    return [module for module in model.modules() if "dynamic" in str(vars(module).get("rope_type"))]


def forget_lengths(ropes: list[Any]) -> None:
    """Dynamic rope keeps the frequencies of the longest sequence so far, even if that was another request's."""
    for rope in ropes:
        vars(rope).update({name: 0 for name in vars(rope) if name.endswith("max_seq_len_cached")})


def restart_length(model: Any) -> int:
    """When a sequence grows beyond this, `generate` drops its cache and reads it again. 0 is never."""
    restarts = model.config.model_type in _RESTARTING
    return getattr(model.config, "original_max_position_embeddings", 0) if restarts else 0


def follows_the_longest_row(model: Any) -> bool:
    """Whether a batch's longest sequence decides the frequencies of all."""
    kinds = (str(vars(module).get("rope_type")) for module in model.modules())
    return any("dynamic" in kind or "longrope" in kind for kind in kinds) or model.config.model_type == "phimoe"
