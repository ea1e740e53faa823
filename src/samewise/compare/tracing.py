"""Records what goes into and comes out of each linear layer and norm, under transformers' module names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from samewise.checkpoint.names import short_name
from samewise.models.ops import LinearSpec, Model, Ops, T

_INSIDE_PEFT = re.compile(r"\.(base_layer|lora_|modules_to_save|original_module|token_adapter)")


class Point(NamedTuple):
    module: str
    side: str


class Trace(dict[Point, NDArray[np.float32]]):
    """A row for each token, in the order of the computation."""

    def add(self, point: Point, rows: NDArray[np.float32]) -> None:
        self[point] = np.concatenate([self[point], rows]) if point in self else rows


class TracedModel:
    """A model that any backend runs as usual, and that fills a trace."""

    def __init__(self, model: Model, trace: Trace) -> None:
        self._model, self._trace = model, trace
        self.dims, self.tensor_prefix, self.embedding_ties = model.dims, model.tensor_prefix, model.embedding_ties

    def encode(self, ops: Ops[T]) -> None:
        self._model.encode(self._traced(ops))

    def decode(self, ops: Ops[T]) -> T:
        return self._model.decode(self._traced(ops))

    def logits(self, ops: Ops[T], hidden: T) -> T:
        return self._model.logits(self._traced(ops), hidden)

    def _traced(self, ops: Ops[T]) -> Ops[T]:
        return cast(Ops[T], _TracingOps(ops, self._trace))


class _TracingOps:
    """Fused operations hide a module's own output, so each module is also run by itself."""

    def __init__(self, ops: Ops[Any], trace: Trace) -> None:
        self._ops, self._trace = ops, trace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def rms_norm(self, x: Any, name: str | None, epsilon: float, *, scale: float = 1.0, **form: Any) -> Any:
        # transformers gives a norm of the heads a row for each, which would not line up with ours.
        if name and form.get("heads", 1) == 1:
            self._observe(name, x, self._ops.rms_norm(x, name, epsilon, **form))
        return self._ops.rms_norm(x, name, epsilon, scale=scale, **form)

    def layer_norm(self, x: Any, name: str, epsilon: float) -> Any:
        y = self._ops.layer_norm(x, name, epsilon)
        self._observe(name, x, y)
        return y

    def linear(self, x: Any, layer: LinearSpec, *, up: LinearSpec | None = None, **fused: Any) -> Any:
        self.project(x, layer, *([up] if up else []))
        return self._ops.linear(x, layer, up=up, **fused)

    def project(self, x: Any, *layers: LinearSpec) -> Sequence[Any]:
        outputs = self._ops.project(x, *layers)
        for layer, y in zip(layers, outputs, strict=True):
            # transformers adds such a bias outside the module.
            self._observe(layer.name, x, None if layer.optional_bias else y)
        return outputs

    def _observe(self, module: str, x: Any, y: Any) -> None:
        for side, value in (("input", x), ("output", y)):
            if value is not None:
                self._ops.observe(value, partial(self._trace.add, Point(module, side)))


@contextmanager
def hooked(model: Any, trace: Trace) -> Iterator[None]:
    """The same for one of transformers' models."""

    def record(module: str, _: Any, inputs: Sequence[Any], output: Any) -> None:
        for side, value in (("input", next(iter(inputs), None)), ("output", output)):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                trace.add(Point(module, side), value.detach().float().flatten(0, -2).cpu().numpy().copy())

    handles = [
        module.register_forward_hook(partial(record, short_name(name, f"{model.base_model_prefix}.")))
        for name, module in model.named_modules()
        if any(kind in type(module).__name__ for kind in ("Linear", "Conv1D", "Norm", "Wrapper"))
        and not _INSIDE_PEFT.search(name)
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
