"""The cpu backend's runner."""

from samewise import _native
from samewise.backends import machine
from samewise.backends.cpu.recorder import Recorder
from samewise.backends.cpu.weights import PackedWeights
from samewise.backends.machine import usable_cores
from samewise.backends.runner import StepCosts, StepPlan
from samewise.backends.weight_loader import WeightLoader
from samewise.backends.weight_schema import Arrays
from samewise.checkpoint.tensors import TensorReader
from samewise.models.ops import Model
from samewise.settings.options import RunOptions

# How many rows a matmul takes while it waits for 16-bit weights anyway. Screening and speculation stay off on the
# instruction sets that are missing here, where nobody has timed them.
MEMORY_BOUND_TOKENS = {"avx512vnni": 6, "avx512": 6, "avx2vnni": 3, "avx2": 3}


class CpuRunner:
    """Records a model's three graphs once, then runs each step in one native call without the GIL."""

    paged = True

    def __init__(self, model: Model, tensors: TensorReader, options: RunOptions) -> None:
        self.instruction_set, self.threads = machine.instruction_set(), options.threads or usable_cores()
        self._model, dims, quantizes = model, model.dims, options.quantization == "int8"
        self._screens = options.enable_vocabulary_screening and self.instruction_set in MEMORY_BOUND_TOKENS
        self._layout = layout = _native.PageLayout(dims.num_layers, dims.num_kv_heads, dims.head_dim, is_half=quantizes)
        self.num_pages = machine.count_pages(options.kv_cache_memory_bytes, layout.page_bytes, machine.usable_memory())
        self.max_idle_pages = machine.IDLE_BYTES // layout.page_bytes // (2 if quantizes else 1)
        self.device = _native.Device(self.instruction_set, self.threads)
        self._weights = PackedWeights(self.device, WeightLoader(tensors, options.dtype), quantizes=quantizes)
        self._executor: _native.Executor | None = self._record(self._weights)
        """None while it sleeps."""
        machine.return_free_memory()

    def __str__(self) -> str:
        return f"{self.instruction_set}, {self.threads} threads, weights in {' and '.join(self.storage)}"

    @property
    def num_screened(self) -> int:
        """How many tokens were chosen without the whole output layer."""
        return self._executor.num_screened if self._executor else 0

    def execute(self, plan: StepPlan) -> list[_native.SampleResult]:
        assert self._executor
        results = self._executor.execute(plan)
        for encoding, end in plan.source_chunks:
            encoding.advance(end)
        return results

    def begin_source(self, tokens: list[int], pages: list[int]) -> _native.SourceEncoding:
        assert self._executor
        return _native.SourceEncoding(self._executor, tokens, pages)

    def check_weights(self, weights: Arrays) -> None:
        self._weights.without(self._weights.loader.schema.validate(weights, whole=False))

    def update_weights(self, weights: Arrays) -> None:
        """New matrices stand beside the old until all are packed. Recording again leaves nothing derived stale."""
        old = self._weights
        changes = old.loader.schema.validate(weights, whole=not old.matrices)
        new = old.without(changes)
        with old.loader.updating(changes, old.unpack):
            executor = self._record(new)
        self._weights = new
        if self._executor:  # An update wakes nothing.
            self._executor = executor

    def sleep(self, *, discards: bool) -> None:
        self._executor = None
        if discards:
            self._weights.matrices.clear()
        machine.return_free_memory()

    def wake(self) -> None:
        self._executor = self._executor or self._record(self._weights)

    def _record(self, weights: PackedWeights) -> _native.Executor:
        model, has_encoder = self._model, self._model.dims.has_encoder
        encoder, decoder, head = (
            _native.Graph(self.device, self._layout, name) for name in ("encoder", "decoder", "head")
        )
        if has_encoder:
            model.encode(Recorder(encoder, weights))
            encoder.finish(None)
        hidden = model.decode(Recorder(decoder, weights))
        decoder.finish(hidden)
        head.finish(model.logits(Recorder(head, weights), head.input(decoder.width(hidden))))
        executor = _native.Executor(encoder if has_encoder else None, decoder, head, self.num_pages, self._screens)
        (token, key), (logits, _), (source_token, source_key) = decoder.work(), head.work(), encoder.work()
        self.costs = StepCosts(logits / token, key / token, source_token / token, source_key / token)
        self.storage = sorted({matrix.storage.name for matrix in weights.matrices.values()})
        wait_factor = 2 if self.storage == ["float32"] else 1
        self.memory_bound_tokens = MEMORY_BOUND_TOKENS.get(self.instruction_set, 0) * wait_factor
        return executor
