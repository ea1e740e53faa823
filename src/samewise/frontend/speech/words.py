"""Joins timed tokens into words, where transformers' pipeline parts them."""

import codecs
import string
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from samewise.outputs import TranscriptionWord
from samewise.tokenization import Tokenizer
from samewise.tokenization.spoken_languages import WITHOUT_SPACES

_OPENING, _CLOSING = "\"'“¡¿([{-", "\"'.。,，!！?？:：”)]}、"


class TimedToken(NamedTuple):
    token: int
    start: float
    end: float


def to_words(tokens: Iterable[TimedToken], tokenizer: Tokenizer, language: str | None) -> list[TranscriptionWord]:
    words = list(_whole_characters(tokens, tokenizer))
    if language not in WITHOUT_SPACES:
        words = _joined(words, lambda _, word: not word.startswith(" ") and word.strip() not in string.punctuation)
    words = _joined(words, lambda before, _: before.startswith(" ") and before.strip() in _OPENING)
    return _joined(words, lambda before, word: word in _CLOSING and not before.endswith(" "))


def _whole_characters(tokens: Iterable[TimedToken], tokenizer: Tokenizer) -> Iterator[TranscriptionWord]:
    """A token may hold only some of a character's bytes."""
    decoder, text = codecs.getincrementaldecoder("utf-8")("replace"), ""
    pending: list[TimedToken] = []
    for each in tokens:
        pending.append(each)
        text += decoder.decode(tokenizer.token_bytes(each.token))
        if not decoder.getstate()[0]:
            yield TranscriptionWord(pending[0].start, each.end, text)
            pending, text = [], ""
    if pending:
        yield TranscriptionWord(pending[0].start, pending[-1].end, text + decoder.decode(b"", final=True))


def _joined(words: list[TranscriptionWord], belong_together: Callable[[str, str], bool]) -> list[TranscriptionWord]:
    joined = words[:1]
    for before, word in pairwise(words):
        if belong_together(before.text, word.text):
            joined[-1] = TranscriptionWord(joined[-1].start, word.end, joined[-1].text + word.text)
        else:
            joined.append(word)
    return joined
