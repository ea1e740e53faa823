"""Decides which tokens each step computes, and hands the results back to the groups."""

import logging
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from samewise._native import PAGE_TOKENS, SampleResult
from samewise.backends.runner import Runner, pages_for
from samewise.decoding.speculation import NgramProposer, Proposer
from samewise.engine.kv_cache import KVCacheManager
from samewise.engine.policy import FcfsPolicy
from samewise.engine.sequence_group import EngineOutput, SequenceGroup
from samewise.errors import GenerationError, first_line
from samewise.settings.options import EngineConfig

_log = logging.getLogger("samewise")


@dataclass(slots=True)
class ScheduledGroup:
    """A group's part in one step."""

    group: SequenceGroup
    ranges: list[tuple[int, int, int]]
    """(index, start, end): the sequence with that index runs its tokens from `start` to `end`."""
    is_partial_prefill: bool
    """If so, it stops short of the sequences' ends, and samples no token."""
    encodes_source: bool = False
    draft: list[int] = field(default_factory=list)
    # `fill_plan` counts these. The group's results are the prompt's, the next tokens', and one for each draft token.
    num_prompt_results: int = 0
    num_results: int = 0


class Scheduler:
    """Prefill and decode are one case: a step computes the tokens that a sequence has and its pages lack."""

    def __init__(self, runner: Runner, config: EngineConfig, policy: FcfsPolicy) -> None:
        self._runner, self._config = runner, config
        self.kv_cache = KVCacheManager(runner, caches_prefixes=config.enable_prefix_caching)
        self._proposer: Proposer = NgramProposer()
        self.policy = policy
        self.running: list[SequenceGroup] = []
        self.outputs: deque[tuple[SequenceGroup, EngineOutput]] = deque()
        """For the listeners."""
        self.num_preemptions = self.num_accepted_drafts = 0
        self._token_budget = 0

    @property
    def waiting(self) -> Collection[SequenceGroup]:
        return self.policy.waiting

    def schedule(self) -> list[ScheduledGroup]:
        """Running groups go first, and waiting ones are admitted with what is left of the token budget."""
        self._token_budget = self._config.max_num_batched_tokens
        draft_budget, has_preempted = self._draft_budget(), False
        scheduled = []
        ranked = deque(self.policy.rank(self.running))
        while ranked and self._token_budget > 0:
            if self.kv_cache.can_allocate(ranked[0], length := ranked[0].search.length):
                scheduled.append(self._schedule_group(ranked.popleft(), length))
            else:
                self._preempt(ranked.pop())
                has_preempted = True

        if self.waiting and not has_preempted:
            num_sequences = sum(group.request.params.num_sequences for group in self.running)
            while self.waiting and self._token_budget > 0:
                num_sequences += self.policy.peek().request.params.num_sequences
                if self.running and not self._has_room(self.policy.peek(), num_sequences):  # Any group fits alone.
                    break
                scheduled.append(self._admit(self.policy.pop()))

        # A draft is at most a page long, so it takes at most one new page.
        if draft_budget > 0 and self.kv_cache.pool.available > len(self.running):
            self._add_drafts([each for each in scheduled if not each.is_partial_prefill], draft_budget)
        return scheduled

    def postprocess(self, scheduled: list[ScheduledGroup], results: list[SampleResult]) -> None:
        end = 0
        for each in scheduled:
            start, end = end, end + each.num_results
            try:
                self._postprocess_group(each, results[start:end])
            except Exception as cause:
                self.fail([each.group], as_generation_error(cause))

    def abort(self, groups: Collection[SequenceGroup]) -> None:
        """Groups that have finished are passed over."""
        aborted = set(groups)
        self.policy.remove(aborted)
        for group in aborted.intersection(self.running):
            self._free(group)

    def fail(self, groups: list[SequenceGroup], error: GenerationError) -> None:
        self.abort(groups)
        self.outputs += [(group, EngineOutput([], True, error)) for group in groups]

    def _has_room(self, group: SequenceGroup, num_sequences: int) -> bool:
        """With a page to spare for each sequence that would then run, so that it is not preempted at once."""
        search = group.search
        pages = pages_for(len(group.request.source_ids or ())) + len(search.sequences) * pages_for(search.length)
        return num_sequences <= self._config.max_num_seqs and pages + num_sequences <= self.kv_cache.pool.available

    def _admit(self, group: SequenceGroup) -> ScheduledGroup:
        self.running.append(group)
        to_encode = self.kv_cache.admit(group)
        # A source is never split, and may run over. One token stays, so that its decoder starts in this step too.
        self._token_budget = max(self._token_budget - to_encode, 1)
        self.kv_cache.reuse_prefix(group, 0)
        if group.num_cached_tokens is None:
            group.metrics.first_scheduled_time = time.monotonic()
            source, table = group.source, group.page_tables[0]
            group.num_cached_tokens = source.length - to_encode if source else table.num_computed
        scheduled = self._schedule_group(group, group.search.length)
        scheduled.encodes_source = to_encode > 0
        return scheduled

    def _schedule_group(self, group: SequenceGroup, length: int) -> ScheduledGroup:
        """A prefill runs in chunks. The sequences' last tokens share a step, since a search needs all their results."""
        tables, uncomputed = group.page_tables, 0
        for table in tables:
            uncomputed += length - table.num_computed
        is_decoding = uncomputed <= len(tables)
        # Only a paged runner can go on from the middle of a prompt.
        is_partial = uncomputed > self._token_budget and not is_decoding and self._runner.paged
        ranges = []
        for index, table in enumerate(tables):
            if not table.num_computed:  # After a preemption, it may find what the sequences before it have filled.
                self.kv_cache.reuse_prefix(group, index)
            start = table.num_computed
            end = min(length - 1, start + self._token_budget) if is_partial else length
            if end > start:
                self.kv_cache.allocate(group, index, end)
                ranges.append((index, start, end))
                self._token_budget -= end - start
        return ScheduledGroup(group, ranges, is_partial)

    def _preempt(self, group: SequenceGroup) -> None:
        """It loses its pages and nothing else. Its tokens are prefilled again when it is next admitted."""
        if len(self.running) == 1:
            raise GenerationError("The request does not fit the cache. Raise kv_cache_memory_bytes.")
        self._free(group)
        self.policy.add_preempted(group)
        self.num_preemptions += 1

    def _free(self, group: SequenceGroup) -> None:
        self.running.remove(group)
        self.kv_cache.free(group)

    def _draft_budget(self) -> int:
        """How many more tokens the step can carry for next to nothing, as it waits for memory anyway."""
        spare = self._runner.memory_bound_tokens
        if len(self.running) >= spare or self.waiting or not self._config.enable_speculation:
            return 0
        for group in self.running:
            spare -= len(group.page_tables)
        return min(spare, PAGE_TOKENS, self._token_budget - 1)

    def _add_drafts(self, scheduled: list[ScheduledGroup], budget: int) -> None:
        drafts = self._proposer.propose([each.group.search for each in scheduled], budget)
        for each, draft in zip(scheduled, drafts, strict=True):
            if draft:
                each.draft = draft
                self.kv_cache.allocate_draft(each.group, len(draft))

    def _postprocess_group(self, scheduled: ScheduledGroup, results: list[SampleResult]) -> None:
        group, search, drafts_start = scheduled.group, scheduled.group.search, len(results) - len(scheduled.draft)
        if scheduled.num_prompt_results:
            search.add_prompt_logprobs(results[: scheduled.num_prompt_results])
        if not scheduled.is_partial_prefill:
            self._append_token(group, results[scheduled.num_prompt_results : drafts_start])
        if not scheduled.draft:
            return
        # The result after a draft token counts only if that token is the one that the sampler has just chosen.
        for token, result in zip(scheduled.draft, results[drafts_start:], strict=True):
            if not search.sequences or search.sequences[0].token_ids[-1] != token:
                break
            self.num_accepted_drafts += 1
            self._proposer.on_accepted(search)
            self.kv_cache.mark_computed(group, 0, search.length)
            self._append_token(group, [result])
        self.kv_cache.free_draft(group)

    def _append_token(self, group: SequenceGroup, results: list[SampleResult]) -> None:
        search = group.search
        group.metrics.token_times.append(time.monotonic())
        if (parents := search.advance(results)) is not None:
            self.kv_cache.fork(group, parents)
        if not search.sequences:
            self.outputs.append((group, EngineOutput(search.take_deltas(), finished=True)))
            self._free(group)
        elif group.streams and (deltas := search.take_deltas()):
            self.outputs.append((group, EngineOutput(deltas, finished=False)))


def as_generation_error(cause: Exception) -> GenerationError:
    if isinstance(cause, GenerationError):
        return cause
    if isinstance(cause, MemoryError):
        error = GenerationError("The engine ran out of memory. Lower max_num_batched_tokens or kv_cache_memory_bytes.")
    else:
        _log.debug("The engine failed.", exc_info=cause)
        error = GenerationError(f"The engine failed ({type(cause).__name__}: {first_line(cause)}).")
    error.__cause__ = cause
    return error
