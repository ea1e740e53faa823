"""Finds where a trace leaves the reference's."""

import math
import re
from dataclasses import dataclass

import numpy as np

from samewise.compare.tracing import Trace

LIMITS = {"float32": 3.4e38, "bfloat16": 3.39e38, "float16": 65504.0}
# The relative error that counts as a departure: several times what rounding alone gives on t5-large.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.15}

_LAYER = re.compile(r".*?\.\d+(?=\.)")


@dataclass(frozen=True)
class LayerReport:
    name: str
    peak: float
    """The largest finite magnitude that enters or leaves one of its modules."""
    error: float | None
    """The largest relative distance from the reference. None once a value is not finite."""


@dataclass(frozen=True)
class TraceReport:
    engine: str
    limit: float
    layers: list[LayerReport]
    fault: str | None
    """The first module that is not finite or departs, in words."""


def inspect(engine: str, trace: Trace, reference: Trace, dtype: str) -> TraceReport:
    peaks: dict[str, float] = {}
    errors: dict[str, float] = {}
    departure = overflow = None
    for point, rows in trace.items():
        layer = match[0] if (match := _LAYER.match(point.module)) else point.module
        finite = np.isfinite(rows)
        peaks[layer] = max(peaks.get(layer, 0.0), float(np.abs(rows).max(where=finite, initial=0)))
        error = 0.0
        if not finite.all():
            error = math.inf
            overflow = overflow or f"The {point.side} of {point.module} is the first that is not finite."
        elif point in reference and reference[point][-len(rows) :].shape == rows.shape:
            # Our head runs only on the last rows.
            expected = reference[point][-len(rows) :].astype(np.float64)
            error = float(np.linalg.norm(rows - expected)) / max(float(np.linalg.norm(expected)), 1e-30)
            if error > TOLERANCES[dtype] and not overflow:
                departure = (
                    departure or f"The {point.side} of {point.module} is the first that departs, by {error:.1%}."
                )
        errors[layer] = max(errors.get(layer, 0.0), error)
    layers = [
        LayerReport(name, peak, errors[name] if math.isfinite(errors[name]) else None) for name, peak in peaks.items()
    ]
    return TraceReport(engine, LIMITS[dtype], layers, " ".join(filter(None, (departure, overflow))) or None)
