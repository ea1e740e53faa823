"""A caller's functions, in the forms that transformers' `generate` takes, and the checks of what they return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from samewise.errors import GenerationError, InputError, brief
from samewise.settings.kinds import to_python

CALLBACK_NAMES = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria")

Ids = NDArray[np.int64]
"""A row for each sample or beam, with the prompt or the decoder's prompt."""

_CERTAIN = 1e20  # In place of a score of infinity, with room for a low temperature.


@dataclass(frozen=True)
class Callbacks:
    logits_processors: Sequence[Callable[[Any, Any], Any]] = ()
    prefix_allowed_tokens_fn: Callable[[int, Any], Any] | None = None
    stopping_criteria: Sequence[Callable[[Any, Any], Any]] = ()
    batch_id: int = 0
    """The prompt's place in its call."""

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self | None:
        """Removes them from the keywords. None if there are none."""
        processors, prefix_fns, criteria = (_functions(name, keywords.pop(name, None)) for name in CALLBACK_NAMES)
        if len(prefix_fns) > 1:
            raise InputError("prefix_allowed_tokens_fn must be one function. It gets each prompt's index.")
        return cls(processors, next(iter(prefix_fns), None), criteria) if processors or prefix_fns or criteria else None

    def allowed(self, ids: Ids, vocab_size: int) -> NDArray[np.bool_]:
        """For one row."""
        assert self.prefix_allowed_tokens_fn
        returned = to_python(self.prefix_allowed_tokens_fn(self.batch_id, _as_tensor(ids)))
        tokens = np.array(list(returned) if isinstance(returned, list | tuple | range | set | frozenset) else [])
        if tokens.ndim != 1 or tokens.dtype.kind != "i" or tokens.min() < 0 or tokens.max() >= vocab_size:
            raise GenerationError(
                f"prefix_allowed_tokens_fn returned {brief(returned)}, but must return a list of at least one "
                f"token id from 0 to {vocab_size - 1}. To end the text, allow the EOS."
            )
        allowed = np.zeros(vocab_size, np.bool_)
        allowed[tokens] = True
        return allowed

    def process(self, ids: Ids, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        history, returned = _as_tensor(ids), _as_tensor(scores)
        for processor in self.logits_processors:
            returned = processor(history, returned)
            if tuple(getattr(returned, "shape", ())) != scores.shape:
                raise GenerationError(
                    f"A logits_processor returned {brief(returned)}, but must return scores of the shape "
                    f"{list(scores.shape)}, as it got them."
                )
        array = np.asarray(returned.detach().float() if hasattr(returned, "detach") else returned, np.float32)
        if np.isnan(array).any():
            raise GenerationError("A logits_processor returned NaN. To ban a token, give it minus infinity.")
        return np.minimum(array, np.float32(_CERTAIN), order="C")

    def stops(self, ids: Ids) -> list[bool]:
        history, stops = _as_tensor(ids), np.zeros(len(ids), np.bool_)
        for criterion in self.stopping_criteria:
            returned = to_python(criterion(history, None))
            if (verdicts := np.array(returned)).dtype.kind not in "bi" or verdicts.shape not in ((), (1,), stops.shape):
                raise GenerationError(
                    f"One of the stopping_criteria returned {brief(returned)}, "
                    f"but must return true or false, or one of those for each of its {len(ids)} rows."
                )
            stops |= verdicts.astype(np.bool_)
        return list(stops.tolist())


def _functions(name: str, given: Any) -> tuple[Callable[..., Any], ...]:
    functions = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, functions)):
        raise InputError(f"{name} is {brief(given)}, but must be a function, as in transformers.")
    return functions


@cache
def _torch() -> Any:
    return import_module("torch") if find_spec("torch") else None


def _as_tensor(array: NDArray[Any]) -> Any:
    """Without PyTorch, a callback gets the array itself."""
    return _torch().from_numpy(array) if _torch() else array
