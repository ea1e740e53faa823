"""GPT-NeoX and Pythia."""

from collections.abc import Sequence
from typing import Any, ClassVar

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Epsilon, Size
from samewise.models.llama import Llama
from samewise.models.ops import KVLayer, LinearSpec, Ops, T
from samewise.models.rope import gather_rope_parameters


class GptNeox(Llama):
    tensor_prefix: ClassVar[str] = "gpt_neox."
    default_tokenizer: ClassVar[str | None] = "GPTNeoXTokenizer"

    vocab_size: Size = 50432
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_hidden_layers: Count = 44
    num_attention_heads: Count = 64
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Epsilon = 1e-5
    attention_bias: bool = True
    use_parallel_residual: bool = True

    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        own = {"rope_theta": config.get("rotary_emb_base"), "partial_rotary_factor": config.get("rotary_pct", 0.25)}
        return {"rope_parameters": gather_rope_parameters(config | own, cls.default_positions, is_partial=True)}

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return ("embed_in", "lm_head") if self.tie_word_embeddings else ("embed_in",)

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(self._norm(ops, hidden, "final_layer_norm"), self._vocabulary("lm_head", tied="embed_in"))

    def _embed(self, ops: Ops[T]) -> T:
        return ops.embed(self._vocabulary("embed_in", tied="lm_head"))

    def _layer(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T]) -> T:
        name, width, inner = f"layers.{layer}", self.hidden_size, self.intermediate_size
        joined = LinearSpec(f"{name}.attention.query_key_value", width, 3 * width, self.attention_bias)
        h = ops.linear(self._norm(ops, x, f"{name}.input_layernorm"), joined)
        q, k, v = ops.split(h, [self._head_size] * 3, heads=self.num_attention_heads)
        q, k = self._turn(ops, q, k, layer, angles)
        h = self._attend(ops, q, k, v, layer)
        attended = ops.linear(h, LinearSpec(f"{name}.attention.dense", width, width, self.attention_bias), residual=x)

        h = self._norm(ops, x if self.use_parallel_residual else attended, f"{name}.post_attention_layernorm")
        widening = LinearSpec(f"{name}.mlp.dense_h_to_4h", width, inner, bias=True)
        h = ops.linear(h, widening, activation=ACTIVATIONS[self.hidden_act])
        return ops.linear(h, LinearSpec(f"{name}.mlp.dense_4h_to_h", inner, width, bias=True), residual=attended)

    def _norm(self, ops: Ops[T], x: T, name: str, heads: int = 1) -> T:
        return ops.layer_norm(x, name, self.layer_norm_eps)

    @property
    def _head_size(self) -> int:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self.hidden_size // self.num_attention_heads

    def _shape(self, layer: int) -> KVLayer:
        return KVLayer(self.num_attention_heads, self._head_size)
