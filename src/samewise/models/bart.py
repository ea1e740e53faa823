import math
from typing import ClassVar, Self

from pydantic import model_validator

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Family, Size
from samewise.ops import Dense, Ops, Shape, T

_EMBEDDINGS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
_POSITION_OFFSET = 2
_EPSILON = 1e-5


class Bart(Family):
    tensor_prefix: ClassVar[str] = "model."
    default_tokenizer: ClassVar[str | None] = "RobertaTokenizer"

    vocab_size: Size = 50265
    max_position_embeddings: Size = 1024
    d_model: Size = 1024
    encoder_layers: Count = 12
    encoder_ffn_dim: Size = 4096
    encoder_attention_heads: Count = 16
    decoder_layers: Count = 12
    decoder_ffn_dim: Size = 4096
    decoder_attention_heads: Count = 16
    activation_function: ActivationName = "gelu"
    scale_embedding: bool | None = False
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError("d_model must be a multiple of the numbers of heads")
        return self

    @property
    def shape(self) -> Shape:
        heads, positions = self.decoder_attention_heads, self.max_position_embeddings
        return Shape(self.vocab_size, self.decoder_layers, heads, self.d_model // heads, positions, has_encoder=True)

    def encode(self, ops: Ops[T]) -> None:
        x = self._embed(ops, "encoder")
        heads = self.encoder_attention_heads
        for layer in range(self.encoder_layers):
            name = f"encoder.layers.{layer}"
            q, k, v = self._project(ops, x, f"{name}.self_attn", "qkv")
            h = ops.encoder_attention(q, k, v, heads=heads, scale=1 / math.sqrt(self.d_model // heads))
            x = self._join(ops, x, h, f"{name}.self_attn")
            x = self._feed_forward(ops, x, name, self.encoder_ffn_dim)
        for layer in range(self.decoder_layers):
            k, v = self._project(ops, x, f"decoder.layers.{layer}.encoder_attn", "kv")
            ops.write_cache(layer, k, v)

    def decode(self, ops: Ops[T]) -> T:
        x = self._embed(ops, "decoder")
        scale = 1 / math.sqrt(self.shape.head_dim)
        for layer in range(self.decoder_layers):
            name = f"decoder.layers.{layer}"
            q, k, v = self._project(ops, x, f"{name}.self_attn", "qkv")
            ops.write_cache(layer, k, v)
            x = self._join(ops, x, ops.paged_attention(q, layer, scale=scale), f"{name}.self_attn")
            [q] = self._project(ops, x, f"{name}.encoder_attn", "q")
            x = self._join(ops, x, ops.cross_attention(q, layer, scale=scale), f"{name}.encoder_attn")
            x = self._feed_forward(ops, x, name, self.decoder_ffn_dim)
        return x

    def logits(self, ops: Ops[T], hidden: T) -> T:
        tied = _EMBEDDINGS if self.tie_word_embeddings else ()
        return ops.linear(
            hidden, Dense("lm_head", self.d_model, self.vocab_size, tied=tied, optional_bias="final_logits_bias")
        )

    def _embed(self, ops: Ops[T], stack: str) -> T:
        tied = _EMBEDDINGS if self.tie_word_embeddings else ("shared",)
        tokens = Dense(f"{stack}.embed_tokens", self.d_model, self.vocab_size, tied=tied)
        positions = Dense(f"{stack}.embed_positions", self.d_model, self.max_position_embeddings + _POSITION_OFFSET)
        x = ops.embed(tokens, scale=math.sqrt(self.d_model) if self.scale_embedding else 1.0)
        x = ops.add_positions(x, positions, offset=_POSITION_OFFSET)
        return ops.layer_norm(x, f"{stack}.layernorm_embedding", _EPSILON)

    def _project(self, ops: Ops[T], x: T, name: str, parts: str) -> list[T]:
        return [
            *ops.project(x, *(Dense(f"{name}.{part}_proj", self.d_model, self.d_model, bias=True) for part in parts))
        ]

    def _join(self, ops: Ops[T], x: T, attended: T, name: str) -> T:
        x = ops.linear(attended, Dense(f"{name}.out_proj", self.d_model, self.d_model, bias=True), residual=x)
        return ops.layer_norm(x, f"{name}_layer_norm", _EPSILON)

    def _feed_forward(self, ops: Ops[T], x: T, name: str, inner: int) -> T:
        h = ops.linear(
            x, Dense(f"{name}.fc1", self.d_model, inner, bias=True), activation=ACTIVATIONS[self.activation_function]
        )
        x = ops.linear(h, Dense(f"{name}.fc2", inner, self.d_model, bias=True), residual=x)
        return ops.layer_norm(x, f"{name}.final_layer_norm", _EPSILON)
