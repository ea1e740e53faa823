"""The transformers backend's runner."""

import torch

from samewise._native import PAGE_TOKENS, SampleResult
from samewise.backends import torch_support
from samewise.backends.runner import CacheLayout, LoraWeights, PackedLora, Source, StepCosts, StepPlan
from samewise.backends.transformers.adapter import merge_adapter
from samewise.backends.transformers.forward import ModelCaller
from samewise.backends.transformers.loading import load_checkpoint
from samewise.backends.transformers.lora import LoraHooks
from samewise.backends.transformers.positions import most_batching
from samewise.backends.transformers.sequences import HeldSequences, requests_of
from samewise.backends.transformers.trial import find_batching
from samewise.backends.transformers.weights import TransformersWeights
from samewise.backends.weight_schema import Arrays
from samewise.checkpoint import Checkpoint
from samewise.models.ops import ModelDims
from samewise.settings.options import RunOptions

_BATCHING_IN_WORDS = ("one sequence at a time", "batching sequences of equal length", "batching all sequences")


class TransformersRunner:
    """Runs that library's own model. `dtype` only rounds the weights."""

    paged = False
    layout = CacheLayout()
    max_idle_pages = memory_bound_tokens = 0
    self_draft = draft_model = None
    costs = StepCosts()

    def __init__(self, checkpoint: Checkpoint, dims: ModelDims, options: RunOptions) -> None:
        self._device = torch_support.open_device(options.device or "cpu", options.threads)
        self._sampler = torch_support.HostSampler()
        self.model = load_checkpoint(checkpoint.files, "float32", self._device)
        merge_adapter(self.model, checkpoint)
        self._weights, self._is_asleep = TransformersWeights(self.model, options.dtype), False
        hooks = LoraHooks(self.model, dims.vocab_size)
        self.lora_targets, caller = hooks.targets, ModelCaller(self.model, hooks, self._device)
        with torch.no_grad():
            batching = find_batching(checkpoint.files.name, caller, dims, most_batching(self.model))
        self._sequences = HeldSequences(caller, batching)
        width = sum(layer.heads * layer.head_dim for layer in dims.kv_layers)
        page_bytes = 2 * PAGE_TOKENS * width * torch.float32.itemsize
        self.num_pages = torch_support.count_pages(self._device, options.kv_cache_memory_bytes, page_bytes)

    def __str__(self) -> str:
        return f"{type(self.model).__name__} on {self._device}, {_BATCHING_IN_WORDS[self._sequences.batching]}"

    def pack_lora(self, weights: LoraWeights) -> torch_support.TorchLora:
        return torch_support.TorchLora(weights, self._device)

    def execute(self, plan: StepPlan) -> list[SampleResult]:
        with torch.no_grad():
            by_span = {index: self._sample(plan, index, logits) for index, logits in self._sequences.run(plan)}
        return [result for index in sorted(by_span) for result in by_span[index]]

    def begin_source(self, source: Source, pages: list[int], lora: PackedLora | None) -> None:
        """It encodes a source whole."""

    def check_weights(self, weights: Arrays) -> None:
        self._weights.schema.validate(weights, whole=False)

    def update_weights(self, weights: Arrays) -> None:
        self._weights.update(weights, "cpu" if self._is_asleep else self._device)

    def sleep(self, *, discards: bool) -> None:
        self._is_asleep = True
        if discards:
            self._weights.discard()
        self.model.to("cpu")
        torch_support.return_free_memory()

    def wake(self) -> None:
        self.model.to(self._device)
        self._is_asleep = False

    def _sample(self, plan: StepPlan, index: int, logits: torch.Tensor) -> list[SampleResult]:
        requests, end_row = requests_of(plan, index), plan.decoder.tokens.offsets[index + 1]
        return self._sampler.sample(
            plan.samples, requests.start, requests.stop, lambda rows: logits[[row - end_row for row in rows]]
        )
