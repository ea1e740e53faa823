"""ByT5's tokenizer: three special tokens, and then a token for each byte."""

from collections.abc import Sequence

from samewise.checkpoint import ModelFiles
from samewise.tokenization.config import TokenizerConfig
from samewise.tokenization.table import TableTokenizer

_SPECIALS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_BYTES = range(len(_SPECIALS), len(_SPECIALS) + 256)


class ByT5Tokenizer(TableTokenizer):
    def __init__(self, files: ModelFiles, config: TokenizerConfig) -> None:
        config = {**_SPECIALS, "extra_ids": 125, **config}
        ids = {chr(byte): number for byte, number in enumerate(_BYTES)} | config.get("added_tokens", {})
        for number, role in enumerate(_SPECIALS):
            if isinstance(token := config[role], str):
                config[role] = token = {"content": token, "lstrip": True, "rstrip": True}
            ids[token["content"]] = number
        super().__init__(files, config, ids, len(_BYTES))

    def join(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return b"".join(map(self.token_bytes, self._kept(token_ids, skip_special_tokens))).decode(errors="ignore")

    def hides_an_ending(self, token_ids: Sequence[int]) -> bool:
        """Half a character leaves no mark in its text."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace").endswith("\N{REPLACEMENT CHARACTER}")

    def token_bytes(self, token_id: int) -> bytes:
        return bytes([token_id - _BYTES.start]) if token_id in _BYTES else self._pieces.get(token_id, "").encode()

    def _cut_plain(self, text: str) -> list[str]:
        return list(map(chr, text.encode()))

    def _framed(self, pieces: list[str], add_special_tokens: bool) -> list[int]:
        return super()._framed(pieces, add_special_tokens and pieces[-1:] != [self.eos_token])
