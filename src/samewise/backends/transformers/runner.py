"""The transformers backend's runner."""

import torch

from samewise._native import PAGE_TOKENS, SampleResult
from samewise.backends import torch_support
from samewise.backends.runner import CacheLayout, LoraWeights, PackedLora, Source, StepCosts, StepPlan
from samewise.backends.torch_sampler.host import HostSampler
from samewise.backends.torch_sampler.sampler import DeviceSampler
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
        self.is_on_gpu, allocated = self._device.type == "cuda", torch_support.allocated_bytes(self._device)
        self._sampler = DeviceSampler(self._device, dims.vocab_size) if self.is_on_gpu else HostSampler()
        self.model = load_checkpoint(checkpoint.files, "float32", self._device)
        merge_adapter(self.model, checkpoint)
        self._weights, self._is_asleep = TransformersWeights(self.model, options.dtype), False
        hooks = LoraHooks(self.model, dims.vocab_size)
        self.lora_targets, caller = hooks.targets, ModelCaller(self.model, hooks, self._device)
        with torch_support.running_on(self._device):
            batching = find_batching(checkpoint.files.name, caller, dims, most_batching(self.model))
        self._sequences = HeldSequences(caller, batching)
        width = sum(layer.heads * layer.head_dim for layer in dims.kv_layers)
        page_bytes = 2 * PAGE_TOKENS * width * torch.float32.itemsize
        weight_bytes = torch_support.allocated_bytes(self._device) - allocated
        self.num_pages = torch_support.count_pages(self._device, options, page_bytes, weight_bytes)

    def __str__(self) -> str:
        return f"{type(self.model).__name__} on {self._device}, {_BATCHING_IN_WORDS[self._sequences.batching]}"

    def pack_lora(self, weights: LoraWeights) -> torch_support.TorchLora:
        return torch_support.TorchLora(weights, self._device)

    def execute(self, plan: StepPlan) -> list[SampleResult]:
        results: dict[int, SampleResult] = {}
        with torch_support.running_on(self._device):
            for spans, logits in self._sequences.run(plan):
                results |= self._sample(plan, spans, logits)
        return [results[index] for index in range(len(results))]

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
        torch_support.return_free_memory(self._device)

    def wake(self) -> None:
        self.model.to(self._device)
        self._is_asleep = False

    def _sample(self, plan: StepPlan, spans: list[int], logits: torch.Tensor) -> dict[int, SampleResult]:
        indices, place_of = [], {}
        for place, span in enumerate(spans):
            for index in requests_of(plan, span):
                indices.append(index)
                row = plan.samples.rows[index]
                place_of[row] = place, row - plan.decoder.tokens.offsets[span + 1]
        return self._sampler.sample(
            plan.samples, indices, lambda rows: torch.stack([logits[place_of[row]] for row in rows]).float()
        )
