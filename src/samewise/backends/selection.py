"""The end of a step for a backend whose logits are tensors: the native selector makes the picks."""

from collections.abc import Callable, Sequence
from itertools import groupby, islice
from typing import Any

from samewise import _native
from samewise.backends import machine
from samewise.plan import Choice, Pick

_BLOCK_ROWS = 256  # Bounds the memory of the logits.


class Selection:
    def __init__(self) -> None:
        # One thread, since PyTorch's own keep the other cores busy between its operations.
        self._device = _native.Device(machine.instruction_set(), 1)

    def choose(self, picks: Sequence[Pick], logits_at: Callable[[list[int]], Any]) -> list[Choice]:
        """`logits_at` gives a row for each of some positions."""
        choices: list[Choice] = []
        runs = ((position, list(run)) for position, run in groupby(picks, lambda pick: pick.position))
        while block := list(islice(runs, _BLOCK_ROWS)):
            logits = logits_at([position for position, _ in block]).float().contiguous().cpu().numpy()
            choices += _native.select(
                self._device,
                logits,
                [pick._replace(position=row) for row, (_, run) in enumerate(block) for pick in run],
            )
        return choices
