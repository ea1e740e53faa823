"""Mistral, and Ministral 3, which is also the text model of most Mistral 3 checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from samewise.models.family import Count, Epsilon, Size
from samewise.models.llama import Llama
from samewise.models.ops import Ops, Rotary, T
from samewise.models.portable_math import log

_MOST_PERIODS = 4096


class Mistral(Llama):
    default_tokenizer: ClassVar[str | None] = "TokenizersBackend"
    insists_on_tokenizer: ClassVar[bool] = True
    default_positions: ClassVar[int] = 1 << 17

    intermediate_size: Size = 14336
    num_key_value_heads: Count | None = 8
    sliding_window: Size | None = 4096

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        # With layer_types, transformers runs another family.
        return "layer_types" if "layer_types" in config else super().unsupported(config)

    def _has_bias(self, part: str) -> bool:
        return False

    def _window(self, layer: int) -> int | None:
        return self.sliding_window


class Ministral3(Mistral):
    """Its queries grow with the position, in steps of the original context."""

    default_positions: ClassVar[int] = 1 << 18

    vocab_size: Size = 131072
    num_hidden_layers: Count = 34
    head_dim: Count | None = 128
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Size | None = None

    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        default = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
        default |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
        return super()._ropes({**config, "rope_parameters": config.get("rope_parameters") or default})

    def _rotaries(self) -> Sequence[Rotary]:
        rope, [for_keys] = self.rope_parameters, super()._rotaries()
        period = rope.original_max_position_embeddings
        if rope.context // period > _MOST_PERIODS:
            raise ValueError(f"the context may be at most {_MOST_PERIODS} times original_max_position_embeddings")
        growth = (1 + rope.llama_4_scaling_beta * log(1 + step) for step in range(rope.context // period + 1))
        return for_keys, replace(for_keys, scales=tuple(for_keys.scales[0] * each for each in growth), period=period)

    def _turn(self, ops: Ops[T], q: T, k: T, layer: int, angles: Sequence[T]) -> Sequence[T]:
        return ops.rope(q, angles[1], self._head_size), ops.rope(k, angles[0], self._head_size)
