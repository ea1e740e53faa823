"""Which groups run and which wait: admission to the sequence slots and the pages, and preemption from them."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from weakref import WeakValueDictionary

from samewise.engine.call_queue import CallQueue
from samewise.engine.kv_cache import KVCacheManager
from samewise.engine.policy import SHORT_QUEUE, FairPolicy
from samewise.engine.sequence_group import SequenceGroup
from samewise.errors import GenerationError


class Queues:
    def __init__(self, kv_cache: KVCacheManager, max_num_seqs: int) -> None:
        self._kv_cache, self._max_num_seqs, self.policy = kv_cache, max_num_seqs, FairPolicy()
        self.running: dict[SequenceGroup, CallQueue] = {}
        self.waiting: dict[SequenceGroup, CallQueue] = {}
        self.paused: dict[SequenceGroup, CallQueue] = {}
        """Those that wait for their callers. They run until they are preempted, but get no tokens."""
        self._prefilling: set[SequenceGroup] = set()
        self._keyed_calls: WeakValueDictionary[object, CallQueue] = WeakValueDictionary()
        self._claimant: CallQueue | None = None
        """A call whose victims were already scheduled. They give way when the next step begins."""
        self._num_refused = Counter[bool]()
        """In this step. Calls that run nothing are counted apart, so that those that do cannot shut them out."""
        self._num_sequences = self.num_preemptions = 0

    @property
    def free_slots(self) -> int:
        return self._max_num_seqs - self._num_sequences

    @property
    def is_every_call_paused(self) -> bool:
        """At least in part."""
        return bool(self.paused) and len(set(self.paused.values())) == self.policy.num_calls

    def add(self, groups: list[SequenceGroup]) -> None:
        """They are one call, or the next part of the one that has their key."""
        if not groups:
            return
        if call := self._keyed_calls.get(key := groups[0].call_key):
            call.waiting += groups
        else:
            call = CallQueue(groups, self.policy.step)
            if key is not None:
                self._keyed_calls[key] = call
        self.policy.update(call)
        self.waiting |= dict.fromkeys(groups, call)

    def remove(self, groups: Iterable[SequenceGroup]) -> None:
        """Groups that have finished are passed over."""
        calls, shortened = set(), set()
        for group in groups:
            self.paused.pop(group, None)
            if group in self.running:
                calls.add(self._free(group))
            elif group in self.waiting:
                shortened.add(self.waiting.pop(group))
        for call in shortened:
            left = [group for group in call.waiting if group in self.waiting]
            call.waiting.clear()
            call.waiting += left
        for call in calls | shortened:
            self.policy.update(call)

    def begin_step(self) -> list[CallQueue]:
        self._num_refused.clear()
        return self.policy.begin_step()

    def settle_claim(self) -> CallQueue | None:
        """Makes room for a call that could not have it in the last step. It must be served before another takes it."""
        claimant, self._claimant = self._claimant, None
        return claimant if claimant and claimant.waiting and self._make_room(claimant) else None

    def admit(self, call: CallQueue) -> bool:
        """Starts the call's next group, if there is room or the policy makes some."""
        group = call.waiting[0]
        if not self._make_room(call):
            return False
        self.policy.note_admission(call)
        call.running.append(call.waiting.popleft())
        self.running[group] = self.waiting.pop(group)
        self.policy.update(call)
        self._num_sequences += group.request.params.num_sequences
        group.admission_step = self.policy.step
        self.set_prefilling(group, True)
        self._kv_cache.admit(group)
        if group.num_cached_tokens is None:
            group.metrics.first_scheduled_time = time.monotonic()
            group.num_cached_tokens = group.num_encoded if group.source else group.page_tables[0].num_computed
        return True

    def make_room_to_grow(self, group: SequenceGroup) -> bool:
        """For a running group's next tokens. False if it has had to give way itself."""
        while not self._kv_cache.can_allocate(group, group.search.length):
            if len(self.running) == 1:
                raise GenerationError("The request does not fit the cache. Raise kv_cache_memory_bytes.")
            self._preempt(victim := self.policy.victim_for_growth(self._footprint))
            if victim is group:
                return False
        return True

    def set_prefilling(self, group: SequenceGroup, is_prefilling: bool) -> None:
        group.is_prefilling = is_prefilling
        (self._prefilling.add if is_prefilling else self._prefilling.discard)(group)

    def is_encoding_like(self, length: int) -> bool:
        """Whether a source within the same power of two is half encoded.

        Each such source holds a workspace. One for each size bounds their memory, and lets short ones pass long ones.
        """
        lengths = (group.source_length for group in self._prefilling if group.source_encoding)
        return any(other.bit_length() == length.bit_length() for other in lengths)

    def _make_room(self, call: CallQueue) -> bool:
        """For its next group."""
        # A call that has just given way must not take the room back. Behind a long queue, asking is a waste of time.
        if call.last_preemption == self.policy.step or self._num_refused[not call.running] >= SHORT_QUEUE:
            return False
        if (victims := self._victims_for(call, call.waiting[0])) is None:
            self._num_refused[not call.running] += 1
            return False
        if any(map(self._is_scheduled, victims)):
            self._claimant = self._claimant or call
            return False
        for victim in victims:
            self._preempt(victim)
        return True

    def _victims_for(self, call: CallQueue, group: SequenceGroup) -> Collection[SequenceGroup] | None:
        """The groups whose preemption makes room for this one. None if those that may give way are not enough."""
        sequences = self._num_sequences + group.request.params.num_sequences
        # Others' prefills have yet to take some of their pages.
        pages = self._kv_cache.pool.available - sum(map(self._pages_to_come, [*self._prefilling, group]))
        spare = self._kv_cache.needs.per_block
        victims, count_freed = list[SequenceGroup](), self._kv_cache.freed_page_counter()
        candidates = self.policy.victims_for_admission(call, self._footprint)
        # With a page to spare for each sequence, so that it is not preempted at once. Any group fits alone.
        while (sequences > self._max_num_seqs or pages < sequences * spare) and len(victims) < len(self.running):
            if (victim := next(candidates, None)) is None:
                return None
            victims.append(victim)
            sequences -= victim.request.params.num_sequences
            pages += count_freed(victim) + (self._pages_to_come(victim) if victim.is_prefilling else 0)
        return victims

    def _footprint(self, group: SequenceGroup) -> float:
        """Its share of the sequence slots or of the pages, whichever is larger."""
        needs, search = self._kv_cache.needs, group.search
        pages = needs.of_source(group.source_length) + len(search.sequences) * needs.of_sequence(search.length)
        return max(group.request.params.num_sequences / self._max_num_seqs, pages / self._kv_cache.pool.size)

    def _is_scheduled(self, group: SequenceGroup) -> bool:
        call = self.running[group]
        return call.running.index(group) < call.num_scheduled

    def _preempt(self, group: SequenceGroup) -> None:
        """It loses its pages and nothing else. Its tokens are prefilled again when it is next admitted."""
        self.waiting[group] = call = self._free(group)
        call.waiting.appendleft(group)
        call.last_preemption, group.was_preempted = self.policy.step, True
        self.policy.update(call)
        self.num_preemptions += 1

    def _free(self, group: SequenceGroup) -> CallQueue:
        call = self.running.pop(group)
        call.running.remove(group)
        self._num_sequences -= group.request.params.num_sequences
        self.set_prefilling(group, False)
        self._kv_cache.free(group)
        return call

    def _pages_to_come(self, group: SequenceGroup) -> int:
        """What it needs to finish its prefill, if it shares nothing, and the states of the sequences to come."""
        needs, search = self._kv_cache.needs, group.search
        computed = [table.num_computed for table in group.page_tables] or [0] * len(search.sequences)
        pages = sum(needs.to_grow(count, search.length) for count in computed)
        pages += 2 * needs.per_state * (group.request.params.num_sequences - len(computed))
        return pages + (0 if group.source else needs.of_source(group.source_length))
