"""Runs a step's sequences on one of transformers' models, in as few forward calls as suit their lengths."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import torch

from samewise.backends.runner import Spans, StepPlan
from samewise.backends.transformers import caches
from samewise.backends.transformers.cohort import Batching, Cohort, alike
from samewise.backends.transformers.forward import ModelCaller

_MOST_READ_AT_ONCE = 2048  # Tokens of prompts or sources in a call. It bounds the memory of their logits.


class _Running(NamedTuple):
    cohort: Cohort
    spans: list[int]
    """Of its rows."""


class HeldSequences:
    def __init__(self, caller: ModelCaller, batching: Batching) -> None:
        self._caller, self.batching = caller, batching
        self._places: dict[int, tuple[Cohort, int]] = {}
        """Each sequence's cohort and row. A fork has its parent's until it runs."""
        self._sources: dict[int, torch.Tensor] = {}

    @property
    def has_rare_cache(self) -> bool:
        return any(
            cohort.cache is not None and not caches.can_join(cohort.cache) for cohort, _ in self._places.values()
        )

    def run(self, plan: StepPlan) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Yields the indices of some of the decoder's spans, and for each, logits that end with its last token's."""
        for parent, child in plan.forks:
            self._places[child] = self._places[parent]
        for released in plan.released:
            self._places.pop(released, None)
            self._sources.pop(released, None)
        self._encode(plan.encoder)
        spans = plan.decoder
        for cohort, indices in [*self._continuing(spans), *self._starting(spans)]:
            keep = max(_rows_wanted(plan, index) for index in indices)
            logits = self._caller.decode(cohort, [spans.tokens[index] for index in indices], keep)
            for row, index in enumerate(indices):
                self._places[spans.sequence_ids[index]] = cohort, row
            yield indices, logits

    def _encode(self, spans: Spans) -> None:
        for indices in self._alike(spans, range(len(spans)), Batching.PADDED if self.batching else Batching.NONE):
            states = self._caller.encode([spans.tokens[index] for index in indices], spans.loras[indices[0]])
            self._sources.update(zip((spans.sequence_ids[index] for index in indices), states, strict=True))

    def _starting(self, spans: Spans) -> Iterator[_Running]:
        for indices in self._alike(spans, (i for i, start in enumerate(spans.starts) if not start), self.batching):
            sources = [self._sources[spans.source_ids[index]] for index in indices if spans.source_ids]
            yield _Running(Cohort([[] for _ in indices], sources, spans.loras[indices[0]]), indices)

    def _continuing(self, spans: Spans) -> Iterator[_Running]:
        def lengths_of(each: _Running) -> list[int]:
            return list(map(len, each.cohort.tokens))

        def joins_with(each: _Running) -> Hashable:
            return each.cohort.lora if each.cohort.cache is None or caches.can_join(each.cohort.cache) else each.cohort

        by_key = defaultdict[Hashable, list[_Running]](list)
        for each in self._selected(spans):
            by_key[joins_with(each)].append(each)
        for joinable in by_key.values():
            for run in alike(joinable, lengths_of, self.batching, math.inf):
                yield _Running(Cohort.joined([each.cohort for each in run]), [i for each in run for i in each.spans])

    def _selected(self, spans: Spans) -> Iterator[_Running]:
        """From each cohort, the rows that run now."""
        places = {i: self._places.pop(spans.sequence_ids[i]) for i, start in enumerate(spans.starts) if start}
        resting = {cohort for cohort, _ in self._places.values()}
        for indices in _grouped(places, lambda index: places[index][0]):
            cohort = places[indices[0]][0]
            parts = [indices] if self.batching else [[index] for index in indices]
            for part in parts:
                is_still_needed = cohort in resting or part is not parts[-1]
                yield _Running(cohort.select([places[i][1] for i in part], is_still_needed=is_still_needed), part)

    def _alike(self, spans: Spans, indices: Iterable[int], batching: Batching) -> Iterator[list[int]]:
        for of_one_lora in _grouped(indices, spans.loras.__getitem__):
            yield from alike(of_one_lora, lambda index: [len(spans.tokens[index])], batching, _MOST_READ_AT_ONCE)


def requests_of(plan: StepPlan, index: int) -> range:
    """The sample requests that read that span's logits."""
    return range(*(bisect_left(plan.samples.rows, row) for row in plan.decoder.tokens.offsets[index : index + 2]))


def _rows_wanted(plan: StepPlan, index: int) -> int:
    requests = requests_of(plan, index)
    return plan.decoder.tokens.offsets[index + 1] - plan.samples.rows[requests[0]] if requests else 1


def _grouped(indices: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[key(index)].append(index)
    return list(groups.values())
