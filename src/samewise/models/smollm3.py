"""SmolLM3: some layers have no rope."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from pydantic import model_validator

from samewise.models.family import Count, Size
from samewise.models.llama import PartlySliding
from samewise.models.ops import Ops, T


class SmolLm3(PartlySliding):
    default_positions: ClassVar[int] = 1 << 15

    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    no_rope_layers: tuple[bool, ...] | None = None
    """Despite its name, true for each layer that has rope."""
    no_rope_layer_interval: Count = 4

    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super()._ropes({"rope_theta": 2e6, **config})

    @model_validator(mode="after")
    def _check_ropes(self) -> Self:
        self._has_rope(self.num_hidden_layers - 1)
        return self

    def _turn(self, ops: Ops[T], q: T, k: T, layer: int, angles: Sequence[T]) -> Sequence[T]:
        return super()._turn(ops, q, k, layer, angles) if self._has_rope(layer) else (q, k)

    def _has_rope(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if layer >= len(self.no_rope_layers):
            raise ValueError("no_rope_layers needs an entry for each layer")
        return self.no_rope_layers[layer]

    def _slides_by_rule(self, layer: int) -> bool:
        return self.use_sliding_window and not self._has_rope(layer)
