import math
from typing import Any, ClassVar, Self

from pydantic import model_validator

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Epsilon, Family, Size
from samewise.models.rope import Rope, gather_rope_parameters
from samewise.ops import Dense, Ops, Shape, T


class Llama(Family):
    tensor_prefix: ClassVar[str] = "model."

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Epsilon = 1e-6
    rope_parameters: Rope
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {**config, "rope_parameters": gather_rope_parameters(config, default_positions=2048)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.shape.key_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        self.rope_parameters.check(self.shape.head_dim)
        return self

    @property
    def shape(self) -> Shape:
        key_heads = self.num_key_value_heads or self.num_attention_heads
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return Shape(self.vocab_size, self.num_hidden_layers, key_heads, head_dim, self.rope_parameters.context)

    def decode(self, ops: Ops[T]) -> T:
        x = ops.embed(self._vocabulary("embed_tokens", tied="lm_head"))
        angles = ops.angles(self.rope_parameters.rotary(self.shape.head_dim))
        for layer in range(self.num_hidden_layers):
            x = self._attention(ops, x, layer, angles)
            x = self._feed_forward(ops, x, layer)
        return x

    def logits(self, ops: Ops[T], hidden: T) -> T:
        hidden = ops.rms_norm(hidden, "norm", self.rms_norm_eps)
        return ops.linear(hidden, self._vocabulary("lm_head", tied="embed_tokens"))

    def _attention(self, ops: Ops[T], x: T, layer: int, angles: T) -> T:
        def dense(name: str, inputs: int, outputs: int) -> Dense:
            return Dense(f"layers.{layer}.self_attn.{name}_proj", inputs, outputs, self.attention_bias)

        width, head_dim = self.hidden_size, self.shape.head_dim
        queries, keys = self.num_attention_heads * head_dim, self.shape.key_heads * head_dim
        h = ops.rms_norm(x, f"layers.{layer}.input_layernorm", self.rms_norm_eps)
        q, k, v = ops.project(h, dense("q", width, queries), dense("k", width, keys), dense("v", width, keys))
        ops.write_cache(layer, ops.rope(k, angles), v)
        h = ops.paged_attention(ops.rope(q, angles), layer, scale=1 / math.sqrt(head_dim))
        return ops.linear(h, dense("o", queries, width), residual=x)

    def _feed_forward(self, ops: Ops[T], x: T, layer: int) -> T:
        def dense(name: str, inputs: int, outputs: int) -> Dense:
            return Dense(f"layers.{layer}.mlp.{name}_proj", inputs, outputs, self.mlp_bias)

        width, inner = self.hidden_size, self.intermediate_size
        h = ops.rms_norm(x, f"layers.{layer}.post_attention_layernorm", self.rms_norm_eps)
        h = ops.linear(
            h, dense("gate", width, inner), activation=ACTIVATIONS[self.hidden_act], times=dense("up", width, inner)
        )
        return ops.linear(h, dense("down", inner, width), residual=x)

    def _vocabulary(self, name: str, tied: str) -> Dense:
        return Dense(name, self.hidden_size, self.vocab_size, tied=(tied,) if self.tie_word_embeddings else ())
