from samewise import _native
from samewise.backends import machine
from samewise.backends.catalog import Arrays
from samewise.backends.cpu.recorder import Recorder
from samewise.backends.cpu.weights import Weights
from samewise.backends.layers import Layers
from samewise.checkpoint.tensors import Tensors
from samewise.ops import Model
from samewise.plan import Choice, StepPlan

# How many rows a product takes while it waits for 16-bit weights anyway. The shortcuts stay off on the sets that are
# missing here, where nobody has timed them.
_FREE_TOKENS = {"avx512vnni": 6, "avx512": 6, "avx2vnni": 3, "avx2": 3}


class CpuRunner:
    """Records a model's three programs once, then runs each step in one native call without the GIL."""

    paged = True

    def __init__(
        self,
        model: Model,
        tensors: Tensors,
        *,
        dtype: str,
        threads: int | None,
        cache_bytes: int | None,
        quantization: str | None,
        screens: bool,
    ) -> None:
        self.instruction_set, self.threads = machine.instruction_set(), threads or machine.usable_cores()
        self._family, self._screens = model, screens and self.instruction_set in _FREE_TOKENS
        shape, quantizes = model.shape, quantization == "int8"
        self._layout = layout = _native.PageLayout(shape.layers, shape.key_heads, shape.head_dim, is_half=quantizes)
        self.pages = machine.count_pages(cache_bytes, layout.page_bytes, machine.usable_memory())
        self.device = _native.Device(self.instruction_set, self.threads)
        self._weights = Weights(self.device, Layers(tensors, dtype), quantizes=quantizes)
        self._model: _native.Model | None = self._record(self._weights)
        self.idle_pages = machine.IDLE_BYTES // layout.page_bytes // (2 if quantizes else 1)
        machine.return_free_memory()

    def __str__(self) -> str:
        return f"{self.instruction_set}, {self.threads} threads, weights in {' and '.join(self.storage)}"

    @property
    def screened(self) -> int:
        """How many choices were made without the whole output layer."""
        return self._model.screened if self._model else 0

    def step(self, plan: StepPlan) -> list[Choice]:
        assert self._model
        return self._model.step(plan.copies, plan.sources, plan.spans, plan.picks)

    def check(self, weights: Arrays) -> None:
        self._weights.without(self._weights.layers.catalog.admit(weights, whole=False))

    def update(self, weights: Arrays) -> None:
        """New matrices stand beside the old until all are packed. Recording again leaves nothing derived stale."""
        old = self._weights
        changes = old.layers.catalog.admit(weights, whole=not old.matrices)
        new = old.without(changes)
        with old.layers.updating(changes, old.unpack):
            model = self._record(new)
        self._weights, self._model = new, self._model and model

    def sleep(self, *, discards: bool) -> None:
        self._model = None
        if discards:
            self._weights.matrices.clear()
        machine.return_free_memory()

    def wake(self) -> None:
        self._model = self._model or self._record(self._weights)

    def _record(self, weights: Weights) -> _native.Model:
        family, has_encoder = self._family, self._family.shape.has_encoder
        encoder, decoder, head = (
            Recorder(_native.Program(self.device, self._layout, name), weights)
            for name in ("encoder", "decoder", "head")
        )
        if has_encoder:
            family.encode(encoder)
            encoder.program.finish(None)
        hidden = family.decode(decoder)
        decoder.program.finish(hidden)
        head.program.finish(family.logits(head, head.program.input(decoder.program.width(hidden))))
        model = _native.Model(
            encoder.program if has_encoder else None, decoder.program, head.program, self.pages, self._screens
        )
        self.storage = sorted({matrix.storage.name for matrix in weights.matrices.values()})
        self.free_tokens = _FREE_TOKENS.get(self.instruction_set, 0) * (2 if self.storage == ["float32"] else 1)
        return model
