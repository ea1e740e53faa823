import copy
import inspect
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import torch

from samewise.backends import devices
from samewise.backends.catalog import Arrays
from samewise.backends.selection import Selection
from samewise.backends.transformers.loading import load_model
from samewise.backends.transformers.weights import Weights
from samewise.errors import LoadError, first_line
from samewise.ops import Shape
from samewise.plan import PAGE_TOKENS, Choice, Source, Span, StepPlan

_CACHE_NAMES = ("past_key_values", "cache_params", "state")


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class TransformersRunner:
    """One forward call for each row, unpadded, as the reference makes it. `dtype` rounds the weights, and no more."""

    paged = False
    idle_pages = free_tokens = 0

    def __init__(
        self,
        name: str,
        revision: str | None,
        shape: Shape,
        *,
        dtype: str,
        device: str | None,
        threads: int | None,
        cache_bytes: int | None,
    ) -> None:
        self._device, self._selection = devices.open_device(device or "cpu", threads), Selection()
        self.model = load_model(name, revision, "float32", self._device)
        self._weights, self._is_asleep = Weights(self.model, dtype), False
        self._arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self._rows: dict[int, _Row] = {}
        self._sources: dict[int, Any] = {}
        self._try_out(name, shape)
        self.pages = devices.count_pages(self._device, cache_bytes, shape.layers * 2 * PAGE_TOKENS * shape.head_dim * 4)

    def __str__(self) -> str:
        return f"{type(self.model).__name__} on {self._device}"

    def step(self, plan: StepPlan) -> list[Choice]:
        with torch.no_grad():
            for parent, child in plan.forks:
                self._rows[child] = copy.deepcopy(self._rows[parent])
            for released in plan.released:
                self._rows.pop(released, None)
                self._sources.pop(released, None)
            for source in plan.sources:
                self._encode(source)
            choices: list[Choice] = []
            end, positions = 0, [pick.position for pick in plan.picks]
            for span in plan.spans:
                end += len(span.tokens)
                picks = [
                    pick._replace(position=pick.position - end)
                    for pick in plan.picks[len(choices) : bisect_left(positions, end)]
                ]
                logits = self._forward(span, keep=-picks[0].position if picks else 1)
                choices += self._selection.choose(picks, logits.__getitem__)
            return choices

    def check(self, weights: Arrays) -> None:
        self._weights.catalog.admit(weights, whole=False)

    def update(self, weights: Arrays) -> None:
        self._weights.update(weights, "cpu" if self._is_asleep else self._device)

    def sleep(self, *, discards: bool) -> None:
        self._is_asleep = True
        if discards:
            self._weights.discard()
        self.model.to("cpu")
        devices.return_free_memory()

    def wake(self) -> None:
        self.model.to(self._device)
        self._is_asleep = False

    def _encode(self, source: Source) -> None:
        self._sources[source.id] = self.model.get_encoder()(input_ids=self._tensor(source.tokens))

    def _forward(self, span: Span, keep: int) -> torch.Tensor:
        """The logits of at least the last `keep` tokens. A model that hands back no cache reads the whole row again."""
        row = self._rows.setdefault(span.row, _Row())
        row.tokens += span.tokens
        ids = self._tensor(row.tokens if row.cache is None else span.tokens)
        inputs = (
            {"encoder_outputs": self._sources[span.source.id], "decoder_input_ids": ids}
            if span.source
            else {"input_ids": ids}
        )
        if self._cache_name:
            inputs |= {self._cache_name: row.cache, "use_cache": True}
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = keep
        result = self.model(**inputs, return_dict=True)
        row.cache = result.get(self._cache_name)
        return result.logits[0]

    def _tensor(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self._device)

    def _try_out(self, name: str, shape: Shape) -> None:
        source = Source([0, 1], [], -1) if shape.has_encoder else None
        try:
            self.step(StepPlan(sources=[source] if source else [], spans=[Span([0, 1], 0, [], source, -2)]))
            with torch.no_grad():
                width = self._forward(Span([1], 2, [], source, -2), keep=1).shape[1]
        except Exception as error:
            raise LoadError(
                f"{name} does not run on token ids alone ({first_line(error)}). Use another model."
            ) from error
        if width != shape.vocabulary:
            raise LoadError(
                f"{name} scores {width} tokens, but its vocab_size is {shape.vocabulary}. "
                "Use a model with one vocabulary."
            )
        self.step(StepPlan(released=[-1, -2]))
