"""How a decoding step's time grows with its rows, fitted to the steps so far.

A step waits for memory up to some number of rows, its *knee*, and for arithmetic beyond it. Each row also has a cost
that nothing hides, such as its sampling. Of a grid of such curves, the one that has erred least is believed.
"""

import math

import numpy as np

from samewise._native import PAGE_TOKENS

_KNEES, _ROW_COSTS = (
    each.ravel() for each in np.meshgrid(np.geomspace(0.7, 24, 21), [0.01, 0.03, 0.06, 0.1, 0.15, 0.2])
)
# How sharp the knee is, as measured on models of 135M to 1.7B weights.
_SHARPNESS = 6
_ROWS = np.arange(PAGE_TOKENS + 1)[:, None]
_TIMES = (1 + (_ROWS / _KNEES) ** _SHARPNESS) ** (1 / _SHARPNESS) + _ROWS * _ROW_COSTS
_CURVES = _TIMES / _TIMES[1]  # For each number of rows and each curve.
_LOG_CURVES = np.log(_CURVES)
# Errors fade with each step. So the curve follows the work, and one that stops all drafts is put to the test again.
_FADING = 1 - 1 / 256


class StepCost:
    def __init__(self, memory_bound_tokens: int) -> None:
        self.max_rows = min(3 * memory_bound_tokens, PAGE_TOKENS)
        """Beyond this, arithmetic surely bounds a step."""
        self.seconds = 0.0
        """Of a step of one row."""
        # Squared, so that as the errors fade the knee returns by degrees, and a try that fails is a small one.
        self._prior = 0.1 * np.log(_KNEES / max(memory_bound_tokens, 1)) ** 2 + _ROW_COSTS
        self._errors = np.zeros_like(self._prior)
        self._last_rows, self._last_seconds = 0, 0.0
        self._choose_curve()

    def of(self, rows: int) -> float:
        """In steps of one row."""
        return self._curve[rows]

    def of_next_row(self, rows: int) -> float:
        return self._curve[rows + 1] - self._curve[rows]

    def observe(self, rows: int, seconds: float) -> None:
        """Each step is compared with the one before, which cancels the context's length and the machine's load."""
        seconds = max(seconds, 1e-9)
        self._errors *= _FADING
        if self._last_rows and rows != self._last_rows:
            expected = _LOG_CURVES[rows] - _LOG_CURVES[self._last_rows]
            self._errors += np.abs(math.log(seconds / self._last_seconds) - expected)
        self._choose_curve()
        self._last_rows, self._last_seconds, self.seconds = rows, seconds, seconds / self.of(rows)

    def _choose_curve(self) -> None:
        self._curve: list[float] = _CURVES[:, (self._errors + self._prior).argmin()].tolist()
