"""The common part of the tokenizers that transformers runs in Python: added tokens, and a table of ids."""

import operator
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from samewise.checkpoint import ModelFiles
from samewise.tokenization.config import TokenizerConfig, added_tokens, listed_tokens, read_settings, read_templates
from samewise.tokenization.tokenizer import Tokenizer


class TableTokenizer(Tokenizer):
    _needed_roles: tuple[str, ...] = ("eos_token",)

    def __init__(self, files: ModelFiles, config: TokenizerConfig, ids: dict[str, int], size: int) -> None:
        self._ids = ids | {token.content: number for number, token in listed_tokens(config).items()}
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
        for role in self._needed_roles:
            if getattr(self, role) not in self._ids:
                raise files.damaged(
                    "tokenizer_config.json", ValueError(f"it has no {role}, which this tokenizer needs")
                )

    def __len__(self) -> int:
        return len(self._ids)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def unknown_in(self, text: str) -> list[str]:
        return [piece for piece in dict.fromkeys(self._tokenize(text)) if piece not in self._ids]

    def piece(self, token_id: int) -> str | None:
        return self._pieces.get(token_id)

    def id_of(self, piece: str) -> int | None:
        number: int | None = self._ids.get(piece)
        return number

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._framed(self._tokenize(text), add_special_tokens)

    def _tokenize(self, text: str) -> list[str]:
        return self._cut(text, self._cut_plain)

    def _framed(self, pieces: list[str], add_special_tokens: bool) -> list[int]:
        unknown = self.unk_token_id
        ids: list[Any] = [self._ids.get(piece, unknown) for piece in pieces]
        return [*self._before, *ids, self._ids[self.eos_token or ""]] if add_special_tokens else ids

    def _cut(self, text: str, cut_plain: Callable[[str], list[str]]) -> list[str]:
        parts = self._whole.split(text)
        for index in range(1, len(parts), 2):
            token = self._added[parts[index]]
            parts[index - 1] = parts[index - 1].rstrip() if token.lstrip else parts[index - 1]
            parts[index + 1] = parts[index + 1].lstrip() if token.rstrip else parts[index + 1]
        return [piece for index, part in enumerate(parts) for piece in ([part] if index % 2 else cut_plain(part))]

    @abstractmethod
    def _cut_plain(self, text: str) -> list[str]:
        """A text without added tokens."""

    def _kept(self, token_ids: Sequence[int], skip_special_tokens: bool) -> Iterator[int]:
        skipped = self.special_ids if skip_special_tokens else ()
        return (token for token in token_ids if token in self._pieces and token not in skipped)
