"""The torch backend's runner."""

import importlib.util
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np
import torch

from samewise._native import SampleResult, SamplerParams
from samewise.backends import machine, torch_support
from samewise.backends.runner import LoraTargets, LoraWeights, PackedLora, Source, StepCosts, StepPlan, plan_for_one
from samewise.backends.torch import plain_kernels
from samewise.backends.torch.attention_reads import AttentionReads
from samewise.backends.torch.forward_batch import DecoderBatch, EncoderBatch
from samewise.backends.torch.ops import TorchOps
from samewise.backends.torch.page_pool import TorchPageLayout, TorchPages
from samewise.backends.torch.weights import TorchWeights
from samewise.backends.torch_sampler.sampler import DeviceSampler, PendingSamples
from samewise.backends.torch_transfers import InputBuffers, upload
from samewise.backends.weight_loader import WeightLoader
from samewise.backends.weight_schema import Arrays, list_lora_targets
from samewise.checkpoint.tensors import TensorReader
from samewise.errors import LoadError
from samewise.models.ops import Model
from samewise.settings.options import RunOptions


def kernels_for(device: torch.device) -> ModuleType:
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        return plain_kernels
    return importlib.import_module("samewise.backends.torch.triton_kernels")


@dataclass(slots=True)
class TorchStep:
    device: torch.device
    samples: PendingSamples
    reads: AttentionReads

    @property
    def has_tokens_on_device(self) -> bool:
        return not self.samples.for_host

    def collect(self) -> list[SampleResult]:
        with torch_support.running_on(self.device):
            by_index = self.samples.collect()
            self.reads.add_to(results := [by_index[index] for index in range(len(by_index))])
        return results


class TorchRunner:
    """Runs a model's code at each step. `dtype` "auto" is float32: half precision changes answers, so it is opt-in."""

    paged = True
    memory_bound_tokens = 0
    self_draft = draft_model = None
    costs = StepCosts()

    def __init__(self, model: Model, tensors: TensorReader, options: RunOptions) -> None:
        self._model, dims, dtype = model, model.dims, options.dtype
        device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._device = torch_support.open_device(device, options.threads)
        self.is_on_gpu, allocated = self._device.type == "cuda", torch_support.allocated_bytes(self._device)
        self._sampler, self._buffers = DeviceSampler(self._device, dims.vocab_size), InputBuffers(self._device)
        self._dtype = torch.float32 if dtype == "auto" else getattr(torch, dtype)
        self._kernels = kernels_for(self._device)
        self._weights = TorchWeights(WeightLoader(tensors, dtype), self._dtype, self._device, self._kernels.stored)
        self._page_layout = TorchPageLayout(dims, self._dtype)
        self.layout, page_bytes = self._page_layout.cache_layout, self._page_layout.page_bytes
        try:
            self._try_out(self._weights)
            weight_bytes = torch_support.allocated_bytes(self._device) - allocated
            self.num_pages = torch_support.count_pages(self._device, options, page_bytes, weight_bytes)
            self._pool: TorchPages | None = self._new_pool(self.num_pages)
        except torch.OutOfMemoryError as error:
            raise LoadError(
                f"The model does not fit the memory of {self._device}. Use dtype bfloat16, or a smaller model."
            ) from error
        # A GPU's pool takes up its memory whether it is filled or not.
        self.max_idle_pages = self.num_pages if self.is_on_gpu else machine.IDLE_BYTES // page_bytes

    def __str__(self) -> str:
        return f"{self._device}, {self._kernels.NAME} kernels, {self._dtype}"

    @property
    def lora_targets(self) -> LoraTargets:
        return list_lora_targets(self._model)

    def pack_lora(self, weights: LoraWeights) -> torch_support.TorchLora:
        return torch_support.TorchLora(weights, self._device)

    def execute(self, plan: StepPlan) -> list[SampleResult]:
        return self.submit(plan).collect()

    def submit(self, plan: StepPlan) -> TorchStep:
        assert self._pool
        return self._submit(plan, self._weights, self._pool)

    def begin_source(self, source: Source, pages: list[int], lora: PackedLora | None) -> None:
        """It encodes a source whole."""

    def check_weights(self, weights: Arrays) -> None:
        self._weights.loader.schema.validate(weights, whole=False)

    def update_weights(self, weights: Arrays) -> None:
        old = self._weights
        changes = old.loader.schema.validate(weights, whole=not old.matrices)
        new = old.without(changes)
        new.move(self._device)
        with old.loader.updating(changes, old.unpack):
            self._try_out(new)
        self._weights = new
        if self._pool is None:
            self.sleep(discards=False)

    def sleep(self, *, discards: bool) -> None:
        self._pool = None
        if discards:
            self._weights.matrices.clear()
        self._weights.move("cpu")
        torch_support.return_free_memory(self._device)

    def wake(self) -> None:
        self._weights.move(self._device)
        self._pool = self._new_pool(self.num_pages) if self._pool is None else self._pool

    def _new_pool(self, pages: int) -> TorchPages:
        return TorchPages(self._page_layout, pages, self._device)

    def _try_out(self, weights: TorchWeights) -> None:
        """One step, which reads and checks every weight."""
        dims = self._model.dims
        source = Source([], np.zeros((1, dims.features.width), np.float32)) if dims.features else Source([0])
        plan, pages = plan_for_one(self.layout, [0], source if dims.has_encoder else None)
        plan.samples.add(0, SamplerParams(), [])
        self._submit(plan, weights, self._new_pool(pages)).collect()

    def _submit(self, plan: StepPlan, weights: TorchWeights, pool: TorchPages) -> TorchStep:
        device, samples, reads = self._device, plan.samples, AttentionReads(plan.samples)

        def logits_of(rows: list[int]) -> torch.Tensor:
            return self._model.logits(ops(rows), hidden[upload(rows, device)])

        with torch_support.running_on(device):
            if plan.copy_from:
                # No copy reads an earlier one's target, so all may read first.
                pool.data[upload(plan.copy_to, device)] = pool.data[upload(plan.copy_from, device)]
            if plan.encoder:
                sources = EncoderBatch(plan.encoder, self.layout, device)
                self._model.encode(TorchOps(weights, self._kernels, pool, sources))
            if plan.decoder:
                batch = DecoderBatch(plan.decoder, self.layout, device, self._buffers, pool.spare_page)
                batch.tokens.copy_(self._sampler.fill_placeholders(batch.tokens))
                ops = partial(TorchOps, weights, self._kernels, pool, batch, reads=reads)
                hidden = self._model.decode(ops())
            return TorchStep(device, self._sampler.submit(samples, range(len(samples)), logits_of), reads)
