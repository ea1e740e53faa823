"""BART's relatives with sinusoids for positions: Marian, Pegasus, and M2M100 with NLLB."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from samewise.models.bart import Bart
from samewise.models.family import ActivationName, Size
from samewise.models.ops import LinearSpec, Ops, Padding, T
from samewise.models.sinusoids import FairseqSinusoids, Sinusoids

Positions = Annotated[int, Field(gt=0, le=1 << 16)]  # No stored tensor bounds the table that is made for them.


class Marian(Bart):
    default_tokenizer: ClassVar[str | None] = "MarianTokenizer"
    norms_embedding: ClassVar[bool] = False

    vocab_size: Size = 58101
    max_position_embeddings: Positions = 1024
    share_encoder_decoder_embeddings: bool = True

    @classmethod
    def unsupported(cls, config: Mapping[str, Any]) -> str | None:
        has_one = config.get("decoder_vocab_size") in (None, config.get("vocab_size"))
        is_shared = config.get("share_encoder_decoder_embeddings", True)
        return super().unsupported(config) if has_one or is_shared else "decoder_vocab_size"

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        """Its input embedding is the encoder's."""
        others = super().embedding_ties if self.share_encoder_decoder_embeddings and self.tie_word_embeddings else ()
        return tuple(dict.fromkeys(["encoder.embed_tokens", *others]))

    def _tied(self, name: str) -> tuple[str, ...]:
        if self.share_encoder_decoder_embeddings:
            return super()._tied(name)
        return ("decoder.embed_tokens", "lm_head") if self.tie_word_embeddings and "encoder" not in name else ()

    def _add_positions(self, ops: Ops[T], x: T, name: str) -> T:
        rows = self.max_position_embeddings
        return ops.add_positions(x, LinearSpec(name, self.d_model, rows, formula=Sinusoids(rows, self.d_model)))


class Pegasus(Marian):
    default_tokenizer: ClassVar[str | None] = "PegasusTokenizer"
    norms_first: ClassVar[bool] = True

    vocab_size: Size = 50265

    @property
    def embedding_ties(self) -> tuple[str, ...]:
        return super(Marian, self).embedding_ties


class M2m100(Bart):
    default_tokenizer: ClassVar[str | None] = "M2M100Tokenizer"
    norms_first: ClassVar[bool] = True
    norms_embedding: ClassVar[bool] = False

    vocab_size: Size = 128112
    d_model: Annotated[Size, Field(ge=4)] = 1024
    max_position_embeddings: Positions = 1024
    activation_function: ActivationName = "relu"
    scale_embedding: bool | None = True
    pad_token_id: Annotated[int, Field(ge=0, le=1 << 16)] = 1

    def _add_positions(self, ops: Ops[T], x: T, name: str) -> T:
        """As `generate` has it: the decoder's cache counts a padding token, and the encoder does not."""
        pad, rows = self.pad_token_id, self.max_position_embeddings + self.pad_token_id + 1
        table = LinearSpec(name, self.d_model, rows, formula=FairseqSinusoids(rows, self.d_model, pad))
        return ops.add_positions(x, table, offset=pad + 1, padding=Padding(pad, is_skipped=name.startswith("encoder")))
