from typing import ClassVar

from samewise.models.family import Count, Size
from samewise.models.llama import PartlySliding


class Qwen2(PartlySliding):
    default_tokenizer: ClassVar[str | None] = "Qwen2Tokenizer"
    insists_on_tokenizer: ClassVar[bool] = True
    default_positions: ClassVar[int] = 1 << 15

    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Count | None = 32
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def _has_bias(self, part: str) -> bool:
        return part in ("q", "k", "v")

    def _slides_by_rule(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def _window(self, layer: int) -> int | None:
        return super()._window(layer) if self.use_sliding_window else None


class Qwen3(Qwen2):
    insists_on_tokenizer: ClassVar[bool] = False
    norms_heads: ClassVar[bool] = True

    head_dim: Count | None = 128

    def _has_bias(self, part: str) -> bool:
        return self.attention_bias and part in ("q", "k", "v", "o")
