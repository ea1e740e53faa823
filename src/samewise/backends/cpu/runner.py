"""The cpu backend's runner."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from samewise import _native
from samewise.backends import machine
from samewise.backends.cpu.recorder import Recorder
from samewise.backends.cpu.self_draft import CpuSelfDraft
from samewise.backends.cpu.weights import PackedWeights
from samewise.backends.layer_groups import group_layers
from samewise.backends.machine import MEMORY_BOUND_TOKENS, usable_cores
from samewise.backends.runner import CacheLayout, DraftModel, LoraTargets, LoraWeights, Source, StepCosts, StepPlan
from samewise.backends.weight_loader import WeightLoader
from samewise.backends.weight_schema import Arrays, list_lora_targets
from samewise.checkpoint.tensors import TensorReader
from samewise.models.ops import Model, ModelDims
from samewise.settings.options import RunOptions


class _Graphs(NamedTuple):
    """All that is derived from the weights."""

    executor: _native.Executor
    self_draft: CpuSelfDraft


def page_layout(dims: ModelDims, *, is_half: bool) -> _native.PageLayout:
    groups = group_layers(dims)
    layers = [(group, *layer[:2]) for group, layer in zip(groups.of_layer, dims.kv_layers, strict=True)]
    return _native.PageLayout(layers, groups.windows, is_half, _native.DeltaShape(*dims.delta))


class CpuRunner:
    """Records a model's three graphs once, then runs each step in one native call without the GIL."""

    paged, is_on_gpu = True, False
    threads: int
    device: _native.Device
    num_pages: int
    max_idle_pages: int

    def __init__(
        self,
        model: Model,
        tensors: TensorReader,
        options: RunOptions,
        on_packed: Callable[[int], object] | None = None,
        drafts_for: "CpuRunner | None" = None,
    ) -> None:
        """A draft model shares its target's threads, and caches as many tokens."""
        self._model, dims, quantizes = model, model.dims, options.quantization is not None
        self._layout = layout = page_layout(dims, is_half=quantizes)
        self.layout = CacheLayout(tuple(group_layers(dims).windows), layout.state_pages, dims.rope_switch)
        self.instruction_set = machine.instruction_set()
        if drafts_for:
            self.threads, self.device = drafts_for.threads, drafts_for.device
            own, theirs = len(self.layout.windows), len(drafts_for.layout.windows)
            self.num_pages = min(-(-drafts_for.num_pages * own // theirs), machine.MAX_PAGES)
            self.max_idle_pages = drafts_for.max_idle_pages * own // theirs
        else:
            self.threads = options.threads or usable_cores()
            self.device = _native.Device(self.instruction_set, self.threads)
            self.num_pages = machine.count_pages(
                options.kv_cache_memory_bytes, layout.page_bytes, machine.usable_memory()
            )
            self.max_idle_pages = machine.IDLE_BYTES // layout.page_bytes // (2 if quantizes else 1)
        self._screens = options.enable_vocabulary_screening and self.instruction_set in MEMORY_BOUND_TOKENS
        self._prefix = "draft " if drafts_for else ""
        self._weights = PackedWeights(self.device, WeightLoader(tensors, options.dtype), options.quantization)
        self._weights.on_packed = on_packed
        self._graphs: _Graphs | None = self._record(self._weights)
        """None while it sleeps."""
        self._weights.on_packed = None
        # A copy of packed weights would take about as much memory again, and be little quicker to read.
        self._has_self_draft = options.quantization != "int4" and not self._weights.formats
        self.draft_model: DraftModel | None = None
        machine.return_free_memory()

    def __str__(self) -> str:
        listed = " and ".join(filter(None, (", ".join(self.storage[:-1]), self.storage[-1])))
        return f"{self.instruction_set}, {self.threads} threads, weights in {listed}"

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.bytes for matrix in set(self._weights.matrices.values()))

    @property
    def num_screened(self) -> int:
        """How many tokens were chosen without the whole output layer."""
        return self._graphs.executor.num_screened if self._graphs else 0

    @property
    def self_draft(self) -> CpuSelfDraft | None:
        return self._graphs.self_draft if self._graphs and self._has_self_draft else None

    @property
    def lora_targets(self) -> LoraTargets:
        return list_lora_targets(self._model)

    def pack_lora(self, weights: LoraWeights) -> _native.Lora:
        return self._weights.lora_slots.pack(weights)

    def execute(self, plan: StepPlan) -> list[_native.SampleResult]:
        assert self._graphs
        results = self._graphs.executor.execute(plan)
        for encoding, end in plan.source_chunks:
            encoding.advance(end)
        return results

    def begin_source(self, source: Source, pages: list[int], lora: _native.Lora | None) -> _native.SourceEncoding:
        assert self._graphs
        return _native.SourceEncoding(self._graphs.executor, source.row_tokens, pages, lora, source.features)

    def check_weights(self, weights: Arrays) -> None:
        self._weights.without(self._weights.loader.schema.validate(weights, whole=False))

    def update_weights(self, weights: Arrays) -> None:
        """New matrices stand beside the old until all are packed. Recording again leaves nothing derived stale."""
        old = self._weights
        changes = old.loader.schema.validate(weights, whole=not old.matrices)
        new = old.without(changes)
        with old.loader.updating(changes, old.unpack):
            graphs = self._record(new)
        self._weights = new
        if self._graphs:  # An update wakes nothing.
            self._graphs = graphs

    def sleep(self, *, discards: bool) -> None:
        self._graphs = None
        if self.draft_model:
            self.draft_model.runner.sleep(discards=False)  # No update brings its weights.
        if discards:
            self._weights.matrices.clear()
        machine.return_free_memory()

    def wake(self) -> None:
        self._graphs = self._graphs or self._record(self._weights)
        if self.draft_model:
            self.draft_model.runner.wake()

    def _record(self, weights: PackedWeights) -> _Graphs:
        new_graph, has_encoder = partial(_native.Graph, self.device, self._layout), self._model.dims.has_encoder
        encoder, decoder, head = (new_graph(self._prefix + name) for name in ("encoder", "decoder", "head"))
        if has_encoder:
            self._model.encode(Recorder(encoder, weights, {}))
            encoder.finish(None)
        matrices = _record_decoder(self._model, weights, {}, decoder, head)
        executor = _native.Executor(encoder if has_encoder else None, decoder, head, self.num_pages, self._screens)
        (token, key), (logits, _), (source_token, source_key) = decoder.work(), head.work(), encoder.work()
        self.costs = StepCosts(logits / token, key / token, source_token / token, source_key / token)
        dense = {matrix.storage.name for matrix in weights.matrices.values()} - {"grouped"}
        self.storage = sorted(dense | weights.formats)
        wait_factor = 2 if self.storage == ["float32"] else 1
        self.memory_bound_tokens = MEMORY_BOUND_TOKENS.get(self.instruction_set, 0) * wait_factor
        record_copies = partial(_record_self_draft, self._model, weights, new_graph, executor)
        return _Graphs(executor, CpuSelfDraft(matrices, record_copies))


def _record_decoder(
    model: Model,
    weights: PackedWeights,
    copies: Mapping[_native.Matrix, _native.Matrix],
    decoder: _native.Graph,
    head: _native.Graph,
) -> list[_native.Matrix]:
    """Returns the matrices that a step of decoding reads."""
    layers, output = Recorder(decoder, weights, copies), Recorder(head, weights, copies, is_head=True)
    decoder.finish(hidden := model.decode(layers))
    head.finish(model.logits(output, head.input(decoder.width(hidden))))
    return layers.matrices + output.matrices


def _record_self_draft(
    model: Model,
    weights: PackedWeights,
    new_graph: Callable[[str], _native.Graph],
    executor: _native.Executor,
    copies: Mapping[_native.Matrix, _native.Matrix],
) -> _native.Executor:
    decoder, head = new_graph("draft decoder"), new_graph("draft head")
    _record_decoder(model, weights, copies, decoder, head)
    return executor.with_graphs(decoder, head)
