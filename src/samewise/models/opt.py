import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Family, Size
from samewise.models.ops import KVLayer, LinearSpec, ModelDims, Ops, T

_TOKENS = "decoder.embed_tokens"
_POSITION_OFFSET = 2
_EPSILON = 1e-5


class Opt(Family):
    tensor_prefix: ClassVar[str] = "model."
    default_tokenizer: ClassVar[str | None] = "GPT2Tokenizer"

    vocab_size: Size = 50272
    hidden_size: Size = 768
    ffn_dim: Size = 3072
    word_embed_proj_dim: Size | None = None
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Size = 2048
    activation_function: ActivationName = "relu"
    do_layer_norm_before: bool = True
    remove_final_layer_norm: bool = Field(False, validation_alias="_remove_final_layer_norm")
    enable_bias: bool = True
    tie_word_embeddings: bool = True

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        key = "layer_norm_elementwise_affine"
        return key if config.get(key) is False else super().unsupported(config)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def dims(self) -> ModelDims:
        shape = KVLayer(self.num_attention_heads, self.hidden_size // self.num_attention_heads)
        return ModelDims(self.vocab_size, (shape,) * self.num_hidden_layers, self.max_position_embeddings)

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return (_TOKENS, "lm_head") if self.tie_word_embeddings else (_TOKENS,)

    def decode(self, ops: Ops[T]) -> T:
        width, x = self.hidden_size, ops.embed(table := self._vocabulary(_TOKENS, tied="lm_head"))
        if table.inputs != width:
            x = ops.linear(x, LinearSpec("decoder.project_in", table.inputs, width))
        positions = LinearSpec("decoder.embed_positions", width, self.max_position_embeddings + _POSITION_OFFSET)
        x = ops.add_positions(x, positions, offset=_POSITION_OFFSET)
        for layer in range(self.num_hidden_layers):
            x = self._layer(ops, x, layer)
        return x

    def logits(self, ops: Ops[T], hidden: T) -> T:
        head = self._vocabulary("lm_head", tied=_TOKENS)
        if self.do_layer_norm_before and not self.remove_final_layer_norm:
            hidden = ops.layer_norm(hidden, "decoder.final_layer_norm", _EPSILON)
        if head.inputs != self.hidden_size:
            hidden = ops.linear(hidden, LinearSpec("decoder.project_out", self.hidden_size, head.inputs))
        return ops.linear(hidden, head)

    def _layer(self, ops: Ops[T], x: T, layer: int) -> T:
        def dense(part: str, inputs: int, outputs: int) -> LinearSpec:
            return LinearSpec(f"{name}.{part}", inputs, outputs, self.enable_bias)

        def norm(x: T, part: str, *, before: bool) -> T:
            return ops.layer_norm(x, f"{name}.{part}", _EPSILON) if before == self.do_layer_norm_before else x

        name, width = f"decoder.layers.{layer}", self.hidden_size
        h = norm(x, "self_attn_layer_norm", before=True)
        q, k, v = ops.project(h, *(dense(f"self_attn.{part}_proj", width, width) for part in "qkv"))
        ops.write_cache(layer, k, v)
        h = ops.paged_attention(q, layer, scale=1 / math.sqrt(width // self.num_attention_heads))
        x = ops.linear(h, dense("self_attn.out_proj", width, width), residual=x)
        x = norm(x, "self_attn_layer_norm", before=False)

        h = norm(x, "final_layer_norm", before=True)
        h = ops.linear(h, dense("fc1", width, self.ffn_dim), activation=ACTIVATIONS[self.activation_function])
        return norm(ops.linear(h, dense("fc2", self.ffn_dim, width), residual=x), "final_layer_norm", before=False)

    def _vocabulary(self, name: str, tied: str) -> LinearSpec:
        width = self.word_embed_proj_dim or self.hidden_size
        return LinearSpec(name, width, self.vocab_size, tied=(tied,) if self.tie_word_embeddings else ())
