from collections.abc import Sequence
from copy import copy
from typing import Self

from samewise.text.stream import TextStream
from samewise.text.tokenizer import Tokenizer


class Transcript:
    """One output's text, cut at a stop string.

    As in transformers, a stop string ends the output once the tokens spell it, even if it begins in the prompt or
    holds a special token. The text is cut only where it shows the whole stop string.
    """

    def __init__(
        self, tokenizer: Tokenizer, stream: TextStream, stops: Sequence[str], prompt: Sequence[int], *, keeps_stop: bool
    ) -> None:
        self._tokenizer, self._stream, self._stops, self._keeps_stop = tokenizer, stream, stops, keeps_stop
        self._reach = max(map(len, stops), default=1) - 1
        self._spelling = tokenizer.join_after_text(prompt[-4 * self._reach :]) if self._reach else ""
        self._settled = ""  # Not yet taken.
        self._is_cut = False

    def fork(self) -> Self:
        other = copy(self)
        other._stream = copy(self._stream)
        return other

    def push(self, token_ids: Sequence[int]) -> str | None:
        """Returns the stop string that these tokens complete."""
        if not self._stops:
            self._settled += self._stream.push(token_ids)
            return None
        for token in token_ids:
            if stop := self._push_token(token):
                return stop
        return None

    def take(self, *, last: bool) -> str:
        """The text since the last call that no later token can change."""
        text = self._settled
        if last:
            self._settled = ""
            return text if self._is_cut else text + self._stream.rest()
        starts = range(max(len(text) - self._reach, 0), len(text))
        held = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._settled = text[held:]
        return text[:held]

    def _push_token(self, token: int) -> str | None:
        seen = len(self._settled)
        self._settled += self._stream.push([token])
        text = self._settled + self._stream.rest()
        if match := self._first_match(text, seen):
            start, stop = match
            self._settled, self._is_cut = text[: start + (len(stop) if self._keeps_stop else 0)], True
            return stop
        before = self._spelling[-self._reach :] if self._reach else ""
        self._spelling = before + self._tokenizer.token_text(token)
        match = self._first_match(self._spelling, len(before))
        return match[1] if match else None

    def _first_match(self, text: str, seen: int) -> tuple[int, str] | None:
        """Of the stop strings that end after the first `seen` characters."""
        found = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min((match for match in found if match[0] >= 0), default=None)
