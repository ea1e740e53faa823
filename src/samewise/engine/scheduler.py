"""Decides which tokens each step computes."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from samewise._native import PAGE_TOKENS
from samewise.backends.runner import Runner, pages_for
from samewise.decoding.search import Search
from samewise.decoding.speculation import Draft
from samewise.engine.budget import UNBOUNDED, Pacer, StepBudget
from samewise.engine.call_queue import CallQueue
from samewise.engine.faults import as_generation_error
from samewise.engine.kv_cache import KVCacheManager
from samewise.engine.queues import Queues
from samewise.engine.sequence_group import EngineOutput, SequenceGroup
from samewise.engine.speculation.speculator import Speculator
from samewise.errors import GenerationError
from samewise.settings.options import SHARED_STEP_SECONDS, EngineConfig
from samewise.settings.speculative import read_speculative

# A call that is served out of turn gets one in so many parts of the budget, and one part of the tokens stays for turns.
_PARTS = 4


@dataclass(slots=True)
class ScheduledGroup:
    """A group's part in one step."""

    group: SequenceGroup
    spans: list[tuple[int, int, list[int]]]
    """(index, start, tokens): the sequence with that index runs these tokens, from that position."""
    is_partial_prefill: bool
    """If so, it stops short of the sequences' ends, and samples no token."""
    encodes_source: bool = False
    """Whole, or with the group's `source_encoding` up to its `num_encoded`."""
    draft: Draft | None = None
    # `fill_plan` sets these. The group's results are the prompt's, the next tokens', and one for each draft token.
    num_prompt_results: int = 0
    num_results: int = 0
    fault: Exception | None = None


class Scheduler:
    """Prefill and decode are one case: a step computes the tokens that a sequence has and its pages lack."""

    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self._runner, self._config = runner, config
        self.kv_cache = KVCacheManager(runner, config)
        self.queues = Queues(self.kv_cache, config.max_num_seqs)
        self.running, self.waiting = self.queues.running, self.queues.waiting
        self.speculator = Speculator(runner, self.kv_cache, read_speculative(config.speculative_config)[0])
        self.pacer = Pacer()
        self.budget = self._new_budget()
        self._scheduled: list[ScheduledGroup] = []
        self.sitting_out: set[SequenceGroup] = set()
        """Running groups that get no tokens until the step in flight has ended."""
        self.outputs: deque[tuple[SequenceGroup, EngineOutput]] = deque()
        """For the listeners."""

    @property
    def num_preemptions(self) -> int:
        return self.queues.num_preemptions

    def schedule(self) -> list[ScheduledGroup]:
        """Every call that is decoding gets its oldest group's next tokens. Then the calls share the step's budget."""
        self.budget = budget = self._new_budget()
        policy = self.queues.policy
        for call in self.queues.begin_step():
            if self._serve_out_of_turn(call):
                break
        if claimant := self.queues.settle_claim():
            self._serve_out_of_turn(claimant)
        self._schedule_oldest_groups()
        for call, num_sharers in policy.turns(self.queues.free_slots, self._can_start):
            if budget.is_spent:
                break
            budget.begin_turn(num_sharers)
            while self._schedule_next(call):
                call.last_turn = policy.step
                if budget.turn_is_over:
                    break
        scheduled, self._scheduled = self._scheduled, []
        if self._has_room_for_drafts():
            self._add_drafts(scheduled)
        return scheduled

    def start_search(self, group: SequenceGroup, search: Search) -> None:
        """The group's next, when the last has ended. It keeps its place and its source."""
        self.speculator.forget(group)
        group.search = search
        if group in self.running:
            self.kv_cache.start_sequences(group)
            self.queues.set_prefilling(group, True)

    def fail(self, groups: Collection[SequenceGroup], error: GenerationError) -> None:
        self.outputs += [(group, EngineOutput([], True, error)) for group in groups]
        self.queues.remove(groups)

    def _new_budget(self) -> StepBudget:
        """A lone call holds up no one, so its steps are as large as the tokens allow."""
        seconds = self._config.max_step_seconds or (SHARED_STEP_SECONDS if self.queues.policy.num_calls > 1 else None)
        work = self.pacer.work_in(seconds) if seconds else UNBOUNDED
        return StepBudget(self._runner.costs, self._config.max_num_batched_tokens, work)

    def _serve_out_of_turn(self, call: CallQueue) -> bool:
        self.budget.begin_turn(_PARTS)
        if is_served := self._schedule_next(call):
            call.last_turn = self.queues.policy.step
        return is_served

    def _schedule_oldest_groups(self) -> None:
        budget, work_before = self.budget, self.budget.work_done
        for call in list(self.queues.policy.active):
            if budget.tokens - 1 < self._config.max_num_batched_tokens / _PARTS:
                break
            if call.running and not call.num_scheduled and not call.running[0].is_prefilling:
                self._schedule_next(call)
        budget.exempt(budget.work_done - work_before)

    def _can_start(self, call: CallQueue) -> bool:
        """Not while its next group waits for its caller, or for the encoding of another's source."""
        if (group := call.waiting[0]) in self.queues.paused:
            return False
        length = group.source_length
        return not (self.budget.is_long_source(length) and self.queues.is_encoding_like(length))

    def _schedule_next(self, call: CallQueue) -> bool:
        """Gives the call's next group a part in the step, if it can have one. A fault fails that group alone."""
        paused, out = self.queues.paused, self.sitting_out
        while (paused or out) and call.has_unscheduled and self._is_held(call.running[call.num_scheduled]):
            call.num_scheduled += 1
        is_running = call.has_unscheduled
        is_prefilling = call.running and call.running[-1].is_prefilling
        if self.budget.tokens <= 0 or not (is_running or (call.waiting and not is_prefilling)):
            return False
        group = call.running[call.num_scheduled] if is_running else call.waiting[0]
        num_cached = len(self.kv_cache.newly_cached)
        try:
            scheduled = self._continue(group) if is_running else self._admit(call, group)
        except Exception as cause:
            self.kv_cache.uncache_since(num_cached)  # Nothing will fill those pages now.
            self.fail([group], as_generation_error(cause))
            return False
        if scheduled:
            self._scheduled.append(scheduled)
            call.num_scheduled += 1
            if scheduled.is_partial_prefill or group.is_prefilling:
                self.queues.set_prefilling(group, scheduled.is_partial_prefill)
        return scheduled is not None

    def _is_held(self, group: SequenceGroup) -> bool:
        return group in self.queues.paused or group in self.sitting_out

    def _continue(self, group: SequenceGroup) -> ScheduledGroup | None:
        if group.source_encoding:
            return self._schedule_source_chunk(group)
        length = group.search.length
        if self.kv_cache.is_long(length) and not group.page_tables[0].is_long:
            self.kv_cache.free(group)  # All its keys change with the frequencies.
            self.kv_cache.admit(group)
            self.queues.set_prefilling(group, True)
        if not (self.kv_cache.can_allocate(group, length) or self.queues.make_room_to_grow(group)):
            return None
        return self._schedule_prefill(group, length) if group.is_prefilling else self._schedule_decode(group, length)

    def _admit(self, call: CallQueue, group: SequenceGroup) -> ScheduledGroup | None:
        source, length = group.request.source, group.source_length
        if not (self._can_start(call) and self.queues.admit(call)):
            return None
        if source and group.source and group.num_encoded < length:
            is_long = self.budget.is_long_source(length)
            if is_long and (encoding := self._runner.begin_source(source, group.source.pages, group.lora)):
                group.source_encoding = encoding
                return self._schedule_source_chunk(group)
            self.budget.spend_on_source(length, length)
            self.kv_cache.cache_source(group)
        scheduled = self._schedule_prefill(group, group.search.length)
        scheduled.encodes_source = group.num_encoded < length
        return scheduled

    def _schedule_source_chunk(self, group: SequenceGroup) -> ScheduledGroup:
        length = group.source_length
        tokens = min(self.budget.source_tokens(length), length - group.num_encoded)
        self.budget.spend_on_source(tokens, length)
        group.num_encoded += tokens
        return ScheduledGroup(group, [], is_partial_prefill=True, encodes_source=True)

    def _schedule_decode(self, group: SequenceGroup, length: int) -> ScheduledGroup:
        """The sequences' last tokens share a step, since a search needs all their results."""
        spans = []
        for index in range(len(group.page_tables)):
            spans.append((index, length - 1, group.search.tokens(index, length - 1, length)))
            self.kv_cache.allocate(group, index, length)
        self.budget.spend_on_decode(len(spans), length + group.source_length)
        return ScheduledGroup(group, spans, False)

    def _schedule_prefill(self, group: SequenceGroup, length: int) -> ScheduledGroup:
        """In chunks. After a preemption a group has several sequences to prefill, and does so one by one."""
        tables, budget, with_logits = group.page_tables, self.budget, group.search.prompt_logprobs is not None
        self.kv_cache.reuse_prefix(group, 0)  # Another call may have got further with the same prompt.
        if (uncomputed := sum(length - table.num_computed for table in tables)) <= len(tables):
            return self._schedule_decode(group, length)
        start = min(table.num_computed for table in tables)
        share = budget.prefill_tokens(start + group.source_length, with_logits=with_logits)
        # A chunk ends with a page where it can, since only whole pages are shared.
        allowed = min(pages_for(start + share) * PAGE_TOKENS - start, budget.tokens)
        if stop := self.kv_cache.next_snapshot(group):
            allowed = min(allowed, stop - tables[0].num_computed)
        # Only a paged runner can go on from the middle of a prompt.
        is_partial = uncomputed > allowed and self._runner.paged
        spans = []
        for index, table in enumerate(tables):
            self.kv_cache.reuse_prefix(group, index)
            start = table.num_computed
            end = min(length - 1, start + allowed) if is_partial else length
            if end > start:
                spans.append((index, start, group.search.tokens(index, start, end)))
                self.kv_cache.allocate(group, index, end)
                budget.spend_on_prefill(end - start, start + group.source_length, with_logits=with_logits)
                allowed -= end - start
        return ScheduledGroup(group, spans, is_partial)

    def _has_room_for_drafts(self) -> bool:
        """Only a step of a few tokens waits for memory. A draft is at most a page long, so it takes one new page."""
        rows = self._config.max_num_batched_tokens - self.budget.tokens
        return (
            rows < self.speculator.policy.step_cost.max_rows
            and self._config.enable_speculation
            and not self.waiting
            and self.kv_cache.pool.available >= len(self.running) * self.kv_cache.needs.per_block
        )

    def _add_drafts(self, scheduled: list[ScheduledGroup]) -> None:
        """Only where every group decodes: the others' tokens would blur what the policy measures."""
        if not scheduled or any(each.is_partial_prefill or each.encodes_source for each in scheduled):
            return
        rows = sum(len(each.spans) for each in scheduled)
        if rows == sum(len(tokens) for each in scheduled for _, _, tokens in each.spans):
            cache, spare_tokens = self.kv_cache, self.budget.tokens
            if cache.needs.per_state:  # Each draft token leaves a state of its own.
                spare_pages = cache.pool.available - len(self.running) * cache.needs.per_block
                spare_tokens = min(spare_tokens, spare_pages // cache.needs.per_state)
            groups = [each.group for each in scheduled if not self._nears_rope_switch(each.group)]
            drafts = self.speculator.propose(groups, rows, spare_tokens)
            for each in scheduled:
                each.draft = drafts.get(each.group)

    def _nears_rope_switch(self, group: SequenceGroup) -> bool:
        return self.kv_cache.is_long(group.search.length + PAGE_TOKENS) != group.page_tables[0].is_long
