"""Gemma 4, for text. Each layer has an embedding of its own, and the last layers read earlier layers' caches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, NonNegativeInt, model_validator

from samewise.models.family import ACTIVATIONS, Count, Size
from samewise.models.gemma3 import Gemma3
from samewise.models.ops import Blanks, KVLayer, LinearSpec, Ops, Rotary, T, TensorSpec
from samewise.models.rope import gather_rope_parameters

_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_theta": 1e4},
}


class _LayerSizes(BaseModel, frozen=True, defer_build=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Gemma3):
    default_tokenizer: ClassVar[str | None] = None

    vocab_size: Size = 262144
    num_hidden_layers: Count = 30
    sliding_window: Size | None = 512
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: Size = 262144
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    attention_k_eq_v: bool = False
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, _LayerSizes] | None = None
    """What transformers saves in place of the last two."""
    pad_token_id: NonNegativeInt | None = 0
    placeholders: tuple[int, ...] = ()
    """The wrapper's tokens for images and sound. Without those, it reads them as padding."""

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        layers = config.get("per_layer_config")
        sizes = [each for each in layers.values() if isinstance(each, dict)] if isinstance(layers, dict) else []
        if any(each.keys() - _LayerSizes.model_fields.keys() for each in sizes):
            return "per_layer_config"
        key = "enable_moe_block"
        return key if config.get(key) else super().unsupported({**config, "per_layer_config": None})

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        is_off = config.get(key := "hidden_size_per_layer_input") == 0
        return super().from_config({**config, key: None} if is_off else config)

    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        kinds = config["rope_parameters"] if isinstance(config.get("rope_parameters"), dict) else _ROPES
        positions = config.get("max_position_embeddings", cls.default_positions)
        return {
            name: gather_rope_parameters({"rope_parameters": kinds.get(kind)}, positions)
            for name, kind in (("rope_parameters", "full_attention"), ("local_rope", "sliding_attention"))
        }

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        layers = range(self.num_hidden_layers)
        if len({(self._slides(layer), self._shape(layer)) for layer in layers}) > len(set(map(self._slides, layers))):
            raise ValueError("the layers of one type must have the same heads")
        if set(map(self._slides, layers[: self._num_cached])) != set(map(self._slides, layers)):
            raise ValueError("num_kv_shared_layers must leave a layer of each type with a cache of its own")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
        return self

    def decode(self, ops: Ops[T]) -> T:
        x = self._look_up(ops, self._vocabulary("embed_tokens", tied="lm_head"), self.hidden_size)
        angles, inputs = [ops.rope_angles(rotary) for rotary in self._rotaries()], self._inputs_by_layer(ops, x)
        for layer in range(self.num_hidden_layers):
            x = self._layer(ops, x, layer, angles)
            if inputs:
                x = ops.add(x, self._mix_input(ops, x, inputs[layer], layer))
            x = ops.scale(x, TensorSpec(f"layers.{layer}.layer_scalar", (1,), is_trained=False))
        return x

    def _inputs_by_layer(self, ops: Ops[T], x: T) -> Sequence[T]:
        if not (size := self.hidden_size_per_layer_input):
            return []
        layers = self.num_hidden_layers
        table = LinearSpec("embed_tokens_per_layer", layers * size, self.vocab_size_per_layer_input)
        h = ops.linear(x, LinearSpec("per_layer_model_projection", self.hidden_size, layers * size))
        h = self._norm(ops, ops.scale(h, 1 / math.sqrt(self.hidden_size)), "per_layer_projection_norm", layers)
        return ops.split(ops.scale(ops.add(h, self._look_up(ops, table, size)), math.sqrt(0.5)), [size] * layers)

    def _mix_input(self, ops: Ops[T], x: T, own_input: T, layer: int) -> T:
        name, width, size = f"layers.{layer}", self.hidden_size, self.hidden_size_per_layer_input or 0
        gates = ops.linear(x, LinearSpec(f"{name}.per_layer_input_gate", width, size))
        h = ops.gate(own_input, gates, ACTIVATIONS[self.hidden_act])
        h = ops.linear(h, LinearSpec(f"{name}.per_layer_projection", size, width))
        return self._norm(ops, h, f"{name}.post_per_layer_input_norm")

    def _look_up(self, ops: Ops[T], table: LinearSpec, size: int) -> T:
        padding = min(self.pad_token_id or 0, self.vocab_size - 1)
        blanks = tuple(token for token in self.placeholders if 0 <= token < self.vocab_size)
        return ops.embed(table, scale=math.sqrt(size), blanks=Blanks(blanks, padding) if blanks else None)

    def _attention(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T], residual: T | None = None) -> T:
        def turned(x: T, norm: str, heads: int) -> T:
            x = self._norm(ops, x, f"layers.{layer}.self_attn.{norm}", heads)
            return ops.rope(x, angles[slides], shape.head_dim)

        shape, slides = self._shape(layer), self._slides(layer)
        parts = "q" if layer >= self._num_cached else "qk" if self.attention_k_eq_v and not slides else "qkv"
        q, *own = ops.project(x, *(self._projection(layer, part) for part in parts))
        q = turned(q, "q_norm", self.num_attention_heads)
        if own:
            values = ops.rms_norm(own[-1], None, self.rms_norm_eps, heads=shape.heads)
            ops.write_cache(layer, turned(own[0], "k_norm", shape.heads), values)
        cached = layer if own else max(each for each in range(self._num_cached) if self._slides(each) == slides)
        return ops.linear(ops.paged_attention(q, cached, scale=1.0), self._projection(layer, "o"), residual=residual)

    def _norm(self, ops: Ops[T], x: T, name: str, heads: int = 1) -> T:
        return ops.rms_norm(x, name, self.rms_norm_eps, heads=heads)

    @property
    def _num_cached(self) -> int:
        return max(self.num_hidden_layers - self.num_kv_shared_layers, 0)

    def _kv_layers(self) -> tuple[KVLayer, ...]:
        return super()._kv_layers()[: self._num_cached]

    def _shape(self, layer: int) -> KVLayer:
        heads, head_dim, window = super()._shape(layer)
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, _LayerSizes())
            return KVLayer(own.num_key_value_heads or heads, own.head_dim or head_dim, window)
        if self._slides(layer):
            return KVLayer(heads, head_dim, window)
        return KVLayer((self.attention_k_eq_v and self.num_global_key_value_heads) or heads, self.global_head_dim)

    def _rotaries(self) -> Sequence[Rotary]:
        last = self._shape(self.num_hidden_layers - 1)
        sliding = next(map(self._shape, filter(self._slides, range(self.num_hidden_layers))), last)
        return self.rope_parameters.rotary(last.head_dim), self.local_rope.rotary(sliding.head_dim)

    def _inner_size(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and layer >= self._num_cached else 1)

    def _slides(self, layer: int) -> bool:
        return super()._slides(layer) and layer + 1 < self.num_hidden_layers

    def _slides_by_rule(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0
