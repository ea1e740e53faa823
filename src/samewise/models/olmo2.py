"""OLMo 2: each norm comes after its block, and those of queries and keys span all the heads."""

from collections.abc import Sequence
from typing import ClassVar

from samewise.models.family import Epsilon, Size
from samewise.models.llama import Llama
from samewise.models.ops import Ops, T


class Olmo2(Llama):
    default_tokenizer: ClassVar[str | None] = "TokenizersBackend"
    insists_on_tokenizer: ClassVar[bool] = True

    vocab_size: Size = 50304
    rms_norm_eps: Epsilon = 1e-5

    def _layer(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T]) -> T:
        h = self._attention(ops, x, layer, angles)
        x = ops.add(x, self._norm(ops, h, f"layers.{layer}.post_attention_layernorm"))
        h = self._feed_forward(ops, x, layer)
        return ops.add(x, self._norm(ops, h, f"layers.{layer}.post_feedforward_layernorm"))

    def _project(self, ops: Ops[T], x: T, layer: int) -> Sequence[T]:
        name, (q, k, v) = f"layers.{layer}.self_attn", super()._project(ops, x, layer)
        return self._norm(ops, q, f"{name}.q_norm"), self._norm(ops, k, f"{name}.k_norm"), v

    def _has_bias(self, part: str) -> bool:
        return self.attention_bias and part in ("q", "k", "v", "o")
