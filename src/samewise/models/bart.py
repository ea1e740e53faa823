import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import model_validator

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Family, Size
from samewise.models.ops import KVLayer, LinearSpec, ModelDims, Ops, T

_EMBEDDINGS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
_POSITION_OFFSET = 2
_EPSILON = 1e-5


class Bart(Family):
    tensor_prefix: ClassVar[str] = "model."
    default_tokenizer: ClassVar[str | None] = "RobertaTokenizer"
    norms_first: ClassVar[bool] = False
    """Whether a block's norm comes before it, with one more after the stack, or after its residual."""
    norms_embedding: ClassVar[bool] = True
    biased_projections: ClassVar[str] = "qkv"
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    }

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

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        """The decoder may have been saved alone, as a causal model."""
        return "is_encoder_decoder" if config.get("is_encoder_decoder") is False else super().unsupported(config)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError("d_model must be a multiple of the numbers of heads")
        return self

    @property
    def dims(self) -> ModelDims:
        shape = KVLayer(self.decoder_attention_heads, self.d_model // self.decoder_attention_heads)
        return ModelDims(
            self.vocab_size, (shape,) * self.decoder_layers, self.max_position_embeddings, has_encoder=True
        )

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return _EMBEDDINGS if self.tie_word_embeddings else ("shared",)

    def encode(self, ops: Ops[T]) -> None:
        def attend(name: str, x: T) -> T:
            q, k, v = self._project(ops, x, name, "qkv")
            return ops.encoder_attention(q, k, v, heads=heads, scale=1 / math.sqrt(self.d_model // heads))

        x, heads = self._embed(ops, "encoder"), self.encoder_attention_heads
        for layer in range(self.encoder_layers):
            x = self._attention(ops, x, f"encoder.layers.{layer}.self_attn", attend)
            x = self._feed_forward(ops, x, f"encoder.layers.{layer}", self.encoder_ffn_dim)
        x = self._norm(ops, x, "encoder.layer_norm", self.norms_first)
        for layer in range(self.decoder_layers):
            k, v = self._project(ops, x, f"decoder.layers.{layer}.encoder_attn", "kv")
            ops.write_cache(layer, k, v)

    def decode(self, ops: Ops[T]) -> T:
        def to_itself(layer: int, name: str, x: T) -> T:
            q, k, v = self._project(ops, x, name, "qkv")
            ops.write_cache(layer, k, v)
            return ops.paged_attention(q, layer, scale=scale)

        def to_source(layer: int, name: str, x: T) -> T:
            [q] = self._project(ops, x, name, "q")
            return ops.cross_attention(q, layer, scale=scale)

        x, scale = self._embed(ops, "decoder"), 1 / math.sqrt(self.d_model // self.decoder_attention_heads)
        for layer in range(self.decoder_layers):
            x = self._attention(ops, x, f"decoder.layers.{layer}.self_attn", partial(to_itself, layer))
            x = self._attention(ops, x, f"decoder.layers.{layer}.encoder_attn", partial(to_source, layer))
            x = self._feed_forward(ops, x, f"decoder.layers.{layer}", self.decoder_ffn_dim)
        return x

    def logits(self, ops: Ops[T], hidden: T) -> T:
        head = LinearSpec(
            "lm_head", self.d_model, self.vocab_size, tied=self._tied("lm_head"), optional_bias="final_logits_bias"
        )
        return ops.linear(self._norm(ops, hidden, "decoder.layer_norm", self.norms_first), head)

    def _tied(self, name: str) -> tuple[str, ...]:
        return _EMBEDDINGS if self.tie_word_embeddings else () if name == "lm_head" else ("shared",)

    def _add_positions(self, ops: Ops[T], x: T, name: str) -> T:
        table = LinearSpec(name, self.d_model, self.max_position_embeddings + _POSITION_OFFSET)
        return ops.add_positions(x, table, offset=_POSITION_OFFSET)

    def _embed(self, ops: Ops[T], stack: str) -> T:
        tokens = LinearSpec(name := f"{stack}.embed_tokens", self.d_model, self.vocab_size, tied=self._tied(name))
        x = ops.embed(tokens, scale=math.sqrt(self.d_model) if self.scale_embedding else 1.0)
        x = self._add_positions(ops, x, f"{stack}.embed_positions")
        return self._norm(ops, x, f"{stack}.layernorm_embedding", self.norms_embedding)

    def _attention(self, ops: Ops[T], x: T, name: str, attend: Callable[[str, T], T]) -> T:
        h = attend(name, self._norm(ops, x, f"{name}_layer_norm", self.norms_first))
        x = ops.linear(h, LinearSpec(f"{name}.out_proj", self.d_model, self.d_model, bias=True), residual=x)
        return self._norm(ops, x, f"{name}_layer_norm", not self.norms_first)

    def _feed_forward(self, ops: Ops[T], x: T, name: str, inner: int) -> T:
        h = self._norm(ops, x, f"{name}.final_layer_norm", self.norms_first)
        h = ops.linear(
            h,
            LinearSpec(f"{name}.fc1", self.d_model, inner, bias=True),
            activation=ACTIVATIONS[self.activation_function],
        )
        x = ops.linear(h, LinearSpec(f"{name}.fc2", inner, self.d_model, bias=True), residual=x)
        return self._norm(ops, x, f"{name}.final_layer_norm", not self.norms_first)

    def _norm(self, ops: Ops[T], x: T, name: str, is_here: bool) -> T:
        return ops.layer_norm(x, name, _EPSILON) if is_here else x

    def _project(self, ops: Ops[T], x: T, name: str, parts: str) -> list[T]:
        width, biased = self.d_model, self.biased_projections
        layers = (LinearSpec(f"{name}.{part}_proj", width, width, bias=part in biased) for part in parts)
        return [*ops.project(x, *layers)]


class Mbart(Bart):
    default_tokenizer: ClassVar[str | None] = "MBartTokenizer"
    norms_first: ClassVar[bool] = True
