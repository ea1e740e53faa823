"""The one meaning of "equal to the reference"."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, Protocol

NEAR_TIE = 1e-3
"""The margin that float32's rounding can overturn."""
SCORE_TOLERANCE = 1e-4


class Completion(Protocol):
    @property
    def token_ids(self) -> list[int]: ...
    @property
    def score(self) -> float | None: ...


class Reference(Protocol):
    @property
    def outputs(self) -> Sequence[Completion]: ...

    def margin(self, token_ids: list[int], position: int) -> float:
        """How narrowly the reference decided against this sequence, which first differs at `position`."""
        ...


@dataclass(frozen=True)
class Verdict:
    kind: Literal["equal", "near-tie", "different"]
    sequence: int | None = None
    position: int | None = None
    """Of the first token that differs. None if only the score does."""
    margin: float | None = None

    @property
    def passes(self) -> bool:
        return self.kind != "different"


def scores_agree(ours: float, theirs: float) -> bool:
    return ours == theirs or abs(ours - theirs) <= SCORE_TOLERANCE * max(1, min(abs(ours), abs(theirs)))


def judge(reference: Reference, outputs: Sequence[Completion]) -> Verdict:
    if len(outputs) != len(reference.outputs):
        return Verdict("different", min(len(outputs), len(reference.outputs)), 0)
    for sequence, (ours, theirs) in enumerate(zip(outputs, reference.outputs, strict=True)):
        for position, (token, expected) in enumerate(zip_longest(ours.token_ids, theirs.token_ids)):
            if token != expected:
                margin = reference.margin(ours.token_ids, position)
                return Verdict("near-tie" if margin <= NEAR_TIE else "different", sequence, position, margin)
        if ours.score is not None and theirs.score is not None and not scores_agree(ours.score, theirs.score):
            return Verdict("different", sequence)
    return Verdict("equal")
