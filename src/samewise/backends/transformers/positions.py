"""Where one of transformers' models depends on more than a sequence's own tokens: on earlier calls, or on the batch."""

from typing import Any

from samewise.backends.transformers.cohort import Batching

_RESTARTING = ("phi3", "phimoe", "phi4_multimodal")
# With these, a long row's arithmetic counts its padding.
_COUNTING_KEYS = ("attn_temperature_tuning", "keep_window_size", "attention_chunk_size")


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


def most_batching(model: Any) -> Batching:
    """As far as the few tokens of a trial cannot show it."""
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "attention_type", None) == "block_sparse":
        return Batching.NONE
    kinds = [str(vars(module).get("rope_type")) for module in model.modules()]
    follows_the_longest = (
        any("dynamic" in kind or "longrope" in kind for kind in kinds) or config.model_type == "phimoe"
    )
    counts_padding = any(getattr(config, key, None) for key in _COUNTING_KEYS)
    return Batching.EQUAL_LENGTHS if follows_the_longest or counts_padding else Batching.PADDED


def restore_sparse_attention(model: Any) -> None:
    """BigBird's encoder switches to full attention at its first short source, and stays so."""
    if restore := getattr(model.get_encoder(), "set_attention_type", None):
        restore(model.config.attention_type)
