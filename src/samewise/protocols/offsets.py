"""Where each token begins in a text: OpenAI's `text_offset`, in characters.

The text from one offset to the next is what that token adds. So tokens that share a character have one offset, and the
last of them gets the character.
"""

import codecs
from collections.abc import Iterator, Sequence, Set
from difflib import SequenceMatcher
from itertools import accumulate, groupby

from samewise.tokenization.tokenizer import BYTE_PIECE, Tokenizer

_REPLACEMENT = "\ufffd"
_ABSENT = "\0"
_WINDOW = 48  # How far to look for the place where a text and its tokens' spelling agree again.


def spell_tokens(tokenizer: Tokenizer, tokens: Sequence[int], hidden: Set[int] = frozenset()) -> list[str]:
    """What each token adds in the middle of a text."""

    def is_raw_bytes(token: int) -> bool:
        return _REPLACEMENT in tokenizer.token_text(token) or bool(BYTE_PIECE.fullmatch(tokenizer.piece(token) or ""))

    is_shown = [token not in hidden and tokenizer.piece(token) is not None for token in tokens]
    shown = (token for token, shows in zip(tokens, is_shown, strict=True) if shows)
    spellings = (
        spelling
        for is_raw, run in groupby(shown, is_raw_bytes)
        for spelling in (_spell_bytes(tokenizer, list(run)) if is_raw else map(tokenizer.token_text, run))
    )
    return [next(spellings) if shows else "" for shows in is_shown]


def _spell_bytes(tokenizer: Tokenizer, run: list[int]) -> Iterator[str]:
    # With byte fallback, one bad byte spoils its whole run.
    if tokenizer.join_after_text(run) == _REPLACEMENT * len(run):
        yield from _REPLACEMENT * len(run)
        return
    decoder, parts = codecs.getincrementaldecoder("utf-8")("replace"), list(map(tokenizer.token_bytes, run))
    for part, following in zip(parts, [*parts[1:], b""], strict=True):
        yield decoder.decode(part, final=not b"\x80" <= following[:1] <= b"\xbf")


def spell_prompt(tokenizer: Tokenizer, tokens: Sequence[int], text: str) -> list[str]:
    """A special token that the text lacks was added to it, or stands for something unknown in it."""
    absent = {token for token in tokenizer.special_ids & set(tokens) if tokenizer.token_text(token).strip() not in text}
    spellings = spell_tokens(tokenizer, tokens)
    return [_ABSENT if token in absent else spelling for token, spelling in zip(tokens, spellings, strict=True)]


def lags_behind(text: str, spellings: Sequence[str]) -> bool:
    """Whether a stream still holds back some of what these tokens spell."""
    spelt = "".join(spellings)
    last_spaces = spelt[len(spelt.rstrip(" ")) :]
    return len(text.replace(" ", "")) < len(spelt.replace(" ", "")) or not text.endswith(last_spaces)


def offsets_in(text: str, spellings: Sequence[str]) -> list[int]:
    """The text may lack spaces that decoding strips, end early at a stop string, or be a prompt not yet normalised."""
    places = [*_places("".join(spellings), text), len(text)]
    starts = list(accumulate(map(len, spellings), initial=0))[:-1]
    return [places[start] if start else 0 for start in starts]


def _places(spelt: str, text: str) -> list[int]:
    """For each character of `spelt`, its index in `text`."""
    places, place = list[int](), 0
    while (index := len(places)) < len(spelt):
        if place == len(text) or spelt[index] == " " != text[place]:
            places.append(place)
        elif spelt[index] == text[place]:
            places.append(place)
            place += 1
        elif text[place].isspace() and spelt[index] != _ABSENT:
            place += 1
        else:
            ours, theirs = spelt[index : index + _WINDOW], text[place : place + _WINDOW]
            spelt_gap, text_gap, _ = SequenceMatcher(None, ours, theirs).get_matching_blocks()[0]
            places += (place + min(step, text_gap) for step in range(spelt_gap))
            place += text_gap
    return places
