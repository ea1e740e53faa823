"""Granite: Llama with four multipliers."""

from collections.abc import Sequence
from typing import ClassVar

from samewise.models.family import Positive
from samewise.models.llama import Llama
from samewise.models.ops import Ops, T


class Granite(Llama):
    default_tokenizer: ClassVar[str | None] = "TokenizersBackend"
    insists_on_tokenizer: ClassVar[bool] = True

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return ops.scale(super().logits(ops, hidden), 1 / self.logits_scaling)

    def _embed(self, ops: Ops[T]) -> T:
        return ops.scale(super()._embed(ops), self.embedding_multiplier)

    def _layer(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T]) -> T:
        h = self._attention(ops, self._norm(ops, x, f"layers.{layer}.input_layernorm"), layer, angles)
        x = ops.add(x, ops.scale(h, self.residual_multiplier))
        h = self._feed_forward(ops, self._norm(ops, x, f"layers.{layer}.post_attention_layernorm"), layer)
        return ops.add(x, ops.scale(h, self.residual_multiplier))

    def _scale(self) -> float:
        return self.attention_multiplier
