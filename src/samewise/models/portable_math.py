"""Functions that give the same bits on every machine, which those of libm and NumPy do not."""

import math
from decimal import Context, Decimal
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_CONTEXT = Context(prec=25)
_TERMS = 16  # At pi, the next term is below 1e-20.


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))


@lru_cache(maxsize=4096)
def power(base: float, exponent: float) -> float:
    return float(_CONTEXT.power(Decimal(base), Decimal(exponent)))


def sin_cos(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """By their series."""
    x = angles - np.rint(angles / math.tau) * math.tau
    square, sine, cosine = x * x, np.ones_like(x), np.ones_like(x)
    for n in range(2 * _TERMS, 0, -2):
        sine, cosine = 1 - square * sine / (n * (n + 1)), 1 - square * cosine / (n * (n - 1))
    return x * sine, cosine
