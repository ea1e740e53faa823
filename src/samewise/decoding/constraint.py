"""Structured output, as a sequence sees it. A `choice` is a token trie, and the other forms are grammars."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from samewise.errors import Notice


class Constraint(ABC):
    """Where one sequence stands in it. A request's own stays at the start, and each sequence forks that."""

    notices: Sequence[Notice] = ()
    """What it does not hold the text to, though it was asked to."""
    subject = "structured_outputs"
    """What asked for it, for a message."""
    has_labels = False
    """Whether a whole output's text is its `label`, and not what its tokens decode to."""

    @abstractmethod
    def fork(self) -> Self: ...

    @abstractmethod
    def mask(self) -> bytes:
        """A bit for each token that may come next."""

    @abstractmethod
    def consume(self, token: int) -> None: ...

    def label(self) -> str | None:
        """The one that the tokens so far spell."""
        return None

    def dead_end(self) -> str | None:
        """Why no token may come next, if none may."""
        return None
