"""Tables of positions: sines in each row's first half, and cosines in its second."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from samewise.models.portable_math import log, power, sin_cos


@dataclass(frozen=True)
class Sinusoids:
    rows: int
    width: int

    def __call__(self) -> NDArray[np.float32]:
        periods = np.array([power(10000, column / self.width) for column in range(0, self.width, 2)])
        sines, cosines = sin_cos(np.arange(self.rows)[:, None] / periods)
        return np.hstack([sines, cosines[:, : self.width // 2]]).astype(np.float32)


@dataclass(frozen=True)
class FairseqSinusoids:
    """Rounded to float32 at each step, as transformers rounds them."""

    rows: int
    width: int
    padding: int

    def __call__(self) -> NDArray[np.float32]:
        half = self.width // 2
        exponents = np.arange(half, dtype=np.float32) * np.float32(-log(10000) / (half - 1))
        frequencies = np.array([power(math.e, float(exponent)) for exponent in exponents], np.float32)
        table = np.zeros((self.rows, self.width), np.float32)
        angles = np.arange(self.rows, dtype=np.float32)[:, None] * frequencies
        table[:, : 2 * half] = np.hstack(sin_cos(angles.astype(np.float64)))
        table[self.padding] = 0
        return table
