"""What samewise needs of a tokenizer, whichever library runs it."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence, Set
from functools import cached_property, lru_cache

from samewise.tokenization.config import TokenizerSettings
from samewise.tokenization.interface import TokenizerInterface
from samewise.tokenization.interface import clean_up as clean_up
from samewise.tokenization.languages import Languages

BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + i): byte for i, byte in enumerate(_OTHERS)}


class Tokenizer(TokenizerInterface):
    """Gives the ids and the text that transformers' tokenizer gives."""

    strips_text = False
    """Whether its decoding may drop a space that the next token would bring back, as Marian's does."""

    def __init__(self, settings: TokenizerSettings, *, special_ids: Set[int], vocab_size: int, cleans_up: bool) -> None:
        super().__init__(settings, special_ids=special_ids, vocab_size=vocab_size, cleans_up=cleans_up)
        self.token_text = lru_cache(maxsize=1 << 16)(self._token_text)

    @abstractmethod
    def unknown_in(self, text: str) -> list[str]:
        """The distinct parts of the text that only the unknown token can spell."""

    def hides_an_ending(self, token_ids: Sequence[int]) -> bool:
        """Whether these tokens would read differently with more after them."""
        if not self.strips_text:
            return False
        anchor, join = self._anchor[0], self.join_after_text
        return join([*token_ids, *anchor]) != join(token_ids) + join(anchor)

    def settled_start(self, text: str, length: int) -> str:
        """At most this much of the text, without what the rest could swallow, as `<mask>` does the spaces before it."""
        return text[:length].rstrip()

    def encode_target(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """For a text that the decoder reads."""
        return self.encode(text, add_special_tokens)

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return [self.encode(text, add_special_tokens) for text in texts]

    def encode_target_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return [self.encode_target(text, add_special_tokens) for text in texts]

    @cached_property
    def languages(self) -> Languages:
        """Marian's codes are ordinary tokens."""
        ids = range(len(self)) if self.strips_text else sorted(self.special_ids)
        return Languages({self.piece(token) or "": token for token in ids}, self.frame)

    def join_after_text(self, token_ids: Sequence[int]) -> str:
        """Like `join` in the middle of a text, where a first space is not stripped."""
        anchor, length = self._anchor
        return self.join([*anchor, *token_ids])[length:]

    def token_bytes(self, token_id: int) -> bytes:
        piece = self.piece(token_id) or ""
        if self._is_byte_level:
            return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else piece.encode()
        match = BYTE_PIECE.fullmatch(piece)
        return bytes.fromhex(match[1]) if match else piece.replace("▁", " ").encode()

    def can_write(self, text: str) -> bool:
        """Whether each of its letters comes back from the tokenizer."""
        return set(text) <= set(self.join(self.encode(f"a{text}a", add_special_tokens=False)))

    def word_ids(self, words: Iterable[str]) -> list[list[int]]:
        """Each word's tokens, with and without a leading space."""
        spellings = (
            self.encode(space + word.lstrip(" "), add_special_tokens=False) for word in words for space in ("", " ")
        )
        return [list(ids) for ids in dict.fromkeys(map(tuple, spellings)) if ids]

    @cached_property
    def strips_first_space(self) -> bool:
        return not self.join(self.encode(" a", add_special_tokens=False)).startswith(" ")

    def truncate(self, token_ids: list[int], length: int, side: str) -> list[int]:
        """Cuts from `side` down to `length` tokens, or to the special tokens at the two ends if they are more."""
        if len(token_ids) <= length:
            return token_ids
        before, after = self.frame
        start = len(before) if token_ids[: len(before)] == before else 0
        end = len(token_ids) - len(after) if token_ids[len(token_ids) - len(after) :] == after else len(token_ids)
        cut = min(len(token_ids) - length, max(end - start, 0))
        return (
            token_ids[:start] + token_ids[start + cut :] if side == "left" else token_ids[: end - cut] + token_ids[end:]
        )

    def _token_text(self, token_id: int) -> str:
        return self.join_after_text([token_id])

    @cached_property
    def _is_byte_level(self) -> bool:
        return any("Ġ" in (self.piece(token) or "") for token in self.encode("a b", add_special_tokens=False))

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""
        framed, bare = self.encode("a"), self.encode("a", add_special_tokens=False)
        start = next((i for i in range(len(framed)) if bare and framed[i : i + len(bare)] == bare), None)
        return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])

    @cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """An ordinary token, and the length of its text."""
        for token_id in range(len(self)):
            piece = self.piece(token_id) or ""
            if piece.isascii() and piece.isalnum() and token_id not in self.special_ids:
                return [token_id], len(self.join([token_id]))
        return [], 0
