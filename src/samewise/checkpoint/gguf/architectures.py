"""From a GGUF architecture's metadata and tensor names to transformers' config and names."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from samewise.checkpoint.gguf.header import TensorEntry, UnsupportedError
from samewise.errors import brief

_log = logging.getLogger("samewise")

Config = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
# Early T5 checkpoints have the last, which nothing reads.
_NOT_WEIGHTS = (ROPE_DIVISORS, "dec.blk.0.cross_attn_rel_b.weight")
_NAME = re.compile(r"(?:((?:enc\.|dec\.)?blk)\.(\d{1,4})\.)?(.+)\.(weight|bias)", re.ASCII)
# With any but these values, the model computes something that its family here does not.
_FIXED = {
    "expert_count": 0,
    "attention.causal": True,
    "attention.scale": 0,
    "final_logit_softcapping": 0,
    "attn_logit_softcapping": 0,
    "rope.scaling.attn_factor": 1,
}
_IDLE = ("vocab_size", "expert_used_count", "rope.scaling.finetuned", "decoder_start_token_id", "context_length")
_GEMMA3_27B_LAYERS = 62


class Description:
    """What a file says of its model. It notes which keys were read."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, TensorEntry]) -> None:
        self.architecture, self.tensors = str(metadata.get("general.architecture")), tensors
        self._prefix = f"{self.architecture}."
        self._values = {
            key.removeprefix(self._prefix): value for key, value in metadata.items() if key.startswith(self._prefix)
        }
        self.unread = self._values.keys() - set(_IDLE)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        value = self._values.get(key, default)
        if not isinstance(value, int | float | str | None):
            raise self.lacking(f"a list for {self._prefix}{key}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"its {self._prefix}{key} is {'missing' if value is None else brief(value)}")
        return value

    def insist(self, key: str, wanted: object) -> None:
        if (value := self.get(key, wanted)) != wanted:
            raise self.lacking(f"{self._prefix}{key}={brief(value)}")

    def lacking(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"has {what}, which samewise does not run from GGUF. Use the transformers checkpoint.")

    def head_size(self) -> int:
        usual = self.size("embedding_length") // self.size("attention.head_count")
        size = self.size("attention.key_length", usual)
        self.insist("attention.value_length", size)
        return size


def _rope(file: Description) -> Config:
    kind, factor = file.get("rope.scaling.type", "linear"), file.get("rope.scaling.factor")
    factor = factor or file.get("rope.scale_linear")
    if kind not in ("none", "linear", "yarn"):
        raise file.lacking(f"{brief(kind)} rope")
    rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", 10000.0)}
    original = file.get("rope.scaling.original_context_length")
    if kind == "none" or not factor:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        names = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
        rope |= {theirs: file.get(f"rope.scaling.yarn_{own}") for own, theirs in names.items()}
        rope |= {"truncate": file.get("rope.scaling.yarn_truncate"), "original_max_position_embeddings": original}
    return {key: value for key, value in rope.items() if value is not None}


def with_divisors(config: Config, divisors: list[float]) -> Config:
    """Llama 3.1's scaling, as a divisor for each frequency. transformers has a place for such a list in longrope."""
    rope = config.get("rope_parameters", {})
    if rope.get("rope_type") != "default":
        raise UnsupportedError(f"has {ROPE_DIVISORS} beside another kind of positions. Convert the model again.")
    scaled = {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "attention_factor": 1.0}
    scaled |= {"factor": 1.0, "original_max_position_embeddings": config["max_position_embeddings"]}
    return config | {"rope_parameters": rope | scaled}


def _llama(file: Description) -> Config:
    heads, head_size = file.size("attention.head_count"), file.head_size()
    file.insist("rope.dimension_count", head_size)
    return {
        "hidden_size": file.size("embedding_length"),
        "intermediate_size": file.size("feed_forward_length"),
        "num_hidden_layers": file.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": file.size("context_length"),
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file),
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }


def _gemma3(file: Description) -> Config:
    config, window = _llama(file), file.get("attention.sliding_window")
    layers, period = config["num_hidden_layers"], file.size("attention.sliding_window_pattern", 6) if window else 1
    local = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10000.0)}
    # The file lacks the scale of the scores. Only the largest model's does not follow the size of a head.
    is_largest = layers == _GEMMA3_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    return config | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": [
            "sliding_attention" if (layer + 1) % period else "full_attention"
            for layer in range(min(layers, len(file.tensors)))
        ],
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
    }


def _gpt2(file: Description) -> Config:
    return {
        "n_embd": file.size("embedding_length"),
        "n_inner": file.size("feed_forward_length"),
        "n_layer": file.size("block_count"),
        "n_head": file.size("attention.head_count"),
        "n_positions": file.size("context_length"),
        "layer_norm_epsilon": file.get("attention.layer_norm_epsilon"),
    }


def _t5(file: Description) -> Config:
    """The file does not name its variant. v1.1, Flan and mT5 have a gate and a head of their own, and do not scale."""
    layers, is_gated = file.size("block_count"), "enc.blk.0.ffn_gate.weight" in file.tensors
    has_bias_in_each_layer = "enc.blk.1.attn_rel_b.weight" in file.tensors
    return {
        "model_type": "umt5" if has_bias_in_each_layer else "t5",
        "is_encoder_decoder": True,
        "d_model": file.size("embedding_length"),
        "d_ff": file.size("feed_forward_length"),
        "d_kv": file.head_size(),
        "num_layers": layers,
        "num_decoder_layers": file.size("decoder_block_count", layers),
        "num_heads": file.size("attention.head_count"),
        "relative_attention_num_buckets": file.size("attention.relative_buckets_count"),
        "layer_norm_epsilon": file.get("attention.layer_norm_rms_epsilon", file.get("attention.layer_norm_epsilon")),
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "scale_decoder_outputs": not (is_gated and "output.weight" in file.tensors),
        "decoder_start_token_id": file.get("decoder_start_token_id", 0),
    }


# A layer's names are under its stack's, and have a place for its number.
_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "blk.attn_norm": "model.layers.{}.input_layernorm",
    "blk.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.ffn_norm": "model.layers.{}.post_attention_layernorm",
    **{f"blk.attn_{part}": f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"},
    **{f"blk.ffn_{part}": f"model.layers.{{}}.mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_QWEN3_NAMES = _LLAMA_NAMES | {f"blk.attn_{part}_norm": f"model.layers.{{}}.self_attn.{part}_norm" for part in "qk"}
_GEMMA3_NAMES = _QWEN3_NAMES | {
    "blk.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "blk.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
_GPT2_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "blk.attn_norm": "transformer.h.{}.ln_1",
    "blk.attn_qkv": "transformer.h.{}.attn.c_attn",
    "blk.attn_output": "transformer.h.{}.attn.c_proj",
    "blk.ffn_norm": "transformer.h.{}.ln_2",
    "blk.ffn_up": "transformer.h.{}.mlp.c_fc",
    "blk.ffn_down": "transformer.h.{}.mlp.c_proj",
}


def _t5_names(config: Config) -> dict[str, str]:
    is_gated = config["feed_forward_proj"] != "relu"
    widening = {"gate": "wi_0", "up": "wi_1"} if is_gated else {"up": "wi"}
    names = {"token_embd": "shared"}
    for stack, attentions in (("encoder", ["attn"]), ("decoder", ["attn", "cross_attn"])):
        own, theirs, last = f"{stack[:3]}.blk", f"{stack}.block.{{}}.layer", len(attentions)
        names[f"{stack[:3]}.output_norm"] = f"{stack}.final_layer_norm"
        names[f"{own}.attn_rel_b"] = f"{theirs}.0.SelfAttention.relative_attention_bias"
        for index, part in enumerate([*attentions, "ffn"]):
            names[f"{own}.{part}_norm"] = f"{theirs}.{index}.layer_norm"
        for index, (part, module) in enumerate(zip(attentions, ("SelfAttention", "EncDecAttention"), strict=False)):
            names |= {f"{own}.{part}_{each}": f"{theirs}.{index}.{module}.{each}" for each in "qkvo"}
        for part, module in (widening | {"down": "wo"}).items():
            names[f"{own}.ffn_{part}"] = f"{theirs}.{last}.DenseReluDense.{module}"
    return names


class _Architecture(NamedTuple):
    model_type: str
    config: Callable[[Description], Config]
    names: Callable[[Config], Mapping[str, str]]


_ARCHITECTURES = {
    "llama": _Architecture("llama", _llama, lambda _: _LLAMA_NAMES),
    "qwen2": _Architecture("qwen2", _llama, lambda _: _LLAMA_NAMES),
    "qwen3": _Architecture("qwen3", _llama, lambda _: _QWEN3_NAMES),
    "gemma3": _Architecture("gemma3_text", _gemma3, lambda _: _GEMMA3_NAMES),
    "gpt2": _Architecture("gpt2", _gpt2, lambda _: _GPT2_NAMES),
    "t5": _Architecture("t5", _t5, _t5_names),
}


def translate(name: str, file: Description) -> tuple[Config, dict[str, str]]:
    """transformers' config, and the file's name for each of transformers' tensors."""
    if not (architecture := _ARCHITECTURES.get(file.architecture)):
        raise UnsupportedError(
            f"has the architecture {brief(file.architecture)}, and from GGUF samewise runs "
            f"{', '.join(_ARCHITECTURES)}. Use the transformers checkpoint that it was made from."
        )
    for key, wanted in _FIXED.items():
        file.insist(key, wanted)
    if not (embedding := file.tensors.get("token_embd.weight")):
        raise UnsupportedError("has no token_embd.weight, so it is not a whole model. Use the model's own file.")
    config = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **architecture.config(file),
    }
    modules, names = {"output": "lm_head", **architecture.names(config)}, {}
    for own in file.tensors:
        if own in _NOT_WEIGHTS:
            continue
        match = _NAME.fullmatch(own)
        module = match and modules.get(f"{match[1]}.{match[3]}" if match[1] else match[3])
        if not (match and module) or len(file.tensors[own].shape) > 2:
            raise file.lacking(f"the tensor {brief(own)}")
        names[f"{module.format(match[2])}.{match[4]}"] = own
    if file.unread:
        _log.warning("samewise does not know these keys of %s, and ignores them: %s.", name, brief(sorted(file.unread)))
    return config, names
