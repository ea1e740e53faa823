import importlib.util
import math
from contextlib import nullcontext
from types import ModuleType

import torch

from samewise.backends import devices, machine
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
        page = (shape.layers, 2, PAGE_TOKENS, shape.key_heads, shape.head_dim)
        page_bytes = math.prod(page) * self._dtype.itemsize
        try:
            # A first step reads and checks every weight.
            self._pool = torch.empty((2, *page), dtype=self._dtype, device=self._device)
            source = Source([0], [0], 0) if shape.has_encoder else None
            self.step(
                StepPlan(
                    sources=[source] if source else [],
                    spans=[Span([0], 0, [1], source, 1)],
                    picks=[Pick(0, Rules(), [])],
                )
            )
            self.pages = devices.count_pages(self._device, cache_bytes, page_bytes)
            self._pool = self._pool.new_empty((self.pages, *page))
        except torch.OutOfMemoryError as error:
            raise LoadError(
                f"The model does not fit the memory of {self._device}. Use dtype bfloat16, or a smaller model."
            ) from error
        # A GPU's pool takes up its memory whether it is filled or not.
        self.idle_pages = self.pages if self._device.type == "cuda" else machine.IDLE_BYTES // page_bytes

    def __str__(self) -> str:
        return f"{self._device}, {self._kernels.NAME} kernels, {self._dtype}"

    def step(self, plan: StepPlan) -> list[Choice]:
        with torch.no_grad(), torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            if plan.copies:
                # No copy reads an earlier one's target, so all may read first.
                sources, targets = map(list, zip(*plan.copies, strict=True))
                self._pool[targets] = self._pool[sources]
            if plan.sources:
                self._model.encode(
                    self._ops([Span(source.tokens, 0, source.pages, None, source.id) for source in plan.sources])
                )
            if not plan.spans:
                return []
            ops = self._ops(plan.spans)
            hidden = self._model.decode(ops)
            return self._selection.choose(plan.picks, lambda positions: self._model.logits(ops, hidden[positions]))

    def _ops(self, spans: list[Span]) -> TorchOps:
        return TorchOps(self._weights, self._kernels, self._pool, Rows(spans, self._device))
