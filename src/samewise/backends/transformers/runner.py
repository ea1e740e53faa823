"""The transformers backend's runner."""

import copy
import inspect
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import torch

from samewise._native import PAGE_TOKENS, SampleResult
from samewise.backends import torch_support
from samewise.backends.runner import LoraWeights, PackedLora, Spans, StepCosts, StepPlan, plan_for_one
from samewise.backends.transformers.adapter import merge_adapter
from samewise.backends.transformers.loading import load_checkpoint
from samewise.backends.transformers.lora import LoraHooks
from samewise.backends.transformers.positions import dynamic_ropes, forget_lengths, restart_length
from samewise.backends.transformers.weights import TransformersWeights
from samewise.backends.weight_schema import Arrays
from samewise.checkpoint import Checkpoint
from samewise.errors import LoadError, first_line
from samewise.models.ops import ModelDims
from samewise.settings.options import RunOptions

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _SequenceState:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class TransformersRunner:
    """One forward call for each sequence, unpadded, as the reference makes it. `dtype` only rounds the weights."""

    paged = False
    max_idle_pages = memory_bound_tokens = 0
    self_draft = draft_model = None
    costs = StepCosts()

    def __init__(self, checkpoint: Checkpoint, dims: ModelDims, options: RunOptions) -> None:
        self._device = torch_support.open_device(options.device or "cpu", options.threads)
        self._sampler = torch_support.HostSampler()
        self.model = load_checkpoint(checkpoint.files, "float32", self._device)
        merge_adapter(self.model, checkpoint)
        self._weights, self._is_asleep = TransformersWeights(self.model, options.dtype), False
        self._hooks = LoraHooks(self.model, dims.vocab_size)
        self.lora_targets = self._hooks.targets
        self._arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self._dynamic_ropes, self._restart_length = dynamic_ropes(self.model), restart_length(self.model)
        self._states: dict[int, _SequenceState] = {}
        self._sources: dict[int, Any] = {}
        self._try_out(checkpoint.files.name, dims)
        page_bytes = dims.num_layers * 2 * PAGE_TOKENS * dims.head_dim * torch.float32.itemsize
        self.num_pages = torch_support.count_pages(self._device, options.kv_cache_memory_bytes, page_bytes)

    def __str__(self) -> str:
        return f"{type(self.model).__name__} on {self._device}"

    def pack_lora(self, weights: LoraWeights) -> torch_support.TorchLora:
        return torch_support.TorchLora(weights, self._device)

    def execute(self, plan: StepPlan) -> list[SampleResult]:
        for parent, child in plan.forks:
            self._states[child] = copy.deepcopy(self._states[parent])
        for released in plan.released:
            self._states.pop(released, None)
            self._sources.pop(released, None)
        with torch.no_grad():
            for index, source_id in enumerate(plan.encoder.sequence_ids):
                with self._hooks.applying(plan.encoder.loras[index]):
                    ids = self._tensor(plan.encoder.tokens[index])
                    self._sources[source_id] = self.model.get_encoder()(input_ids=ids)
            return [result for index in range(len(plan.decoder)) for result in self._run_span(plan, index)]

    def begin_source(self, tokens: list[int], pages: list[int], lora: PackedLora | None) -> None:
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

    def _run_span(self, plan: StepPlan, index: int) -> list[SampleResult]:
        start_row, end_row = plan.decoder.tokens.offsets[index : index + 2]
        first, end = (bisect_left(plan.samples.rows, row) for row in (start_row, end_row))
        logits = self._forward(plan.decoder, index, keep=end_row - plan.samples.rows[first] if first < end else 1)
        return self._sampler.sample(plan.samples, first, end, lambda rows: logits[[row - end_row for row in rows]])

    def _forward(self, spans: Spans, index: int, keep: int) -> torch.Tensor:
        """The logits of at least the last `keep` tokens. A model that returns no cache reads all its tokens again."""
        state = self._states.setdefault(spans.sequence_ids[index], _SequenceState())
        cached = len(state.tokens)
        state.tokens += spans.tokens[index]
        if cached <= self._restart_length < len(state.tokens):
            state.cache = None
        forget_lengths(self._dynamic_ropes)
        ids = self._tensor(state.tokens if state.cache is None else spans.tokens[index])
        inputs: dict[str, Any] = {"input_ids": ids}
        if spans.source_ids:
            inputs = {"encoder_outputs": self._sources[spans.source_ids[index]], "decoder_input_ids": ids}
        if self._cache_name:
            inputs |= {self._cache_name: state.cache, "use_cache": True}
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = keep
        with self._hooks.applying(spans.loras[index]):
            result = self.model(**inputs, return_dict=True)
        state.cache = result.get(self._cache_name)
        return result.logits[0]

    def _tensor(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self._device)

    def _try_out(self, name: str, dims: ModelDims) -> None:
        """A prefill, and one more token on its cache."""
        source = [0, 1] if dims.has_encoder else None
        try:
            self.execute(plan_for_one([0, 1], source))
            with torch.no_grad():
                width = self._forward(plan_for_one([1], source).decoder, 0, keep=1).shape[1]
        except Exception as error:
            raise LoadError(
                f"{name} does not run on token ids alone ({first_line(error)}). Use another model."
            ) from error
        if width != dims.vocab_size:
            raise LoadError(
                f"{name} scores {width} tokens, but its vocab_size is {dims.vocab_size}. "
                "Use a model with one vocabulary."
            )
        self._states.clear()
        self._sources.clear()
