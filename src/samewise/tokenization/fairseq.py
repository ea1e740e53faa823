"""Marian's and M2M100's tokenizers: SentencePiece cuts the text, and vocab.json numbers the pieces."""

import operator
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from samewise.checkpoint import ModelFiles
from samewise.errors import LoadError
from samewise.tokenization.config import (
    NeedsTransformersError,
    TokenizerConfig,
    added_tokens,
    listed_tokens,
    read_settings,
    read_templates,
)
from samewise.tokenization.languages import M2M100
from samewise.tokenization.tokenizer import Tokenizer

_ENDS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_MARIAN_CODE = re.compile(r">>.*?<<", re.DOTALL)


class _PieceTokenizer(Tokenizer):
    strips_text = True
    _after_special = ""

    def __init__(
        self, files: ModelFiles, config: TokenizerConfig, models: Sequence[str], codes: Sequence[str] = ()
    ) -> None:
        if absent := [name for name in dict.fromkeys(["vocab.json", *models]) if name not in files.names]:
            raise files.missing(", and no ".join(absent))
        self._source, self._target = (_load(files, name) for name in models)
        self._ids = files.read_json("vocab.json") or {}
        size = len(self._ids)
        if not all(type(number) is int for number in self._ids.values()):
            raise files.damaged("vocab.json", ValueError("an id is not an integer"))
        self._ids |= config.get("added_tokens", {})
        self._ids |= {code: number for number, code in enumerate(codes, size)}
        self._ids |= {token.content: number for number, token in listed_tokens(config).items()}
        self._added = {token.content: token for token in added_tokens({}, config)}
        for text in self._added:
            self._ids.setdefault(text, len(self._ids))
        self._pieces = {operator.index(number): piece for piece, number in self._ids.items()}
        self._whole = re.compile(f"({'|'.join(map(re.escape, sorted(self._added, key=len, reverse=True)))})")
        self._before: list[int] = []
        super().__init__(
            read_settings(config, read_templates(files), is_bpe=False),
            vocab_size=size,
            special_ids={self._ids[text] for text, token in self._added.items() if token.special},
            cleans_up=bool(config.get("clean_up_tokenization_spaces")),
        )

    def __len__(self) -> int:
        return len(self._ids)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def encode_target(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._framed(self._cut(text, self._target), add_special_tokens)

    def unknown_in(self, text: str) -> list[str]:
        return [piece for piece in dict.fromkeys(self._cut(text, self._source)) if piece not in self._ids]

    def join(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        known = (token for token in token_ids if token in self._pieces)
        text = ""
        kept = (token for token in known if not (skip_special_tokens and token in self.special_ids))
        for is_special, run in groupby(kept, self.special_ids.__contains__):
            pieces = [self._pieces[token] for token in run]
            text += "".join(piece + self._after_special for piece in pieces) if is_special else self._spell(pieces)
        return text.strip()

    def piece(self, token_id: int) -> str | None:
        return self._pieces.get(token_id)

    def id_of(self, piece: str) -> int | None:
        number: int | None = self._ids.get(piece)
        return number

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._framed(self._tokenize(text), add_special_tokens)

    def _tokenize(self, text: str) -> list[str]:
        return self._cut(text, self._source)

    def _framed(self, pieces: list[str], add_special_tokens: bool) -> list[int]:
        unknown = self.unk_token_id
        ids: list[Any] = [self._ids.get(piece, unknown) for piece in pieces]
        return [*self._before, *ids, self._ids[self.eos_token or ""]] if add_special_tokens else ids

    def _cut(self, text: str, model: Any) -> list[str]:
        parts = self._whole.split(text)
        for index in range(1, len(parts), 2):
            token = self._added[parts[index]]
            parts[index - 1] = parts[index - 1].rstrip() if token.lstrip else parts[index - 1]
            parts[index + 1] = parts[index + 1].lstrip() if token.rstrip else parts[index + 1]
        return [
            piece
            for index, part in enumerate(parts)
            for piece in ([part] if index % 2 else self._cut_plain(part, model))
        ]

    def _cut_plain(self, text: str, model: Any) -> list[str]:
        return list(model.encode(text, out_type=str))

    def _spell(self, pieces: list[str]) -> str:
        return str(self._source.decode_pieces(pieces))


class MarianTokenizer(_PieceTokenizer):
    _after_special = " "

    def __init__(self, files: ModelFiles, config: TokenizerConfig) -> None:
        if config.get("separate_vocabs"):
            raise NeedsTransformersError(
                f"{files.name} has a vocabulary for each language, which samewise does not read"
            )
        super().__init__(files, {**_ENDS, **config}, ["source.spm", "target.spm"])

    def settled_start(self, text: str, length: int) -> str:
        # A language's code is one token, however far off its end is.
        start, closing = text[:length], text.find("<<", length - 1)
        return super().settled_start(start.partition(">>")[0] if closing >= 0 else start, length)

    def _cut_plain(self, text: str, model: Any) -> list[str]:
        if code := _MARIAN_CODE.match(text):
            return [code[0], *super()._cut_plain(text[code.end() :], model)]
        return super()._cut_plain(text, model)

    def _spell(self, pieces: list[str]) -> str:
        return super()._spell(pieces).replace("▁", " ")


class M2m100Tokenizer(_PieceTokenizer):
    def __init__(self, files: ModelFiles, config: TokenizerConfig) -> None:
        codes = [f"__{code}__" for code in M2M100.get(str(config.get("language_codes")), M2M100["m2m100"])]
        super().__init__(
            files, {**_ENDS, "bos_token": "<s>", "sep_token": "</s>", **config}, ["sentencepiece.bpe.model"] * 2, codes
        )
        if (code := f"__{config.get('src_lang') or 'en'}__") not in codes:
            raise LoadError(
                f"The src_lang in tokenizer_config.json of {files.name} is not one of the model's. Mend it."
            )
        self._before = [self._ids[code]]


def _load(files: ModelFiles, name: str) -> Any:
    from sentencepiece import SentencePieceProcessor

    data = files.path(name).read_bytes()
    with files.reading(name):
        model = SentencePieceProcessor()
        model.LoadFromSerializedProto(data)
    return model
