"""Joins timed tokens into words, where transformers' pipeline parts them."""

import string
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from samewise.outputs import TranscriptionWord
from samewise.tokenization import Tokenizer
from samewise.tokenization.spoken_languages import WITHOUT_SPACES

_NO_CHARACTER = "\ufffd"
_OPENING, _CLOSING = "\"'“¡¿([{-", "\"'.。,，!！?？:：”)]}、"


class TimedToken(NamedTuple):
    token: int
    start: float
    end: float


def to_words(tokens: Sequence[TimedToken], tokenizer: Tokenizer, language: str | None) -> list[TranscriptionWord]:
    words = list(_whole_characters(tokens, tokenizer))
    if language not in WITHOUT_SPACES:
        words = _joined(words, lambda _, word: not word.startswith(" ") and word.strip() not in string.punctuation)
    words = _joined(words, lambda before, _: before.startswith(" ") and before.strip() in _OPENING)
    return _joined(words, lambda before, word: word in _CLOSING and not before.endswith(" "))


def _whole_characters(tokens: Sequence[TimedToken], tokenizer: Tokenizer) -> Iterator[TranscriptionWord]:
    """A token may hold only some of a character's bytes. It waits for the others, unless they never come."""
    whole, done = b"".join(tokenizer.token_bytes(each.token) for each in tokens).decode(errors="replace"), 0
    first = 0
    for last, token in enumerate(tokens):
        text = b"".join(tokenizer.token_bytes(each.token) for each in tokens[first : last + 1]).decode(errors="replace")
        gap = text.find(_NO_CHARACTER)
        if gap < 0 or whole[done + gap :][:1] in ("", _NO_CHARACTER) or last + 1 == len(tokens):
            yield TranscriptionWord(tokens[first].start, token.end, text)
            first, done = last + 1, done + len(text)


def _joined(words: list[TranscriptionWord], belong_together: Callable[[str, str], bool]) -> list[TranscriptionWord]:
    joined = words[:1]
    for before, word in pairwise(words):
        if belong_together(before.text, word.text):
            joined[-1] = TranscriptionWord(joined[-1].start, word.end, joined[-1].text + word.text)
        else:
            joined.append(word)
    return joined
