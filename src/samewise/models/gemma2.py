"""Gemma 2: a norm on both sides of each block, and soft caps on the scores and the logits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from samewise.models.family import ActivationName, Count, Positive, Size
from samewise.models.llama import PartlySliding
from samewise.models.ops import Ops, T


class Gemma2(PartlySliding):
    default_tokenizer: ClassVar[str | None] = "GemmaTokenizer"
    default_positions: ClassVar[int] = 8192

    vocab_size: Size = 256000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_act: ActivationName = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        key = "use_bidirectional_attention"
        return key if config.get(key) not in (None, False, "vision") else super().unsupported(config)

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return self._capped(ops, super().logits(ops, hidden))

    def _capped(self, ops: Ops[T], logits: T) -> T:
        return ops.soft_cap(logits, self.final_logit_softcapping) if self.final_logit_softcapping else logits

    def _embed(self, ops: Ops[T]) -> T:
        return ops.embed(self._vocabulary("embed_tokens", tied="lm_head"), scale=math.sqrt(self.hidden_size))

    def _layer(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T]) -> T:
        h = self._attention(ops, self._norm(ops, x, f"layers.{layer}.input_layernorm"), layer, angles)
        x = ops.add(x, self._norm(ops, h, f"layers.{layer}.post_attention_layernorm"))
        return self._add_feed_forward(ops, x, layer)

    def _add_feed_forward(self, ops: Ops[T], x: T, layer: int) -> T:
        h = self._feed_forward(ops, self._norm(ops, x, f"{self._name(layer)}.pre_feedforward_layernorm"), layer)
        return ops.add(x, self._norm(ops, h, f"{self._name(layer)}.post_feedforward_layernorm"))

    def _norm(self, ops: Ops[T], x: T, name: str, heads: int = 1) -> T:
        return ops.rms_norm(x, name, self.rms_norm_eps, heads=heads, plus=1.0)

    def _has_bias(self, part: str) -> bool:
        return self.attention_bias and part in ("q", "k", "v", "o")

    def _scale(self) -> float:
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    def _cap(self) -> float | None:
        return self.attn_logit_softcapping

    def _slides_by_rule(self, layer: int) -> bool:
        return layer % 2 == 0
