from collections.abc import Sequence

from samewise.text.spelling import BYTE_PIECE
from samewise.text.tokenizer import Tokenizer, clean_up


class TextStream:
    """Decodes tokens as they come. The pieces join to exactly what decoding them all at once gives.

    With `continues_text`, a first space that the tokenizer would strip is kept.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool, continues_text: bool, cleans_up: bool = True
    ) -> None:
        self._tokenizer, self._cleans_up = tokenizer, cleans_up and tokenizer.cleans_up
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._after_text = continues_text
        self._tokens: tuple[int, ...] = ()  # Their last character may be incomplete.
        self._ending = ""  # The clean-up may yet rewrite it.

    def push(self, token_ids: Sequence[int]) -> str:
        """The text that no later token can change."""
        tokenizer = self._tokenizer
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
        join = self._tokenizer.join_after_text if self._after_text else self._tokenizer.join
        return self._ending + join(self._tokens)
