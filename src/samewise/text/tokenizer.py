import logging
from collections.abc import Sequence
from functools import cached_property, lru_cache

from tokenizers import models

from samewise.checkpoint import Files
from samewise.errors import brief
from samewise.text import pipelines

_log = logging.getLogger("samewise")

_CLEAN_UPS = [(" " + ending, ending) for ending in ".?!,"] + [(" ' ", "'")]
_CLEAN_UPS += [(" " + ending, ending) for ending in ("n't", "'m", "'s", "'ve", "'re")]


def clean_up(text: str) -> str:
    """transformers' `clean_up_tokenization_spaces`."""
    for spaced, tight in _CLEAN_UPS:
        text = text.replace(spaced, tight)
    return text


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
        self.token_text = lru_cache(maxsize=1 << 16)(self._token_text)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self._pipeline.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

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
