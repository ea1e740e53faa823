"""Functions that give the same bits on every machine, which those of libm and NumPy do not."""

from decimal import Context, Decimal
from functools import lru_cache

_CONTEXT = Context(prec=25)


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))


@lru_cache(maxsize=4096)
def power(base: float, exponent: float) -> float:
    return float(_CONTEXT.power(Decimal(base), Decimal(exponent)))
