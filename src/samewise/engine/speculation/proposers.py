"""Models that propose tokens. Each samples with the request's own rules and noise, so it aims at the very same draw."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from samewise._native import PAGE_TOKENS, SampleResult
from samewise.backends.runner import DraftModel, Runner, StepPlan
from samewise.decoding.speculation import Draft, Proposal
from samewise.engine.kv_cache import KVCacheManager
from samewise.engine.sequence_group import SequenceGroup

# The lead of a model's choice over its second, in logits, at which the next grade of confidence begins.
_MARGINS = (0.25, 0.5, 1.0, 2.0, 4.0)
# How many tokens of a prompt or a source a draft model reads in one step.
_CATCH_UP_TOKENS = 256
# It reads a prompt only if that is at most so many times as long as the output may be.
_MOST_READ_PER_WRITTEN = 100


@dataclass(slots=True, eq=False)
class DraftingGroup:
    group: SequenceGroup
    draft: Draft
    num_run: int = 0
    """The position up to which the drafting model has run in this step, or 0."""


class ModelProposer(Protocol):
    def prepare(self, groups: Sequence[SequenceGroup]) -> list[SequenceGroup]:
        """Does a step's share of whatever it needs first, and returns the groups that it can draft for now."""
        ...

    def propose(self, drafting: Sequence[DraftingGroup]) -> list[Proposal | None]:
        """One pass of the model, for the token after each draft."""
        ...


class SelfDraftProposer:
    """The runner's 4-bit copy of the model. It reads the model's own pages, and so needs no prefill.

    It also writes to them, but only at positions that the step then computes again.
    """

    def __init__(self, runner: Runner, kv_cache: KVCacheManager) -> None:
        self._runner, self._kv_cache = runner, kv_cache

    def prepare(self, groups: Sequence[SequenceGroup]) -> list[SequenceGroup]:
        # A page that is yet to be copied may be free already, and so be given to a draft.
        if not (self_draft := self._runner.self_draft) or self._kv_cache.next_plan.copy_from:
            return []
        return list(groups) if self_draft.prepare() else []

    def propose(self, drafting: Sequence[DraftingGroup]) -> list[Proposal | None]:
        assert self._runner.self_draft
        plan = StepPlan()
        for each in drafting:
            self._kv_cache.allocate_draft(each.group, len(each.draft.tokens))
            _add_span(plan, each, each.group, each.num_run or each.group.search.length - 1)
        return list(map(_as_proposal, self._runner.self_draft.execute(plan)))


class DraftModelProposer:
    """A smaller model, with a cache of its own. It reads a group's tokens only once it is to draft for it."""

    def __init__(self, model: DraftModel, kv_cache: KVCacheManager) -> None:
        self._model, self._kv_cache = model, kv_cache

    def prepare(self, groups: Sequence[SequenceGroup]) -> list[SequenceGroup]:
        ready, has_read, promised = [], False, 0
        for group in groups:
            pages = self._pages_to_draft(group)
            if promised + pages > self._kv_cache.pool.available or not self._can_draft_for(group):
                continue
            promised += pages
            twin = group.twin or self._admit(group)
            self._kv_cache.free_draft(twin)
            if not (has_read or self._has_caught_up(twin)):
                self._catch_up(twin)
                has_read = True
            if self._has_caught_up(twin):
                ready.append(group)
        return ready

    def propose(self, drafting: Sequence[DraftingGroup]) -> list[Proposal | None]:
        plan = StepPlan()
        for each in drafting:
            twin = each.group.twin
            assert twin
            start = each.num_run or twin.page_tables[0].num_computed
            self._kv_cache.allocate(twin, 0, twin.search.length)
            self._kv_cache.allocate_draft(twin, len(each.draft.tokens))
            _add_span(plan, each, twin, start)
        masks = plan.samples.masks
        masks[:] = [mask and mask.ljust(self._model.vocab_size // 8 + 1, b"\0") for mask in masks]
        return list(map(_as_proposal, self._execute(plan)))

    def _pages_to_draft(self, group: SequenceGroup) -> int:
        """To catch up, and for the longest draft."""
        needs, twin, end = self._kv_cache.needs, group.twin, group.search.length + PAGE_TOKENS
        pages = needs.to_grow(twin.page_tables[0].num_computed if twin else 0, end) + PAGE_TOKENS * needs.per_state
        return pages + (0 if twin else needs.of_source(group.source_length))

    def _can_draft_for(self, group: SequenceGroup) -> bool:
        search, twin = group.search, group.twin
        return (
            max(search.length + PAGE_TOKENS, len(search.request.source_ids or ())) <= self._model.max_positions
            and (twin is not None or group.num_tokens <= _MOST_READ_PER_WRITTEN * search.max_draft_tokens())
            and self._knows_tokens_of(group)
        )

    def _knows_tokens_of(self, group: SequenceGroup) -> bool:
        """The model may have added tokens that the draft model has no embedding for."""
        search, twin = group.search, group.twin
        unread = search.tokens(0, twin.page_tables[0].num_computed if twin else 0, search.length)
        source = () if twin else search.request.source_ids or ()
        return all(token < self._model.vocab_size for token in (*source, *unread))

    def _admit(self, group: SequenceGroup) -> SequenceGroup:
        twin = group.make_twin()
        self._kv_cache.admit(twin)
        return twin

    def _has_caught_up(self, twin: SequenceGroup) -> bool:
        """The last few tokens go with its next pass."""
        behind = twin.search.length - twin.page_tables[0].num_computed
        return twin.num_encoded == twin.source_length and behind <= PAGE_TOKENS

    def _catch_up(self, twin: SequenceGroup) -> None:
        plan, search, table = StepPlan(), twin.search, twin.page_tables[0]
        if (source := search.request.source) and twin.source and twin.num_encoded < twin.source_length:
            encoding = twin.source_encoding or self._model.runner.begin_source(source, twin.source.pages, None)
            assert encoding
            twin.source_encoding, twin.num_encoded = (
                encoding,
                min(twin.num_encoded + _CATCH_UP_TOKENS, twin.source_length),
            )
            plan.source_chunks.append((encoding, twin.num_encoded))
            if twin.num_encoded == twin.source_length:
                twin.source_encoding = None
                self._kv_cache.cache_source(twin)
        else:
            start = table.num_computed
            end = min(start + min(_CATCH_UP_TOKENS, self._kv_cache.needs.longest_span), search.length - 1)
            self._kv_cache.allocate(twin, 0, end)
            twin.add_span(plan.decoder, 0, start, search.tokens(0, start, end))
        self._execute(plan)

    def _execute(self, plan: StepPlan) -> list[SampleResult]:
        self._kv_cache.take_plan()  # No sequence here forks, so it holds no copies.
        return self._model.runner.execute(plan)


def _add_span(plan: StepPlan, drafting: DraftingGroup, cached: SequenceGroup, start: int) -> None:
    """From that position to the draft's end, on the pages of `cached`."""
    search, draft = cached.search, drafting.draft
    length = search.length
    tokens = search.tokens(0, start, length) + draft.tokens[max(start - length, 0) :]
    cached.add_span(plan.decoder, 0, start, tokens)
    plan.samples.add(len(plan.decoder.tokens.values) - 1, search.draft_params, draft.output(), mask=draft.masks[-1])
    drafting.num_run = start + len(tokens)


def _as_proposal(result: SampleResult) -> Proposal | None:
    if not (candidates := result.candidates):
        return None
    margin = candidates[0].sort_key - candidates[1].sort_key if len(candidates) > 1 else _MARGINS[-1]
    return Proposal(candidates[0].token, bisect(_MARGINS, margin))
