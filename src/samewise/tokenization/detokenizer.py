"""From a growing list of tokens to text that will not change, cut at stop strings."""

from collections.abc import Collection, Sequence, Set
from copy import copy
from typing import Self

from samewise.tokenization.tokenizer import BYTE_PIECE, Tokenizer, clean_up


class Detokenizer:
    """Decodes tokens as they come. The pieces join to exactly what decoding them all at once gives.

    With `continues_text`, a first space that the tokenizer would strip is kept. The special tokens in `shown`
    are never skipped.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool,
        continues_text: bool,
        cleans_up: bool = True,
        shown: Set[int] = frozenset(),
    ) -> None:
        self.tokenizer, self._cleans_up = tokenizer, cleans_up and tokenizer.cleans_up
        skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._skipped = skipped.difference(shown) if shown else skipped
        self._after_text = continues_text
        self._tokens: tuple[int, ...] = ()  # Their last character may be incomplete.
        self._ending = ""  # The clean-up may yet rewrite it.

    def push(self, token_ids: Sequence[int]) -> str:
        """The text that no later token can change."""
        tokenizer = self.tokenizer
        self._tokens += tuple(t for t in token_ids if t not in self._skipped and tokenizer.piece(t) is not None)
        # One bad byte turns a whole run of byte tokens into replacement characters, so a run must end first.
        if not self._tokens or BYTE_PIECE.fullmatch(tokenizer.piece(self._tokens[-1]) or ""):
            return ""
        text = self._join()
        if text.endswith("\ufffd") or tokenizer.hides_an_ending(self._tokens):
            return ""
        self._tokens, self._after_text = (), True
        if not self._cleans_up:
            return text
        # Every clean-up starts at a space, and until it is complete holds only these characters.
        space = text.find(" ", len(text.rstrip(" 'nvr")))
        text, self._ending = (text, "") if space < 0 else (text[:space], text[space:])
        return clean_up(text)

    def rest(self) -> str:
        """What is held back, as it reads if no token follows."""
        text = self._join() if self._tokens else self._ending
        return clean_up(text) if self._cleans_up else text

    def _join(self) -> str:
        join = self.tokenizer.join_after_text if self._after_text else self.tokenizer.join
        return self._ending + join(self._tokens)


class StopChecker:
    """One output's text, cut at a stop string.

    As in transformers, a stop string ends the output once the tokens spell it, even if it begins in the prompt or
    holds a special token. The text is cut only where it shows the whole stop string.
    """

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], prompt: Sequence[int], *, keeps_stop: bool
    ) -> None:
        self._detokenizer, self._stops, self._keeps_stop = detokenizer, stops, keeps_stop
        self._lookback = max(map(len, stops), default=1) - 1
        self._spelling = detokenizer.tokenizer.join_after_text(prompt[-4 * self._lookback :]) if self._lookback else ""
        self._settled = ""  # Not yet taken.
        self._is_cut = False

    def fork(self) -> Self:
        other = copy(self)
        other._detokenizer = copy(self._detokenizer)
        return other

    def push(self, token_ids: Sequence[int]) -> str | None:
        """Returns the stop string that these tokens complete."""
        if not self._stops:
            self.push_unchecked(token_ids)
            return None
        for token in token_ids:
            if stop := self._push_token(token):
                return stop
        return None

    def push_unchecked(self, token_ids: Sequence[int]) -> None:
        """Tokens that are known to complete no stop string. Later ones are still checked against the text."""
        self._settled += self._detokenizer.push(token_ids)
        self._spelling = ""

    def push_output(self, token_ids: Sequence[int], hidden: Collection[int], *, last: bool) -> None:
        """Of a sequence that has checked each token as it came, so that only its very last can be a stop."""
        self.push_unchecked(token_ids[:-1] if last else token_ids)
        if last and token_ids and token_ids[-1] not in hidden:
            self.push(token_ids[-1:])

    def take(self, *, last: bool) -> str:
        """The text since the last call that no later token can change."""
        text = self._settled
        if last:
            self._settled = ""
            return text if self._is_cut else text + self._detokenizer.rest()
        starts = range(max(len(text) - self._lookback, 0), len(text))
        held = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._settled = text[held:]
        return text[:held]

    def _push_token(self, token: int) -> str | None:
        seen = len(self._settled)
        self._settled += self._detokenizer.push([token])
        text = self._settled + self._detokenizer.rest()
        if match := self._first_match(text, seen):
            start, stop = match
            self._settled, self._is_cut = text[: start + (len(stop) if self._keeps_stop else 0)], True
            return stop
        before = self._spelling[-self._lookback :] if self._lookback else ""
        self._spelling = before + self._detokenizer.tokenizer.token_text(token)
        match = self._first_match(self._spelling, len(before))
        return match[1] if match else None

    def _first_match(self, text: str, seen: int) -> tuple[int, str] | None:
        """Of the stop strings that end after the first `seen` characters."""
        found = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min((match for match in found if match[0] >= 0), default=None)
