import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Epsilon, Family, Size
from samewise.models.ops import LinearSpec, ModelDims, Ops, T
from samewise.models.rope import Rope, gather_rope_parameters


class Llama(Family):
    tensor_prefix: ClassVar[str] = "model."
    default_positions: ClassVar[int] = 2048
    norms_heads: ClassVar[bool] = False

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
        return {**config, "rope_parameters": gather_rope_parameters(config, default_positions=cls.default_positions)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.dims.num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        self.rope_parameters.check(self.dims.head_dim)
        return self

    @property
    def dims(self) -> ModelDims:
        num_kv_heads = self.num_key_value_heads or self.num_attention_heads
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return ModelDims(self.vocab_size, self.num_hidden_layers, num_kv_heads, head_dim, self.rope_parameters.context)

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return ("embed_tokens", "lm_head") if self.tie_word_embeddings else ("embed_tokens",)

    def unsupported_length(self, length: int) -> str | None:
        rope = self.rope_parameters
        return f"{rope.rope_type} rope beyond {rope.context} tokens" if rope.context < length <= rope.reach else None

    def decode(self, ops: Ops[T]) -> T:
        x = ops.embed(self._vocabulary("embed_tokens", tied="lm_head"))
        angles = ops.rope_angles(self.rope_parameters.rotary(self.dims.head_dim))
        for layer in range(self.num_hidden_layers):
            x = self._attention(ops, self._norm(ops, x, f"layers.{layer}.input_layernorm"), layer, angles, residual=x)
            h = self._norm(ops, x, f"layers.{layer}.post_attention_layernorm")
            x = self._feed_forward(ops, h, layer, residual=x)
        return x

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(self._norm(ops, hidden, "norm"), self._vocabulary("lm_head", tied="embed_tokens"))

    def _attention(self, ops: Ops[T], x: T, layer: int, angles: T, residual: T | None) -> T:
        def dense(part: str, inputs: int, outputs: int) -> LinearSpec:
            return LinearSpec(f"{name}.{part}_proj", inputs, outputs, self._has_bias(part))

        name, width, dims = f"layers.{layer}.self_attn", self.hidden_size, self.dims
        queries, keys = self.num_attention_heads * dims.head_dim, dims.num_kv_heads * dims.head_dim
        q, k, v = ops.project(x, dense("q", width, queries), dense("k", width, keys), dense("v", width, keys))
        if self.norms_heads:
            q = self._norm(ops, q, f"{name}.q_norm", self.num_attention_heads)
            k = self._norm(ops, k, f"{name}.k_norm", dims.num_kv_heads)
        ops.write_cache(layer, ops.rope(k, angles), v)
        h = ops.paged_attention(ops.rope(q, angles), layer, scale=self._scale(), window=self._window(layer))
        return ops.linear(h, dense("o", queries, width), residual=residual)

    def _feed_forward(self, ops: Ops[T], x: T, layer: int, residual: T | None) -> T:
        def dense(part: str, inputs: int, outputs: int) -> LinearSpec:
            return LinearSpec(f"layers.{layer}.mlp.{part}_proj", inputs, outputs, self._has_bias(part))

        width, inner = self.hidden_size, self.intermediate_size
        h = ops.linear(
            x, dense("gate", width, inner), activation=ACTIVATIONS[self.hidden_act], up=dense("up", width, inner)
        )
        return ops.linear(h, dense("down", inner, width), residual=residual)

    def _norm(self, ops: Ops[T], x: T, name: str, heads: int = 1) -> T:
        return ops.rms_norm(x, name, self.rms_norm_eps, heads=heads)

    def _has_bias(self, part: str) -> bool:
        return self.attention_bias if part in ("q", "k", "v", "o") else self.mlp_bias

    def _scale(self) -> float:
        return 1 / math.sqrt(self.dims.head_dim)

    def _window(self, layer: int) -> int | None:
        return None

    def _vocabulary(self, name: str, tied: str) -> LinearSpec:
        return LinearSpec(name, self.hidden_size, self.vocab_size, tied=(tied,) if self.tie_word_embeddings else ())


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


class PartlySliding(Llama):
    """Some layers have a window: those that `layer_types` names, or else those of the family's rule."""

    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    @model_validator(mode="after")
    def _check_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types needs an entry for each layer")
        return self

    @abstractmethod
    def _slides_by_rule(self, layer: int) -> bool: ...

    def _slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self._slides_by_rule(layer)

    def _window(self, layer: int) -> int | None:
        return self.sliding_window if self._slides(layer) else None
