import importlib.util
import math
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch

from samewise.backends import devices, machine
from samewise.backends.catalog import Arrays
from samewise.backends.layers import Layers
from samewise.backends.selection import Selection
from samewise.backends.torch import plain_kernels
from samewise.backends.torch.ops import TorchOps
from samewise.backends.torch.rows import Rows
from samewise.backends.torch.weights import Weights
from samewise.checkpoint.tensors import Tensors
from samewise.errors import LoadError
from samewise.ops import Model
from samewise.plan import PAGE_TOKENS, Choice, Pick, Rules, Source, Span, StepPlan


def kernels_for(device: torch.device) -> ModuleType:
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        return plain_kernels
    return importlib.import_module("samewise.backends.torch.triton_kernels")


class TorchRunner:
    """Runs a model's code at each step. `dtype` "auto" is float32: half precision changes answers, so it is opt-in."""

    paged = True
    free_tokens = 0

    def __init__(
        self,
        model: Model,
        tensors: Tensors,
        *,
        dtype: str,
        device: str | None,
        threads: int | None,
        cache_bytes: int | None,
    ) -> None:
        self._model, self._selection = model, Selection()
        self._device = devices.open_device(device or ("cuda" if torch.cuda.is_available() else "cpu"), threads)
        self._dtype = torch.float32 if dtype == "auto" else getattr(torch, dtype)
        self._kernels = kernels_for(self._device)
        self._weights = Weights(Layers(tensors, dtype), self._dtype, self._device, self._kernels.stored)
        shape = model.shape
        self._page = (shape.layers, 2, PAGE_TOKENS, shape.key_heads, shape.head_dim)
        page_bytes = math.prod(self._page) * self._dtype.itemsize
        try:
            self._try_out(self._weights)
            self.pages = devices.count_pages(self._device, cache_bytes, page_bytes)
            self._pool: torch.Tensor | None = self._new_pool(self.pages)
        except torch.OutOfMemoryError as error:
            raise LoadError(
                f"The model does not fit the memory of {self._device}. Use dtype bfloat16, or a smaller model."
            ) from error
        # A GPU's pool takes up its memory whether it is filled or not.
        self.idle_pages = self.pages if self._device.type == "cuda" else machine.IDLE_BYTES // page_bytes

    def __str__(self) -> str:
        return f"{self._device}, {self._kernels.NAME} kernels, {self._dtype}"

    def step(self, plan: StepPlan) -> list[Choice]:
        return self._run(plan, self._weights, self._pool)

    def check(self, weights: Arrays) -> None:
        self._weights.layers.catalog.admit(weights, whole=False)

    def update(self, weights: Arrays) -> None:
        old = self._weights
        changes = old.layers.catalog.admit(weights, whole=not old.matrices)
        new = old.without(changes)
        new.move(self._device)
        with old.layers.updating(changes, old.unpack):
            self._try_out(new)
        self._weights = new
        if self._pool is None:
            self.sleep(discards=False)

    def sleep(self, *, discards: bool) -> None:
        self._pool = None
        if discards:
            self._weights.matrices.clear()
        self._weights.move("cpu")
        devices.return_free_memory()

    def wake(self) -> None:
        self._weights.move(self._device)
        self._pool = self._new_pool(self.pages) if self._pool is None else self._pool

    def _new_pool(self, pages: int) -> torch.Tensor:
        return torch.empty((pages, *self._page), dtype=self._dtype, device=self._device)

    def _try_out(self, weights: Weights) -> None:
        """One step, which reads and checks every weight."""
        source = Source([0], [0], 0) if self._model.shape.has_encoder else None
        span, pick = Span([0], 0, [1], source, 1), Pick(0, Rules(), [])
        self._run(StepPlan(sources=[source] if source else [], spans=[span], picks=[pick]), weights, self._new_pool(2))

    def _run(self, plan: StepPlan, weights: Weights, pool: Any) -> list[Choice]:
        def ops_for(spans: list[Span]) -> TorchOps:
            return TorchOps(weights, self._kernels, pool, Rows(spans, self._device))

        with torch.no_grad(), torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            if plan.copies:
                # No copy reads an earlier one's target, so all may read first.
                sources, targets = map(list, zip(*plan.copies, strict=True))
                pool[targets] = pool[sources]
            if plan.sources:
                self._model.encode(
                    ops_for([Span(source.tokens, 0, source.pages, None, source.id) for source in plan.sources])
                )
            if not plan.spans:
                return []
            ops = ops_for(plan.spans)
            hidden = self._model.decode(ops)
            return self._selection.choose(plan.picks, lambda positions: self._model.logits(ops, hidden[positions]))
