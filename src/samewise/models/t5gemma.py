"""T5Gemma: an encoder and a decoder of Gemma 2's layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import model_validator

from samewise.models.family import Family
from samewise.models.gemma2 import Gemma2
from samewise.models.ops import LinearSpec, ModelDims, Ops, T

_HEAD = "lm_head.out_proj"


class _Stack(Gemma2):
    side: ClassVar[str]

    def _add_attention(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T]) -> T:
        h = self._attention(ops, self._norm(ops, x, f"{self._name(layer)}.pre_self_attn_layernorm"), layer, angles)
        return ops.add(x, self._norm(ops, h, f"{self._name(layer)}.post_self_attn_layernorm"))

    def _name(self, layer: int) -> str:
        return f"{self.side}.layers.{layer}"


class _Encoder(_Stack):
    side: ClassVar[str] = "encoder"

    def run(self, ops: Ops[T]) -> T:
        return self._norm(ops, self.decode(ops), "encoder.norm")

    def _embed(self, ops: Ops[T]) -> T:
        table = LinearSpec("encoder.embed_tokens", self.hidden_size, self.vocab_size)
        return ops.embed(table, scale=math.sqrt(self.hidden_size))

    def _layer(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T]) -> T:
        return self._add_feed_forward(ops, self._add_attention(ops, x, layer, angles), layer)

    def _attend(self, ops: Ops[T], q: T, k: T, v: T, layer: int) -> T:
        window, heads = self._window(layer), self.num_attention_heads
        reach = window and min(window + 1, 1 << 24)  # Its window does not count the query's own token.
        return ops.encoder_attention(q, k, v, heads=heads, scale=self._scale(), window=reach, cap=self._cap())


class _Decoder(_Stack):
    side: ClassVar[str] = "decoder"

    def write_source(self, ops: Ops[T], source: T, width: int) -> None:
        for layer in range(self.num_hidden_layers):
            parts = (replace(self._projection(layer, part, "cross_attn"), inputs=width) for part in "kv")
            ops.write_cache(layer, *ops.project(source, *parts))

    def logits(self, ops: Ops[T], hidden: T) -> T:
        head = self._vocabulary(_HEAD, tied="decoder.embed_tokens")
        return self._capped(ops, ops.linear(self._norm(ops, hidden, "decoder.norm"), head))

    def _embed(self, ops: Ops[T]) -> T:
        return ops.embed(self._vocabulary("decoder.embed_tokens", tied=_HEAD), scale=math.sqrt(self.hidden_size))

    def _layer(self, ops: Ops[T], x: T, layer: int, angles: Sequence[T]) -> T:
        name, x = self._name(layer), self._add_attention(ops, x, layer, angles)
        h = self._norm(ops, x, f"{name}.pre_cross_attn_layernorm")
        h = ops.linear(h, self._projection(layer, "q", "cross_attn"))
        h = ops.cross_attention(h, layer, scale=self._scale(), cap=self._cap())
        h = ops.linear(h, self._projection(layer, "o", "cross_attn"))
        x = ops.add(x, self._norm(ops, h, f"{name}.post_cross_attn_layernorm"))
        return self._add_feed_forward(ops, x, layer)


class T5Gemma(Family):
    tensor_prefix: ClassVar[str] = "model."
    default_tokenizer: ClassVar[str | None] = "GemmaTokenizer"

    encoder: _Encoder
    decoder: _Decoder

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        sides = (side for side in ("encoder", "decoder") if isinstance(config.get(side), dict))
        return next((side for side in sides if Gemma2.unsupported(config[side])), None)

    @model_validator(mode="before")
    @classmethod
    def _tie(cls, config: dict[str, Any]) -> dict[str, Any]:
        encoder, decoder = (config.get(side) or {} for side in ("encoder", "decoder"))
        if isinstance(decoder, dict):
            decoder = decoder | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
        return {"encoder": encoder, "decoder": decoder}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.encoder.vocab_size != self.decoder.vocab_size:
            raise ValueError("the encoder and the decoder need one vocab_size")
        return self

    @property
    def dims(self) -> ModelDims:
        positions = min(self.encoder.dims.max_positions, self.decoder.dims.max_positions)
        return replace(self.decoder.dims, max_positions=positions, has_encoder=True)

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return ("decoder.embed_tokens", _HEAD) if self.decoder.tie_word_embeddings else ("decoder.embed_tokens",)

    def encode(self, ops: Ops[T]) -> None:
        self.decoder.write_source(ops, self.encoder.run(ops), self.encoder.hidden_size)

    def decode(self, ops: Ops[T]) -> T:
        return self.decoder.decode(ops)

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return self.decoder.logits(ops, hidden)
