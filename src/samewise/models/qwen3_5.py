"""Qwen3.5, for text: most layers are gated delta nets, and the others have attention with a gate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from samewise.models.family import ACTIVATIONS, Count, Size
from samewise.models.llama import Llama
from samewise.models.ops import DeltaDims, DeltaSpec, KVLayer, LinearSpec, ModelDims, Ops, T, TensorSpec
from samewise.models.rope import gather_rope_parameters


class Qwen35(Llama):
    default_tokenizer: ClassVar[str | None] = "Qwen3_5Tokenizer"

    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    full_attention_interval: Count = 4

    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        """For text, the three axes of its rope have one position."""
        config = {"partial_rotary_factor": 0.25, **config}
        return {"rope_parameters": gather_rope_parameters(config, 1 << 15, is_partial=True)}

    @property
    def dims(self) -> ModelDims:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return replace(super().dims, delta=self._delta_shape())

    def _attention(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T], residual: T | None = None) -> T:
        attends = self._layers_attend()
        index = attends[:layer].count(attends[layer])  # Among the layers of its kind.
        if not attends[layer]:
            return self._delta_net(ops, x, layer, index, residual)
        name, heads, size = f"layers.{layer}.self_attn", self.num_attention_heads, self._head_size
        with_gates = replace(self._projection(layer, "q"), outputs=2 * heads * size)
        h, k, v = ops.project(x, with_gates, self._projection(layer, "k"), self._projection(layer, "v"))
        q, gates = ops.split(h, [size] * 2, heads=heads)
        q, k = self._norm(ops, q, f"{name}.q_norm", heads), self._norm(ops, k, f"{name}.k_norm", self._shape(0).heads)
        q, k = self._turn(ops, q, k, layer, angles)
        h = ops.gate(self._attend(ops, q, k, v, index), gates, "sigmoid")
        return ops.linear(h, self._projection(layer, "o"), residual=residual)

    def _delta_net(self, ops: Ops[T], x: T, layer: int, index: int, residual: T | None) -> T:
        name, shape = f"layers.{layer}.linear_attn", self._delta_shape()
        heads, values = shape.value_heads, shape.value_heads * shape.value_dim
        widths = {"qkv": shape.channels, "z": values, "b": heads, "a": heads}
        mixed, gates, strengths, steps = ops.project(
            x, *(LinearSpec(f"{name}.in_proj_{part}", self.hidden_size, width) for part, width in widths.items())
        )
        spec = DeltaSpec(
            convolution=TensorSpec(f"{name}.conv1d.weight", (shape.channels, 1, shape.taps)),
            step_bias=TensorSpec(f"{name}.dt_bias", (heads,)),
            log_rate=TensorSpec(f"{name}.A_log", (heads,)),
            activation=ACTIVATIONS[self.hidden_act],
        )
        h = ops.delta_net(mixed, strengths, steps, index, spec)
        h = ops.gate(ops.rms_norm(h, f"{name}.norm", self.rms_norm_eps, heads=heads), gates, "silu")
        return ops.linear(h, LinearSpec(f"{name}.out_proj", values, self.hidden_size), residual=residual)

    def _norm(self, ops: Ops[T], x: T, name: str, heads: int = 1) -> T:
        return ops.rms_norm(x, name, self.rms_norm_eps, heads=heads, plus=1.0)

    def _layers_attend(self) -> list[bool]:
        if self.layer_types is None:
            return [(layer + 1) % self.full_attention_interval == 0 for layer in range(self.num_hidden_layers)]
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types needs an entry for each layer")
        return [kind == "full_attention" for kind in self.layer_types]

    def _kv_layers(self) -> tuple[KVLayer, ...]:
        if not any(attends := self._layers_attend()):
            raise ValueError("at least one layer must have full_attention")
        return (self._shape(0),) * sum(attends)

    def _delta_shape(self) -> DeltaDims:
        return DeltaDims(
            *(self._layers_attend().count(False), self.linear_num_key_heads, self.linear_num_value_heads),
            *(self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim),
        )

    def _has_bias(self, part: str) -> bool:
        return self.attention_bias and part in ("q", "k", "v", "o")
