"""Phi-3 and Phi-4."""

from collections.abc import Sequence
from typing import Any, ClassVar

from samewise.models.family import ACTIVATIONS, Epsilon, Size
from samewise.models.llama import Llama
from samewise.models.ops import LinearSpec, Ops, T
from samewise.models.rope import gather_rope_parameters


class Phi3(Llama):
    default_tokenizer: ClassVar[str | None] = "TokenizersBackend"
    insists_on_tokenizer: ClassVar[bool] = True

    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Size | None = None

    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = {"original_max_position_embeddings": 4096, **config}
        rope = gather_rope_parameters(config, 4096, is_partial=True, restarts=True)
        if isinstance(rope, dict) and rope.get("rope_type") in ("su", "yarn"):  # Its first names.
            rope["rope_type"] = "longrope"
        return {"rope_parameters": rope}

    def _project(self, ops: Ops[T], x: T, layer: int) -> Sequence[T]:
        widths = [self._projection(layer, part).outputs for part in "qkv"]
        joined = LinearSpec(f"layers.{layer}.self_attn.qkv_proj", self.hidden_size, sum(widths))
        return ops.split(ops.linear(x, joined), widths)

    def _feed_forward(self, ops: Ops[T], x: T, layer: int, residual: T | None = None) -> T:
        name, width, inner = f"layers.{layer}.mlp", self.hidden_size, self.intermediate_size
        gates, h = ops.split(ops.linear(x, LinearSpec(f"{name}.gate_up_proj", width, 2 * inner)), [inner] * 2)
        h = ops.gate(h, gates, ACTIVATIONS[self.hidden_act])
        return ops.linear(h, LinearSpec(f"{name}.down_proj", inner, width), residual=residual)

    def _has_bias(self, part: str) -> bool:
        return False

    def _window(self, layer: int) -> int | None:
        return self.sliding_window
