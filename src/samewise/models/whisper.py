from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from samewise.models.bart import Bart
from samewise.models.family import Count, Size
from samewise.models.ops import FeatureDims, LinearSpec, ModelDims, Ops, T

FRAMES_PER_POSITION = 2
_TAPS = 3
_EMBEDDINGS = ("decoder.embed_tokens", "proj_out")


def _odd(width: int) -> int:
    if width % 2 == 0:
        raise ValueError("it must be odd")
    return width


class Whisper(Bart):
    """mBART's layers, on a log-mel spectrogram that two convolutions bring to half its length."""

    default_tokenizer: ClassVar[str | None] = "WhisperTokenizer"
    norms_first: ClassVar[bool] = True
    biased_projections: ClassVar[str] = "qv"

    vocab_size: Size = 51865
    num_mel_bins: Count = 80
    max_source_positions: Annotated[int, Field(gt=1, le=1 << 16)] = 1500
    max_position_embeddings: Size = Field(448, validation_alias="max_target_positions")
    d_model: Size = 384
    encoder_layers: Count = 4
    encoder_ffn_dim: Size = 1536
    encoder_attention_heads: Count = 6
    decoder_layers: Count = 4
    decoder_ffn_dim: Size = 1536
    decoder_attention_heads: Count = 6
    median_filter_width: Annotated[int, Field(gt=0, lt=256), AfterValidator(_odd)] = 7

    @property
    def dims(self) -> ModelDims:
        features = FeatureDims(self.max_source_positions, FRAMES_PER_POSITION * self.num_mel_bins)
        return replace(super().dims, features=features)

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return _EMBEDDINGS if self.tie_word_embeddings else _EMBEDDINGS[:1]

    def logits(self, ops: Ops[T], hidden: T) -> T:
        head = LinearSpec("proj_out", self.d_model, self.vocab_size, tied=self._tied("proj_out"))
        return ops.linear(self._norm(ops, hidden, "decoder.layer_norm", self.norms_first), head)

    def _tied(self, name: str) -> tuple[str, ...]:
        return _EMBEDDINGS if self.tie_word_embeddings else ()

    def _embed(self, ops: Ops[T], stack: str) -> T:
        """transformers never applies its scale_embedding."""
        if stack == "encoder":
            x, positions = self._convolve(ops), self.max_source_positions
        else:
            tokens = LinearSpec(name := "decoder.embed_tokens", self.d_model, self.vocab_size, tied=self._tied(name))
            x, positions = ops.embed(tokens), self.max_position_embeddings
        return ops.add_positions(x, LinearSpec(f"{stack}.embed_positions", self.d_model, positions))

    def _convolve(self, ops: Ops[T]) -> T:
        """A row has an even frame and an odd one. The second convolution, whose stride is 2, is centred on the even."""

        def convolution(name: str, channels: int, *taps: tuple[T, int]) -> T:
            layer = LinearSpec(f"encoder.{name}", _TAPS * channels, self.d_model, bias=True, taps=_TAPS, is_exact=True)
            return ops.linear(ops.stack_taps(*taps), layer, activation="gelu")

        bins = self.num_mel_bins
        even, odd = ops.split(ops.features(FRAMES_PER_POSITION * bins), [bins, bins])
        at_even = convolution("conv1", bins, (odd, -1), (even, 0), (odd, 0))
        at_odd = convolution("conv1", bins, (even, 0), (odd, 0), (even, 1))
        return convolution("conv2", self.d_model, (at_odd, -1), (at_even, 0), (at_odd, 0))
