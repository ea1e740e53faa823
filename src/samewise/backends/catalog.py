"""The names under which a runner takes new weights, and the checks on them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.errors import InputError, brief, suggestion

Arrays = Mapping[str, NDArray[Any]]

_FLOATS = ("float32", "bfloat16", "float16")


@dataclass
class Catalog:
    prefix: str
    """What a name may or may not start with."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the tensors that the runner holds."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Tied names, and the tensor that each stands for."""
    buffers: set[str] = field(default_factory=set)
    """Held, but not trained, so a whole set of weights may lack them."""
    unused: set[str] = field(default_factory=set)
    """A checkpoint may have these, and they change nothing."""

    def admit(self, given: Arrays, *, whole: bool) -> Arrays:
        """The arrays under the names that the runner holds them by."""
        admitted: dict[str, NDArray[Any]] = {}
        spelt: dict[str, str] = {}
        for name, array in given.items():
            short = name.removeprefix(self.prefix)
            if (held := self.aliases.get(short, short)) not in self.shapes:
                if short in self.unused:
                    continue
                known = [start + each for each in (*self.shapes, *self.aliases) for start in ("", self.prefix)]
                raise InputError(
                    f"The model has no tensor {brief(name)}.{suggestion(name, known)} "
                    "Use transformers' names, without a wrapper's prefix, and merge any adapter."
                )
            if array.shape != self.shapes[held]:
                raise InputError(f"{name} has the shape {list(array.shape)}, but must have {list(self.shapes[held])}.")
            if array.dtype.name not in _FLOATS:
                raise InputError(f"{name} does not hold floats. Give unquantized weights.")
            if held in admitted and not _are_equal(admitted[held], array):
                raise InputError(f"{spelt[held]} and {name} are tied in this model, but their values differ. Give one.")
            admitted[held], spelt[held] = array, name
        if not admitted:
            raise InputError("The update has no weights of this model. Give (name, tensor) pairs, or a folder.")
        if whole and (missing := sorted(self.shapes.keys() - admitted.keys() - self.buffers)):
            raise InputError(
                "Sleep at level 2 discarded the weights, so the update must have all of them. "
                f"It lacks {some(missing)}."
            )
        return admitted


def some(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def _are_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first.__array_interface__ == second.__array_interface__ or np.array_equal(first, second, equal_nan=True)
