"""Calls one of transformers' models on a batch, padded as its own `generate` pads one."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from samewise.backends.transformers.caches import has_only_states
from samewise.backends.transformers.cohort import Cohort
from samewise.backends.transformers.lora import LoraHooks
from samewise.backends.transformers.positions import (
    dynamic_ropes,
    forget_lengths,
    restart_length,
    restore_sparse_attention,
)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class ModelCaller:
    def __init__(self, model: Any, hooks: LoraHooks, device: torch.device) -> None:
        self._model, self._hooks, self._device = model, hooks, device
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self._dynamic_ropes, self._restart_length = dynamic_ropes(model), restart_length(model)
        self._encoder_output: Any = None
        """The class of what the encoder returns."""

    def encode(self, sources: Sequence[list[int]], lora: Any) -> list[torch.Tensor]:
        restore_sparse_attention(self._model)
        width = max(map(len, sources))
        ids = self._tensor([source + source[-1:] * (width - len(source)) for source in sources])
        with self._hooks.applying(lora):
            output = self._model.get_encoder()(input_ids=ids, attention_mask=self._source_mask(sources, width))
        self._encoder_output = type(output)
        return [states[: len(source)] for states, source in zip(output[0], sources, strict=True)]

    def decode(self, cohort: Cohort, added: Sequence[list[int]], keep: int) -> torch.Tensor:
        """The logits of at least each row's last `keep` tokens. Without a cache, a model reads all its tokens again."""
        before = cohort.longest
        for tokens, new in zip(cohort.tokens, added, strict=True):
            tokens += new
        if before <= self._restart_length < cohort.longest:
            cohort.cache = None
        if cohort.cache is None:
            cohort.width = cohort.longest
            added = [tokens[:1] * (cohort.width - len(tokens)) + tokens for tokens in cohort.tokens]
        else:
            cohort.width += len(added[0])
        side = "decoder_" if cohort.sources else ""
        inputs = {f"{side}input_ids": self._tensor(added), **self._source_inputs(cohort)}
        if any(len(tokens) < cohort.width for tokens in cohort.tokens) and not has_only_states(cohort.cache):
            padding = self._tensor([[cohort.width - len(tokens)] for tokens in cohort.tokens])
            positions = torch.arange(cohort.width, device=self._device) - padding
            inputs[f"{side}attention_mask"] = (positions >= 0).long()
            if f"{side}position_ids" in self._arguments:
                inputs[f"{side}position_ids"] = positions[:, -len(added[0]) :].clamp(min=0)
        options: dict[str, Any] = {self._cache_name: cohort.cache, "use_cache": True} if self._cache_name else {}
        options |= {"logits_to_keep": keep} if "logits_to_keep" in self._arguments else {}
        forget_lengths(self._dynamic_ropes)
        with self._hooks.applying(cohort.lora):
            result = self._model(**inputs, **options, return_dict=True)
        cohort.cache = result.get(self._cache_name)
        return result.logits

    def _source_inputs(self, cohort: Cohort) -> dict[str, Any]:
        if cohort.sources and not cohort.source_inputs:
            states = pad_sequence(cohort.sources, batch_first=True)
            cohort.source_width = width = max(cohort.source_width, states.shape[1])
            states = torch.nn.functional.pad(states, (0, 0, 0, width - states.shape[1]))
            cohort.source_inputs = {
                "encoder_outputs": self._encoder_output(last_hidden_state=states),
                "attention_mask": self._source_mask(cohort.sources, width),
            }
        return cohort.source_inputs

    def _source_mask(self, sources: Sequence[Any], width: int) -> torch.Tensor:
        return (torch.arange(width, device=self._device) < self._tensor([[len(each)] for each in sources])).long()

    def _tensor(self, rows: Sequence[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._device)
