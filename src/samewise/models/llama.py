import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Epsilon, Family, Size
from samewise.models.ops import KVLayer, LinearSpec, ModelDims, Ops, Rotary, T
from samewise.models.rope import Rope, gather_rope_parameters


class Llama(Family):
    """Its relatives replace the methods in which they differ."""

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
    def _gather(cls, config: Any) -> Any:
        """As a part of another model's config, it may be anything. Validation then refuses it."""
        return config | cls._ropes(config) if isinstance(config, dict) else config

    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"rope_parameters": gather_rope_parameters(config, cls.default_positions)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for shape in self.dims.kv_layers:
            if self.num_attention_heads % shape.heads:
                raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        self._rotaries()
        return self

    @property
    def dims(self) -> ModelDims:
        rope = self.rope_parameters
        return ModelDims(self.vocab_size, self._kv_layers(), rope.context, rope_switch=rope.switch)

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return ("embed_tokens", "lm_head") if self.tie_word_embeddings else ("embed_tokens",)

    def unsupported_length(self, length: int) -> str | None:
        rope = self.rope_parameters
        return f"{rope.rope_type} rope beyond {rope.context} tokens" if rope.context < length <= rope.reach else None

    def decode(self, ops: Ops[T]) -> T:
        x, angles = self._embed(ops), [ops.rope_angles(rotary) for rotary in self._rotaries()]
        for layer in range(self.num_hidden_layers):
            x = self._layer(ops, x, layer, angles)
        return x

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(self._norm(ops, hidden, "norm"), self._vocabulary("lm_head", tied="embed_tokens"))

    def _embed(self, ops: Ops[T]) -> T:
        return ops.embed(self._vocabulary("embed_tokens", tied="lm_head"))

    def _layer(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T]) -> T:
        name = self._name(layer)
        x = self._attention(ops, self._norm(ops, x, f"{name}.input_layernorm"), layer, angles, residual=x)
        return self._feed_forward(ops, self._norm(ops, x, f"{name}.post_attention_layernorm"), layer, residual=x)

    def _attention(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T], residual: T | None = None) -> T:
        q, k, v = self._project(ops, x, layer)
        q, k = self._turn(ops, q, k, layer, angles)
        return ops.linear(self._attend(ops, q, k, v, layer), self._projection(layer, "o"), residual=residual)

    def _attend(self, ops: Ops[T], q: T, k: T, v: T, layer: int) -> T:
        ops.write_cache(layer, k, v)
        return ops.paged_attention(q, layer, scale=self._scale(), cap=self._cap())

    def _project(self, ops: Ops[T], x: T, layer: int) -> Sequence[T]:
        q, k, v = ops.project(x, *(self._projection(layer, part) for part in "qkv"))
        if self.norms_heads:
            q = self._norm(ops, q, f"{self._name(layer)}.self_attn.q_norm", self.num_attention_heads)
            k = self._norm(ops, k, f"{self._name(layer)}.self_attn.k_norm", self._shape(layer).heads)
        return q, k, v

    def _turn(self, ops: Ops[T], q: T, k: T, layer: int, angles: Sequence[T]) -> Sequence[T]:
        """`angles` are those of `_rotaries`."""
        return [ops.rope(x, angles[0], self._head_size) for x in (q, k)]

    def _feed_forward(self, ops: Ops[T], x: T, layer: int, residual: T | None = None) -> T:
        def dense(part: str, inputs: int, outputs: int) -> LinearSpec:
            return LinearSpec(f"{self._name(layer)}.mlp.{part}_proj", inputs, outputs, self._has_bias(part))

        width, inner = self.hidden_size, self._inner_size(layer)
        h = ops.linear(
            x, dense("gate", width, inner), activation=ACTIVATIONS[self.hidden_act], up=dense("up", width, inner)
        )
        return ops.linear(h, dense("down", inner, width), residual=residual)

    def _norm(self, ops: Ops[T], x: T, name: str, heads: int = 1) -> T:
        return ops.rms_norm(x, name, self.rms_norm_eps, heads=heads)

    def _projection(self, layer: int, part: str, module: str = "self_attn") -> LinearSpec:
        """q, k, v or o."""
        heads, head_dim, _ = self._shape(layer)
        width = head_dim * (heads if part in "kv" else self.num_attention_heads)
        sizes = (width, self.hidden_size) if part == "o" else (self.hidden_size, width)
        return LinearSpec(f"{self._name(layer)}.{module}.{part}_proj", *sizes, self._has_bias(part))

    def _vocabulary(self, name: str, tied: str) -> LinearSpec:
        return LinearSpec(name, self.hidden_size, self.vocab_size, tied=(tied,) if self.tie_word_embeddings else ())

    @property
    def _head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def _name(self, layer: int) -> str:
        return f"layers.{layer}"

    def _kv_layers(self) -> tuple[KVLayer, ...]:
        return tuple(map(self._shape, range(self.num_hidden_layers)))

    def _shape(self, layer: int) -> KVLayer:
        return KVLayer(self.num_key_value_heads or self.num_attention_heads, self._head_size, self._window(layer))

    def _window(self, layer: int) -> int | None:
        return None

    def _rotaries(self) -> Sequence[Rotary]:
        return [self.rope_parameters.rotary(self._head_size)]

    def _inner_size(self, layer: int) -> int:
        return self.intermediate_size

    def _has_bias(self, part: str) -> bool:
        return self.attention_bias if part in ("q", "k", "v", "o") else self.mlp_bias

    def _scale(self) -> float:
        return 1 / math.sqrt(self._head_size)

    def _cap(self) -> float | None:
        return None


class PartlySliding(Llama):
    """Some layers have a window: those that `layer_types` names, or else those of the family's rule."""

    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    @abstractmethod
    def _slides_by_rule(self, layer: int) -> bool: ...

    def _slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self._slides_by_rule(layer)
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types needs an entry for each layer")
        return self.layer_types[layer] == "sliding_attention"

    def _window(self, layer: int) -> int | None:
        return self.sliding_window if self._slides(layer) else None
