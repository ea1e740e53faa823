"""The arithmetic of merging an adapter into one tensor."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.stores import StoredTensor
from samewise.errors import LoadError

_BLOCK_VALUES = 1 << 15


class TokenRows(NamedTuple):
    """Trained rows, which replace those of these tokens."""

    tokens: list[int]
    values: StoredTensor


class LowRankChange(NamedTuple):
    down: StoredTensor
    up: StoredTensor
    scale: float
    target: Literal["linear", "embedding", "parameter"]
    magnitude: StoredTensor | None
    """DoRA's."""

    def matrices(self, outputs: int, inputs: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        rank = self.down.shape[0]
        return _floats(self.down, rank, inputs), _floats(self.up, outputs, rank)


class AddedBias(NamedTuple):
    values: StoredTensor
    scale: float


@dataclass
class Patch:
    """What an adapter does to one tensor, in the order in which it is done."""

    whole: StoredTensor | None = None
    rows: TokenRows | None = None
    low_rank: LowRankChange | None = None
    bias: AddedBias | None = None

    def apply(self, start: NDArray[Any], *, transposed: bool) -> NDArray[Any]:
        """`start` is `whole` if there is one, and otherwise the base's tensor."""
        if not (self.rows or self.low_rank or self.bias):
            return start
        merged = start.astype(np.float32)
        if self.rows:
            tokens, values = self.rows
            if not all(-len(merged) <= token < len(merged) for token in tokens):
                raise _does_not_fit(values)
            merged[tokens] = _floats(values, len(tokens), *merged.shape[1:])
        if self.low_rank:
            is_by_input = {"linear": transposed, "embedding": True, "parameter": False}[self.low_rank.target]
            # A convolution's taps count as inputs.
            matrix = merged.reshape(len(merged), -1) if len(self.low_rank.down.shape) == 3 else merged
            _add_low_rank(matrix.T if is_by_input else matrix, self.low_rank)
        if self.bias:
            merged += _floats(self.bias.values, *merged.shape) * np.float32(self.bias.scale)
        return merged


def _add_low_rank(weight: NDArray[np.float32], change: LowRankChange) -> None:
    """In place, on a weight with shape [outputs, inputs]."""
    if weight.ndim != 2:
        raise _does_not_fit(change.down)
    rank, (outputs, inputs) = change.down.shape[0], weight.shape
    down, up = change.matrices(outputs, inputs)
    # Rank by rank, since the order of a library's sums varies with the processor.
    for start in range(0, outputs, step := max(_BLOCK_VALUES // inputs, 1)):
        rows = slice(start, start + step)
        weight[rows] += sum(up[rows, r, None] * down[r] for r in range(rank)) * np.float32(change.scale)
    if change.magnitude:
        norms = np.sqrt(np.square(weight, dtype=np.float64).sum(axis=1))
        weight *= (_floats(change.magnitude, outputs) / norms.astype(np.float32))[:, None]


def _floats(entry: StoredTensor, *shape: int) -> NDArray[np.float32]:
    """Those of a convolution have a third axis, and the same numbers in the same order."""
    if entry.shape != shape and not (len(entry.shape) == 3 and prod(entry.shape) == prod(shape)):
        raise _does_not_fit(entry)
    return entry.read(entry.shape).astype(np.float32).reshape(shape)


def _does_not_fit(entry: StoredTensor) -> LoadError:
    return LoadError(
        f"{entry.key} of {entry.owner}, with shape {list(entry.shape)}, does not fit this model. "
        "Use the model that it was trained on."
    )
