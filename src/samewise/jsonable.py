import math
from dataclasses import fields, is_dataclass
from typing import Any

_INFINITY = 9999.0


def finite(value: float) -> float:
    """JSON has no infinity."""
    return math.copysign(_INFINITY, value) if math.isinf(value) else value


def jsonable(value: Any) -> Any:
    """Dataclasses as dicts of the fields that count for equality, so no timings; every number finite or None."""
    if is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name)) for field in fields(value) if field.compare}
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, float):
        return None if math.isnan(value) else finite(value)
    return value
