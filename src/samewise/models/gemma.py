"""Gemma 3, for text."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from samewise.models.family import ActivationName, Count, Size
from samewise.models.llama import PartlySliding
from samewise.models.ops import ModelDims, Ops, T
from samewise.models.rope import Positive, Rope, gather_rope_parameters

_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


class Gemma3(PartlySliding):
    default_tokenizer: ClassVar[str | None] = "GemmaTokenizer"
    default_positions: ClassVar[int] = 1 << 17
    norms_heads: ClassVar[bool] = True

    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_act: ActivationName = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    local_rope: Rope

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        return next((key for key in _UNSUPPORTED if config.get(key)), super().unsupported(config))

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The old keys scale only the layers without a window."""
        kinds = config["rope_parameters"] if isinstance(config.get("rope_parameters"), dict) else {}
        full = {"rope_theta": 1e6, **config, "rope_parameters": kinds.get("full_attention")}
        local = {
            **config,
            "rope_theta": config.get("rope_local_base_freq"),
            "rope_scaling": kinds.get("sliding_attention"),
            "rope_parameters": None,
        }
        ropes = {"rope_parameters": full, "local_rope": local}
        return config | {name: gather_rope_parameters(each, cls.default_positions) for name, each in ropes.items()}

    @model_validator(mode="after")
    def _check_local(self) -> Self:
        self.local_rope.check(self.dims.head_dim)
        return self

    @property
    def dims(self) -> ModelDims:
        """Its max_position_embeddings counts the scaling already."""
        dims = super().dims
        return replace(dims, max_positions=min(dims.max_positions, self.rope_parameters.max_position_embeddings))

    def decode(self, ops: Ops[T]) -> T:
        x = ops.embed(self._vocabulary("embed_tokens", tied="lm_head"), scale=math.sqrt(self.hidden_size))
        full, local = (
            ops.rope_angles(rope.rotary(self.dims.head_dim)) for rope in (self.rope_parameters, self.local_rope)
        )
        for layer in range(self.num_hidden_layers):
            name, angles = f"layers.{layer}", local if self._slides(layer) else full
            h = self._attention(ops, self._norm(ops, x, f"{name}.input_layernorm"), layer, angles, None)
            x = ops.add(x, self._norm(ops, h, f"{name}.post_attention_layernorm"))
            h = self._feed_forward(ops, self._norm(ops, x, f"{name}.pre_feedforward_layernorm"), layer, None)
            x = ops.add(x, self._norm(ops, h, f"{name}.post_feedforward_layernorm"))
        return x

    def _norm(self, ops: Ops[T], x: T, name: str, heads: int = 1) -> T:
        return ops.rms_norm(x, name, self.rms_norm_eps, heads=heads, plus=1.0)

    def _has_bias(self, part: str) -> bool:
        return self.attention_bias and part in ("q", "k", "v", "o")

    def _scale(self) -> float:
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    def _slides_by_rule(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0
