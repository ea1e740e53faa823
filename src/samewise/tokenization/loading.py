"""Which tokenizer a model's files call for, and the one that nearly all get."""

import logging
from collections.abc import Sequence
from functools import partial

from tokenizers import Encoding, models

from samewise.checkpoint import ModelFiles
from samewise.errors import brief
from samewise.tokenization import builders
from samewise.tokenization.config import TokenizerConfig, common_arguments, read_config
from samewise.tokenization.fairseq import M2m100Tokenizer, MarianTokenizer
from samewise.tokenization.tokenizer import Tokenizer

_log = logging.getLogger("samewise")

_LONG_TEXT = 10_000
_BATCH = 4096  # The library's encodings are far larger than their ids, so only this many live at once.


def load_tokenizer_files(
    files: ModelFiles, default: str | None, named: object = None, *, insists: bool = False
) -> Tokenizer:
    """`default` is the family's class, and `named` the one in config.json."""
    config = read_config(files)
    name = config.get("tokenizer_class") or named or default
    if insists and "tokenizer.json" in files.names:
        name = default
    elif insists:
        config["as_sentencepiece"] = True  # transformers then converts that file without the class's own steps.
    name = str(name).removesuffix("Fast") if name else None
    if own := {"MarianTokenizer": MarianTokenizer, "M2M100Tokenizer": M2m100Tokenizer}.get(name or ""):
        return own(files, config)
    return NativeTokenizer(files, config, name)


class NativeTokenizer(Tokenizer):
    """Runs on the `tokenizers` library alone."""

    def __init__(self, files: ModelFiles, config: TokenizerConfig, class_name: str | None) -> None:
        self._pipeline, config = builders.build(files, config, class_name)
        if unknown := config.get("unknown_class"):
            _log.warning(
                "%s names the class %s, which samewise lacks: its tokenizer.json runs as stored.",
                files.name,
                brief(unknown),
            )
        may_clean_up = not isinstance(self._pipeline.model, models.BPE) or config.get(
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
        )
        super().__init__(
            special_ids={
                number for number, token in self._pipeline.get_added_tokens_decoder().items() if token.special
            },
            cleans_up=bool(config.get("clean_up_tokenization_spaces") and may_clean_up),
            **common_arguments(files, config),
        )

    def __len__(self) -> int:
        return int(self._pipeline.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self._encoding(text, add_special_tokens).ids
        return ids

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        encode = partial(self._pipeline.encode_batch_fast, add_special_tokens=add_special_tokens)
        chunks = (list(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH))
        return [encoding.ids for chunk in chunks for encoding in encode(chunk)]

    def encode_target_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return self.encode_batch(texts, add_special_tokens)

    def unknown_in(self, text: str) -> list[str]:
        encoding = self._encoding(text, False)
        parts = (
            text[start:end]
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if token == self.unk_token_id
        )
        return [part for part in dict.fromkeys(parts) if part.strip() != self.special_tokens_map["unk_token"]]

    def join(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._pipeline.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def piece(self, token_id: int) -> str | None:
        piece: str | None = self._pipeline.id_to_token(token_id)
        return piece

    def _encoding(self, text: str, add_special_tokens: bool) -> Encoding:
        # Only the batch call releases the GIL, which a long text would keep from the engine. It also starts threads.
        if len(text) < _LONG_TEXT:
            return self._pipeline.encode(text, add_special_tokens=add_special_tokens)
        return self._pipeline.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _id_of(self, piece: str) -> int | None:
        number: int | None = self._pipeline.token_to_id(piece)
        return number
