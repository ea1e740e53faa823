import math
from typing import ClassVar, Self

from pydantic import model_validator

from samewise.models.family import ACTIVATIONS, ActivationName, Count, Epsilon, Family, Size
from samewise.models.ops import KVLayer, LinearSpec, ModelDims, Ops, T


class Gpt2(Family):
    tensor_prefix: ClassVar[str] = "transformer."
    default_tokenizer: ClassVar[str | None] = "GPT2Tokenizer"
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Size | None = None
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd must be a multiple of n_head")
        return self

    @property
    def dims(self) -> ModelDims:
        shape = KVLayer(self.n_head, self.n_embd // self.n_head)
        return ModelDims(self.vocab_size, (shape,) * self.n_layer, self.n_positions)

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return ("wte", "lm_head") if self.tie_word_embeddings else ("wte",)

    def decode(self, ops: Ops[T]) -> T:
        width, inner = self.n_embd, self.n_inner or 4 * self.n_embd
        x = ops.embed(self._vocabulary("wte", tied="lm_head"))
        x = ops.add_positions(x, LinearSpec("wpe", width, self.n_positions))
        for layer in range(self.n_layer):
            h = ops.layer_norm(x, f"h.{layer}.ln_1", self.layer_norm_epsilon)
            q, k, v = ops.split(ops.linear(h, _conv(layer, "attn.c_attn", width, 3 * width)), [width] * 3)
            ops.write_cache(layer, k, v)
            h = ops.paged_attention(q, layer, scale=self._attention_scale(layer))
            x = ops.linear(h, _conv(layer, "attn.c_proj", width, width), residual=x)

            h = ops.layer_norm(x, f"h.{layer}.ln_2", self.layer_norm_epsilon)
            h = ops.linear(h, _conv(layer, "mlp.c_fc", width, inner), activation=ACTIVATIONS[self.activation_function])
            x = ops.linear(h, _conv(layer, "mlp.c_proj", inner, width), residual=x)
        return x

    def logits(self, ops: Ops[T], hidden: T) -> T:
        hidden = ops.layer_norm(hidden, "ln_f", self.layer_norm_epsilon)
        return ops.linear(hidden, self._vocabulary("lm_head", tied="wte"))

    def _vocabulary(self, name: str, tied: str) -> LinearSpec:
        return LinearSpec(name, self.n_embd, self.vocab_size, tied=(tied,) if self.tie_word_embeddings else ())

    def _attention_scale(self, layer: int) -> float:
        scale = 1 / math.sqrt(self.n_embd // self.n_head) if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


def _conv(layer: int, name: str, inputs: int, outputs: int) -> LinearSpec:
    return LinearSpec(f"h.{layer}.{name}", inputs, outputs, bias=True, transposed=True)
