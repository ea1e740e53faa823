"""Gemma 3, for text: normed heads, and a rope of their own for the layers with a window."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from samewise.models.family import Count, Positive, Size
from samewise.models.gemma2 import Gemma2
from samewise.models.ops import ModelDims, Ops, Rotary, T
from samewise.models.rope import Rope, gather_rope_parameters


class Gemma3(Gemma2):
    default_positions: ClassVar[int] = 1 << 17
    norms_heads: ClassVar[bool] = True

    vocab_size: Size = 262208
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6
    local_rope: Rope

    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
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
        return {name: gather_rope_parameters(each, cls.default_positions) for name, each in ropes.items()}

    @property
    def dims(self) -> ModelDims:
        """Its max_position_embeddings counts the scaling already."""
        dims = super().dims
        return replace(dims, max_positions=min(dims.max_positions, self.rope_parameters.max_position_embeddings))

    def _rotaries(self) -> Sequence[Rotary]:
        return [rope.rotary(self._head_size) for rope in (self.rope_parameters, self.local_rope)]

    def _turn(self, ops: Ops[T], q: T, k: T, layer: int, angles: Sequence[T]) -> Sequence[T]:
        return [ops.rope(x, angles[self._slides(layer)], self._head_size) for x in (q, k)]

    def _cap(self) -> None:
        """transformers reads attn_logit_softcapping, but does not apply it."""

    def _slides_by_rule(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0
