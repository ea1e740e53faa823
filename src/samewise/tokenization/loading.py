"""Which tokenizer a model's files call for, and the one that nearly all get."""

import logging
from collections.abc import Sequence
from functools import partial

import tokenizers
from tokenizers import Encoding, models

from samewise.checkpoint import ModelFiles
from samewise.errors import SamewiseError, brief, first_line
from samewise.tokenization import builders
from samewise.tokenization.ambiguity import replace_ids, settle
from samewise.tokenization.byt5 import ByT5Tokenizer
from samewise.tokenization.config import (
    NeedsTransformersError,
    TokenizerConfig,
    read_config,
    read_settings,
    read_templates,
)
from samewise.tokenization.fairseq import M2m100Tokenizer, MarianTokenizer
from samewise.tokenization.tokenizer import Tokenizer

_log = logging.getLogger("samewise")

_TABLE_CLASSES = {
    "MarianTokenizer": MarianTokenizer,
    "M2M100Tokenizer": M2m100Tokenizer,
    "ByT5Tokenizer": ByT5Tokenizer,
}
_LONG_TEXT = 10_000
_BATCH = 4096  # The library's encodings are far larger than their ids, so only this many live at once.


def load_tokenizer_files(
    files: ModelFiles, default: str | None, named: object = None, *, insists: bool = False, as_stored: bool = False
) -> Tokenizer:
    """`default` is the family's class, and `named` the one in config.json.

    With `as_stored`, what would need transformers runs as its files say, with a warning.
    """
    config = read_config(files)
    name = config.get("tokenizer_class") or named or default
    readable = (
        {"tokenizer.json"} if default == "TokenizersBackend" else {"tokenizer.json", "merges.txt", "tokenizer.model"}
    )
    if insists and readable & files.names:
        name = default
    name = str(name).removesuffix("Fast") if name else None
    if insists and not readable & files.names:
        # transformers then converts tokenizer.model without the class's own steps. Llama's builder can do the same.
        config = {"padding_side": "right", **config, "as_sentencepiece": True}
        if "tokenizer.model" in files.names and name not in ("LlamaTokenizer", default):
            overruled = f"{files.name} names a {name}, which transformers does not use for this model"
            if not as_stored:
                raise NeedsTransformersError(overruled)
            _log.warning("%s. samewise uses it, so the ids may differ.", overruled)
    if not (name in _TABLE_CLASSES or builders.knows(name)):
        lacking = f"{files.name} has a tokenizer of the class {brief(name)}, which samewise lacks"
        if not (as_stored and "tokenizer.json" in files.names):
            raise NeedsTransformersError(lacking)
        _log.warning("%s. Its tokenizer.json runs as stored, so the ids may differ from the class's.", lacking)
    try:
        own = _TABLE_CLASSES.get(name or "")
        return own(files, config) if own else NativeTokenizer(files, config, name)
    except SamewiseError:
        raise
    except Exception as error:  # Each file was read by now, so none is to blame.
        raise NeedsTransformersError(
            f"samewise cannot make a {name or 'tokenizer'} of the files and settings of {files.name} "
            f"({type(error).__name__}: {first_line(error)})"
        ) from error


class NativeTokenizer(Tokenizer):
    """Runs on the `tokenizers` library alone."""

    def __init__(self, files: ModelFiles, config: TokenizerConfig, class_name: str | None) -> None:
        self._pipeline, config = builders.build(files, config, class_name)
        self._replaced = settle(self._pipeline, files.name)
        settings = read_settings(config, read_templates(files), is_bpe=isinstance(self._pipeline.model, models.BPE))
        added = self._pipeline.get_added_tokens_decoder()
        super().__init__(
            settings,
            special_ids={number for number, token in added.items() if token.special},
            vocab_size=self._pipeline.get_vocab_size(with_added_tokens=False),
            cleans_up=bool(config.get("clean_up_tokenization_spaces") and settings.may_clean_up),
        )

    def __len__(self) -> int:
        return int(self._pipeline.get_vocab_size())

    def get_vocab(self) -> dict[str, int]:
        return dict(self._pipeline.get_vocab())

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        encode = partial(self._pipeline.encode_batch_fast, add_special_tokens=add_special_tokens)
        chunks = (list(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH))
        return [replace_ids(encoding.ids, self._replaced) for chunk in chunks for encoding in encode(chunk)]

    def encode_target_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return self.encode_batch(texts, add_special_tokens)

    def unknown_in(self, text: str) -> list[str]:
        encoding, unknown = self._encoding(text, False), self.unk_token_id
        parts = (
            text[start:end]
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if token == unknown
        )
        return [part for part in dict.fromkeys(parts) if part.strip() != self.special_tokens_map["unk_token"]]

    def join(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        if len(token_ids) < _LONG_TEXT:  # As in `_encoding`.
            return str(self._pipeline.decode(token_ids, skip_special_tokens=skip_special_tokens))
        return str(self._pipeline.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0])

    def piece(self, token_id: int) -> str | None:
        piece: str | None = self._pipeline.id_to_token(token_id)
        return piece

    def id_of(self, piece: str) -> int | None:
        number: int | None = self._pipeline.token_to_id(piece)
        return number

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return replace_ids(self._encoding(text, add_special_tokens).ids, self._replaced)

    def _tokenize(self, text: str) -> list[str]:
        return list(self._encoding(text, False).tokens)

    def _join_pieces(self, pieces: list[str]) -> str:
        decoder = self._pipeline.decoder
        return str(decoder.decode(pieces)) if decoder else " ".join(pieces)

    def _encoding(self, text: str, add_special_tokens: bool) -> Encoding:
        # Only the batch call releases the GIL, which a long text would keep from the engine. It also starts threads.
        if len(text) < _LONG_TEXT:
            return self._pipeline.encode(text, add_special_tokens=add_special_tokens)
        return self._pipeline.encode_batch([text], add_special_tokens=add_special_tokens)[0]


class EmptyTokenizer(NativeTokenizer):
    """For a model that is only ever given ids."""

    def __init__(self) -> None:
        self._pipeline, self._replaced = tokenizers.Tokenizer(models.BPE()), {}
        Tokenizer.__init__(self, read_settings({}, {}, is_bpe=True), special_ids=set(), vocab_size=0, cleans_up=False)
