"""Marian's and M2M100's tokenizers: SentencePiece cuts the text, and vocab.json numbers the pieces."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

from samewise.checkpoint import ModelFiles
from samewise.errors import LoadError
from samewise.tokenization.config import NeedsTransformersError, TokenizerConfig
from samewise.tokenization.languages import M2M100
from samewise.tokenization.table import TableTokenizer

_ENDS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_MARIAN_CODE = re.compile(r">>.*?<<", re.DOTALL)


class _PieceTokenizer(TableTokenizer):
    strips_text = True
    _needed_roles = ("eos_token", "unk_token")
    _after_special = ""

    def __init__(
        self, files: ModelFiles, config: TokenizerConfig, models: Sequence[str], codes: Sequence[str] = ()
    ) -> None:
        if absent := [name for name in dict.fromkeys(["vocab.json", *models]) if name not in files.names]:
            raise files.missing(", and no ".join(absent))
        self._source, self._target = (_load(files, name) for name in models)
        ids = files.read_json("vocab.json") or {}
        if not all(type(number) is int for number in ids.values()):
            raise files.damaged("vocab.json", ValueError("an id is not an integer"))
        by_code = {code: number for number, code in enumerate(codes, len(ids))}
        super().__init__(files, config, ids | config.get("added_tokens", {}) | by_code, len(ids))

    def encode_target(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._framed(self._cut(text, partial(self._pieces_of, model=self._target)), add_special_tokens)

    def join(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = ""
        for is_special, run in groupby(self._kept(token_ids, skip_special_tokens), self.special_ids.__contains__):
            pieces = [self._pieces[token] for token in run]
            text += "".join(piece + self._after_special for piece in pieces) if is_special else self._spell(pieces)
        return text.strip()

    def _cut_plain(self, text: str) -> list[str]:
        return self._pieces_of(text, self._source)

    def _pieces_of(self, text: str, model: Any) -> list[str]:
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

    def _pieces_of(self, text: str, model: Any) -> list[str]:
        if code := _MARIAN_CODE.match(text):
            return [code[0], *super()._pieces_of(text[code.end() :], model)]
        return super()._pieces_of(text, model)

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
