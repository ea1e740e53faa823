from samewise import _native
from samewise.backends import machine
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
        shape = model.shape
        layout = _native.PageLayout(shape.layers, shape.key_heads, shape.head_dim, is_half=quantization == "int8")
        self.pages = machine.count_pages(cache_bytes, layout.page_bytes, machine.usable_memory())
        self.idle_pages = machine.IDLE_BYTES // layout.page_bytes // (2 if quantization else 1)

        self.device = device = _native.Device(self.instruction_set, self.threads)
        weights = Weights(device, Layers(tensors, dtype), quantizes=quantization == "int8")
        encoder, decoder, head = (
            Recorder(_native.Program(device, layout, name), weights) for name in ("encoder", "decoder", "head")
        )
        if shape.has_encoder:
            model.encode(encoder)
            encoder.program.finish(None)
        hidden = model.decode(decoder)
        decoder.program.finish(hidden)
        head.program.finish(model.logits(head, head.program.input(decoder.program.width(hidden))))
        self.storage = sorted({matrix.storage.name for matrix in weights.matrices.values()})
        self._model = _native.Model(
            encoder.program if shape.has_encoder else None,
            decoder.program,
            head.program,
            self.pages,
            screens=screens and self.instruction_set in _FREE_TOKENS,
        )
        self.free_tokens = _FREE_TOKENS.get(self.instruction_set, 0) * (2 if self.storage == ["float32"] else 1)
        machine.return_free_memory()

    @property
    def screened(self) -> int:
        """How many choices were made without the whole output layer."""
        return self._model.screened

    def __str__(self) -> str:
        return f"{self.instruction_set}, {self.threads} threads, weights in {' and '.join(self.storage)}"

    def step(self, plan: StepPlan) -> list[Choice]:
        return self._model.step(plan.copies, plan.sources, plan.spans, plan.picks)
