import logging
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from tokenizers import decoders, models

from samewise.checkpoint import Files
from samewise.checkpoint.files import read_text
from samewise.errors import brief
from samewise.text import pipelines
from samewise.text.spelling import piece_bytes

_log = logging.getLogger("samewise")

_CLEAN_UPS = [(" " + ending, ending) for ending in ".?!,"] + [(" ' ", "'")]
_CLEAN_UPS += [(" " + ending, ending) for ending in ("n't", "'m", "'s", "'ve", "'re")]


def clean_up(text: str) -> str:
    """transformers' `clean_up_tokenization_spaces`."""
    for spaced, tight in _CLEAN_UPS:
        text = text.replace(spaced, tight)
    return text


def _chat_template(files: Files, configured: object) -> str | None:
    if "chat_template.jinja" in files.names:
        return read_text(files.path("chat_template.jinja"))
    if isinstance(configured, list):
        named = (entry for entry in configured if isinstance(entry, dict) and entry.get("name") == "default")
        configured = next(named, {}).get("template")
    return configured if isinstance(configured, str) else None


class Tokenizer:
    """Gives the ids and the text that transformers' tokenizer gives."""

    def __init__(self, files: Files, default_class: str | None = None) -> None:
        self._pipeline, self._config = pipelines.build(files, default_class)
        if unknown := self._config.get("unknown_class"):
            _log.warning(
                "%s names the class %s, which samewise lacks: its tokenizer.json runs as stored.",
                files.name,
                brief(unknown),
            )
        self.truncation_side = "left" if self._config.get("truncation_side") == "left" else "right"
        self.cleans_up = bool(self._config.get("clean_up_tokenization_spaces")) and (
            not isinstance(self._pipeline.model, models.BPE)
            or bool(self._config.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"))
        )
        added = self._pipeline.get_added_tokens_decoder()
        self.special_ids = frozenset(number for number, token in added.items() if token.special)
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = (
            self._id_of(role) for role in ("bos_token", "eos_token", "pad_token", "unk_token")
        )
        self.chat_template = _chat_template(files, self._config.get("chat_template"))
        self.special_tokens_map = {
            role: pipelines.token_text(self._config[role]) for role in pipelines.ROLES if self._config.get(role)
        }
        self.token_text = lru_cache(maxsize=1 << 16)(self._token_text)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self._pipeline.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def unknown_in(self, text: str) -> list[str]:
        """The distinct parts of the text that only the unknown token can spell."""
        encoding = self._pipeline.encode(text, add_special_tokens=False)
        parts = (
            text[start:end]
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if token == self.unk_token_id
        )
        return [part for part in dict.fromkeys(parts) if part.strip() != self.special_tokens_map["unk_token"]]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = self.join(token_ids, skip_special_tokens)
        return clean_up(text) if self.cleans_up else text

    def join(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text before its clean-up."""
        return str(self._pipeline.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def join_after_text(self, token_ids: Sequence[int]) -> str:
        """Like `join` in the middle of a text, where a first space is not stripped."""
        anchor, length = self._anchor
        return self.join([*anchor, *token_ids])[length:]

    def piece(self, token_id: int) -> str | None:
        """A token's entry in the vocabulary. A model's table may have rows that have none."""
        piece: str | None = self._pipeline.id_to_token(token_id)
        return piece

    def token_bytes(self, token_id: int) -> bytes:
        return piece_bytes(
            self.piece(token_id) or "", byte_level=isinstance(self._pipeline.decoder, decoders.ByteLevel)
        )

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
        before, after = self._frame
        start = len(before) if token_ids[: len(before)] == before else 0
        end = len(token_ids) - len(after) if token_ids[len(token_ids) - len(after) :] == after else len(token_ids)
        cut = min(len(token_ids) - length, max(end - start, 0))
        return (
            token_ids[:start] + token_ids[start + cut :] if side == "left" else token_ids[: end - cut] + token_ids[end:]
        )

    def _token_text(self, token_id: int) -> str:
        return self.join_after_text([token_id])

    def _id_of(self, role: str) -> int | None:
        token = self._config.get(role)
        return self._pipeline.token_to_id(pipelines.token_text(token)) if token else None

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""
        encoding = self._pipeline.encode("a")
        inside = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: inside[0]], encoding.ids[inside[-1] + 1 :]) if inside else ([], [])

    @cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """An ordinary token, and the length of its text."""
        for token_id in range(self._pipeline.get_vocab_size()):
            piece = self.piece(token_id) or ""
            if piece.isascii() and piece.isalnum() and token_id not in self.special_ids:
                return [token_id], len(self.join([token_id]))
        return [], 0
