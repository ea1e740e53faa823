"""LongT5: its encoder attends to nearby tokens, and perhaps also to a sum of each block of tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from samewise.models.family import Count
from samewise.models.ops import BlockKeys, Ops, T
from samewise.models.t5 import T5


class LongT5(T5):
    default_tokenizer: ClassVar[str | None] = None

    encoder_attention_type: Literal["local", "transient-global"] = "local"
    local_radius: Annotated[int, Field(ge=0, lt=1 << 24)] = 127
    global_block_size: Count = 16

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        """transformers finds a token's block by adding up fractions, which is exact only for a power of two."""
        size = config.get("global_block_size")
        return "global_block_size" if isinstance(size, int) and size.bit_count() > 1 else super().unsupported(config)

    def _encoder_attention(self, ops: Ops[T], x: T, layer: int, residual: T) -> T:
        has_globals = self.encoder_attention_type == "transient-global"
        module = "TransientGlobalSelfAttention" if has_globals else "LocalSelfAttention"
        name, first = (f"encoder.block.{each}.layer.0.{module}" for each in (layer, 0))
        bias, global_keys = replace(self._bias("encoder", 0), name=f"{first}.relative_attention_bias"), None
        [q], (k, v) = self._project(ops, x, name, "q"), self._project(ops, x, name, "kv")
        if has_globals:
            sums = ops.block_sums(x, self.global_block_size)
            sums = ops.rms_norm(sums, f"{name}.global_input_layer_norm", self.layer_norm_epsilon)
            block_keys, block_values = self._project(ops, sums, name, "kv")
            by_block = replace(bias, name=f"{first}.global_relative_attention_bias")
            global_keys = BlockKeys(block_keys, block_values, self.global_block_size, by_block)
        window = self.local_radius + 1
        h = ops.encoder_attention(
            q, k, v, heads=self.num_heads, scale=1.0, bias=bias, window=window, global_keys=global_keys
        )
        return ops.linear(h, self._output(name), residual=residual)
