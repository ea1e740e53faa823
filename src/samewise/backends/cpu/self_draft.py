"""A 4-bit copy of a model's decoder, which drafts for it."""

from collections.abc import Callable, Iterable, Mapping

from samewise._native import Executor, Matrix, SampleResult, Storage
from samewise.backends import machine
from samewise.backends.runner import StepPlan

# Below this, a step is so short that the Python around a draft's passes takes what they save.
LEAST_BYTES = 48 << 20
# Rounding takes about as long as this many steps, so it is spread over as many.
_STEPS_TO_BUILD = 16
# It starts once it has been wanted in this many steps. Weights that change more often never pay for a copy.
STEPS_TO_WAIT = 16
_BYTES_PER_WEIGHT = 4.5 / 8


class CpuSelfDraft:
    """`record` makes an executor over the model's own pages, with these copies in place of the matrices."""

    def __init__(self, matrices: Iterable[Matrix], record: Callable[[Mapping[Matrix, Matrix]], Executor]) -> None:
        self._pending = [matrix for matrix in dict.fromkeys(matrices) if matrix.storage != Storage.int4]
        self._bytes, self._record = sum(matrix.bytes for matrix in self._pending), record
        self._copies: dict[Matrix, Matrix] = {}
        self._executor: Executor | None = None
        self._steps_waited = 0

    def prepare(self) -> bool:
        if self._executor or self._bytes < LEAST_BYTES:
            return self._executor is not None
        self._steps_waited += 1
        if self._steps_waited > STEPS_TO_WAIT and self._has_room():
            self._round_some()
            if not self._pending:
                self._executor = self._record(self._copies)
        return self._executor is not None

    def execute(self, plan: StepPlan) -> list[SampleResult]:
        assert self._executor
        return self._executor.execute(plan)

    def _has_room(self) -> bool:
        """For twice what is still to make, so that the cache can grow too. If not, it waits again."""
        if machine.available_memory() >= 2 * _BYTES_PER_WEIGHT * sum(matrix.size for matrix in self._pending):
            return True
        self._steps_waited = 0
        return False

    def _round_some(self) -> None:
        done = 0
        while self._pending and done <= self._bytes / _STEPS_TO_BUILD:
            matrix = self._pending[-1]
            self._copies[matrix] = matrix.rounded(Storage.int4)
            done += self._pending.pop().bytes
