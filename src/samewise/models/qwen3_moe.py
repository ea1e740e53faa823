"""Qwen3 with a mixture of experts in place of some or all of its feed-forward blocks."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from samewise.models.family import ACTIVATIONS, Count, Size
from samewise.models.ops import ExpertsSpec, LinearSpec, Ops, T
from samewise.models.qwen import Qwen3

_MOST_EXPERTS = 1 << 17  # In all the layers.


class Qwen3Moe(Qwen3):
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    num_experts: Annotated[int, Field(ge=0, le=4096)] = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok must be at most num_experts")
        if self.num_experts * self.num_hidden_layers > _MOST_EXPERTS:
            raise ValueError(f"all the layers together may have {_MOST_EXPERTS} experts")
        return self

    def _feed_forward(self, ops: Ops[T], x: T, layer: int, residual: T | None = None) -> T:
        if not self.num_experts or layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super()._feed_forward(ops, x, layer, residual)
        name, width, count = f"layers.{layer}.mlp", self.hidden_size, self.num_experts
        experts = ExpertsSpec(
            *(f"{name}.experts", count, width, self.moe_intermediate_size, ACTIVATIONS[self.hidden_act]),
            *(self.num_experts_per_tok, self.norm_topk_prob),
        )
        router_logits = ops.linear(x, LinearSpec(f"{name}.gate", width, count, is_exact=True))
        y = ops.experts(x, router_logits, experts)
        return y if residual is None else ops.add(residual, y)

    def _slides(self, layer: int) -> bool:
        return True
