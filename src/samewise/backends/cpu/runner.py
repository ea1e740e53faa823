from samewise import _native
from samewise.backends import machine
from samewise.backends.cpu.recorder import Recorder
from samewise.backends.cpu.weights import Weights
from samewise.checkpoint.tensors import Tensors
from samewise.errors import InputError
from samewise.ops import Model
from samewise.plan import Choice, StepPlan

_IDLE_BYTES = 256 << 20
_MAX_PAGES = 1 << 24


class CpuRunner:
    """Records a model's three programs once, then runs each step in one native call without the GIL."""

    paged = True

    def __init__(
        self, model: Model, tensors: Tensors, *, dtype: str, threads: int | None, cache_bytes: int | None
    ) -> None:
        self.instruction_set, self.threads = machine.instruction_set(), threads or machine.usable_cores()
        shape = model.shape
        layout = _native.PageLayout(shape.layers, shape.key_heads, shape.head_dim)
        self.pages = _count_pages(cache_bytes, layout.page_bytes)
        self.idle_pages = _IDLE_BYTES // layout.page_bytes

        device = _native.Device(self.instruction_set, self.threads)
        weights = Weights(device, tensors, dtype)
        encoder, decoder, head = (Recorder(_native.Program(device, layout), weights) for _ in range(3))
        if shape.has_encoder:
            model.encode(encoder)
            encoder.program.finish(None)
        hidden = model.decode(decoder)
        decoder.program.finish(hidden)
        head.program.finish(model.logits(head, head.program.input(decoder.program.width(hidden))))
        self.storage = sorted({matrix.storage.name for matrix in weights.matrices.values()})
        self._model = _native.Model(
            encoder.program if shape.has_encoder else None, decoder.program, head.program, self.pages
        )

    def __str__(self) -> str:
        return (
            f"the cpu backend: {self.instruction_set}, {self.threads} threads, weights in {' and '.join(self.storage)}"
        )

    def step(self, plan: StepPlan) -> list[Choice]:
        return self._model.step(plan.copies, plan.sources, plan.spans, plan.picks)


def _count_pages(cache_bytes: int | None, page_bytes: int) -> int:
    memory = machine.usable_memory()
    if cache_bytes is not None and not page_bytes <= cache_bytes <= memory:
        raise InputError(
            f"kv_cache_memory_bytes is {cache_bytes}, but must be from {page_bytes} "
            f"(a page of {_native.PAGE_TOKENS} tokens for this model) to {memory} (this machine's memory)."
        )
    return max(1, min((cache_bytes or memory // 4) // page_bytes, _MAX_PAGES))
