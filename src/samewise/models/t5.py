"""T5 v1.0, v1.1 and Flan; mT5 and umT5."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Epsilon, Family, Size
from samewise.models.ops import UNFIXED_CONTEXT, KVLayer, LinearSpec, ModelDims, Ops, RelativeBias, T
from samewise.models.portable_math import log

_EMBEDDINGS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")


class T5(Family):
    default_tokenizer: ClassVar[str | None] = "T5Tokenizer"
    has_bias_in_each_layer: ClassVar[bool] = False
    other_defaults: ClassVar[dict[str, Any]] = {}
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }

    vocab_size: Size = 32128
    d_model: Size = 512
    d_kv: Count = 64
    d_ff: Size = 2048
    num_layers: Count = 6
    num_decoder_layers: Count | None = None
    num_heads: Count = 8
    relative_attention_num_buckets: Annotated[Count, Field(ge=4)] = 32
    relative_attention_max_distance: Annotated[int, Field(le=1 << 15)] = 128
    layer_norm_epsilon: Epsilon = 1e-6
    dense_act_fn: ActivationName
    is_gated_act: bool
    tie_word_embeddings: bool | None = True
    scale_decoder_outputs: bool

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        name = config.get("feed_forward_proj", "relu")
        is_odd = isinstance(name, str) and name.removeprefix("gated-") not in ACTIVATIONS
        return "feed_forward_proj" if is_odd else super().unsupported(config)

    @model_validator(mode="before")
    @classmethod
    def _derive(cls, config: dict[str, Any]) -> dict[str, Any]:
        """What older files leave implicit. transformers 5 writes these out, and always says that the head is tied."""
        config = cls.other_defaults | config
        feed_forward = str(config.get("feed_forward_proj", "relu"))
        return {
            "dense_act_fn": "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-"),
            "is_gated_act": feed_forward.startswith("gated-"),
            "scale_decoder_outputs": config.get("tie_word_embeddings") is not False,
            **config,
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise ValueError("relative_attention_max_distance must be above half of relative_attention_num_buckets")
        return self

    @property
    def dims(self) -> ModelDims:
        layers = (KVLayer(self.num_heads, self.d_kv),) * (self.num_decoder_layers or self.num_layers)
        return ModelDims(self.vocab_size, layers, UNFIXED_CONTEXT, has_fixed_positions=False, has_encoder=True)

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        """transformers 5 declares the head tied even where it has weights of its own."""
        return (*_EMBEDDINGS, "lm_head")

    def encode(self, ops: Ops[T]) -> None:
        x = ops.embed(self._embedding("encoder"))
        for layer in range(self.num_layers):
            name = f"encoder.block.{layer}.layer"
            x = self._encoder_attention(ops, self._norm(ops, x, f"{name}.0"), layer, residual=x)
            x = self._feed_forward(ops, x, f"{name}.1")
        x = ops.rms_norm(x, "encoder.final_layer_norm", self.layer_norm_epsilon)
        for layer in range(len(self.dims.kv_layers)):
            k, v = self._project(ops, x, f"decoder.block.{layer}.layer.1.EncDecAttention", "kv")
            ops.write_cache(layer, k, v)

    def decode(self, ops: Ops[T]) -> T:
        x = ops.embed(self._embedding("decoder"))
        for layer in range(len(self.dims.kv_layers)):
            name = f"decoder.block.{layer}.layer"
            q, k, v = self._project(ops, self._norm(ops, x, f"{name}.0"), f"{name}.0.SelfAttention", "qkv")
            ops.write_cache(layer, k, v)
            h = ops.paged_attention(q, layer, scale=1.0, bias=self._bias("decoder", layer))
            x = ops.linear(h, self._output(f"{name}.0.SelfAttention"), residual=x)

            [q] = self._project(ops, self._norm(ops, x, f"{name}.1"), f"{name}.1.EncDecAttention", "q")
            h = ops.cross_attention(q, layer, scale=1.0)
            x = ops.linear(h, self._output(f"{name}.1.EncDecAttention"), residual=x)
            x = self._feed_forward(ops, x, f"{name}.2")
        return x

    def logits(self, ops: Ops[T], hidden: T) -> T:
        scale = 1 / np.sqrt(self.d_model) if self.scale_decoder_outputs else 1.0
        hidden = ops.rms_norm(hidden, "decoder.final_layer_norm", self.layer_norm_epsilon, scale=scale)
        tied = () if self.tie_word_embeddings is False else _EMBEDDINGS
        return ops.linear(hidden, LinearSpec("lm_head", self.d_model, self.vocab_size, tied=tied))

    def _encoder_attention(self, ops: Ops[T], x: T, layer: int, residual: T) -> T:
        q, k, v = self._project(ops, x, name := f"encoder.block.{layer}.layer.0.SelfAttention", "qkv")
        h = ops.encoder_attention(q, k, v, heads=self.num_heads, scale=1.0, bias=self._bias("encoder", layer))
        return ops.linear(h, self._output(name), residual=residual)

    def _feed_forward(self, ops: Ops[T], x: T, name: str) -> T:
        def widen(part: str) -> LinearSpec:
            return LinearSpec(f"{name}.DenseReluDense.{part}", self.d_model, self.d_ff)

        first, second = (widen("wi_0"), widen("wi_1")) if self.is_gated_act else (widen("wi"), None)
        h = ops.linear(self._norm(ops, x, name), first, activation=ACTIVATIONS[self.dense_act_fn], up=second)
        return ops.linear(h, LinearSpec(f"{name}.DenseReluDense.wo", self.d_ff, self.d_model), residual=x)

    def _norm(self, ops: Ops[T], x: T, name: str) -> T:
        return ops.rms_norm(x, f"{name}.layer_norm", self.layer_norm_epsilon)

    def _project(self, ops: Ops[T], x: T, name: str, parts: str) -> list[T]:
        return [
            *ops.project(x, *(LinearSpec(f"{name}.{part}", self.d_model, self.num_heads * self.d_kv) for part in parts))
        ]

    def _output(self, name: str) -> LinearSpec:
        return LinearSpec(f"{name}.o", self.num_heads * self.d_kv, self.d_model)

    def _embedding(self, stack: str) -> LinearSpec:
        # Only v1.0, which scales its output, ever has a head that can stand in for the embedding.
        head = ("lm_head",) if self.scale_decoder_outputs else ()
        return LinearSpec(f"{stack}.embed_tokens", self.d_model, self.vocab_size, tied=_EMBEDDINGS + head)

    def _bias(self, stack: str, layer: int) -> RelativeBias:
        buckets = self.relative_attention_num_buckets
        by_distance = relative_buckets(buckets, self.relative_attention_max_distance, both_ways=stack == "encoder")
        return RelativeBias(
            f"{stack}.block.{layer if self.has_bias_in_each_layer else 0}.layer.0"
            ".SelfAttention.relative_attention_bias",
            buckets,
            self.num_heads,
            by_distance,
        )


class Mt5(T5):
    other_defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 250112,
        "d_ff": 1024,
        "num_layers": 8,
        "num_heads": 6,
        "feed_forward_proj": "gated-gelu",
    }

    @field_validator("scale_decoder_outputs")
    @classmethod
    def _never_scale(cls, _: bool) -> bool:
        return False


class Umt5(T5):
    default_tokenizer: ClassVar[str | None] = "TokenizersBackend"
    insists_on_tokenizer: ClassVar[bool] = True
    has_bias_in_each_layer: ClassVar[bool] = True
    other_defaults: ClassVar[dict[str, Any]] = Mt5.other_defaults


@cache
def relative_buckets(buckets: int, reach: int, *, both_ways: bool) -> tuple[int, ...]:
    """The bucket of each (key - query) from -reach to reach. Rounds to float32 wherever transformers does."""
    count = buckets // 2 if both_ways else buckets
    exact = count // 2
    f32 = np.float32
    span = f32(log(reach / exact))
    steps = (
        f32(log(float(f32(distance) / f32(exact)))) / span * f32(count - exact) for distance in range(exact, reach + 1)
    )
    past = [*range(exact), *(min(exact + int(step), count - 1) for step in steps)]
    return (*reversed(past), *(count + bucket if both_ways else 0 for bucket in past[1:]))
