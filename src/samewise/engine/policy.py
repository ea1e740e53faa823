"""Which call is served next, and which gives way when there is no room. No output depends on it."""

import bisect
import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count, islice

from samewise.engine.call_queue import CallQueue
from samewise.engine.sequence_group import SequenceGroup

AGING_STEPS = 8
"""Once in this many steps, the call that has been passed over longest goes first, whatever its priority."""
TIME_SLICE_STEPS = 64
"""Once in this many, a call that has had no room for as long takes another's."""
SHORT_QUEUE = 8
"""Up to this many calls without room, a new one takes another's at once. Beyond it, that would only waste prefills."""

Footprint = Callable[[SequenceGroup], float]
_Place = tuple[int, int, int, int, CallQueue]  # A call's rank, a number that breaks ties, and the call.


def _rank(call: CallQueue) -> tuple[int, int, int]:
    """Calls that were passed over come first. Then the smallest do, so that what they leave goes to the larger."""
    return call.priority, call.last_turn, call.demand


class FairPolicy:
    """A step's time grows with the calls that run, and not with those that queue, of which there may be thousands."""

    def __init__(self) -> None:
        self.active: dict[CallQueue, None] = {}
        """The calls that have a running group."""
        self._queued: dict[CallQueue, _Place] = {}  # The others, in the order in which they began to wait.
        self._queue: list[_Place] = []  # The same, in the order in which they are served.
        self._arrivals = count()
        self.step = self._last_time_slice = 0
        self._aged: CallQueue | None = None

    @property
    def num_calls(self) -> int:
        return len(self.active) + len(self._queued)

    def update(self, call: CallQueue) -> None:
        """After its groups have changed."""
        if call.running:
            self.active[call] = None
        else:
            self.active.pop(call, None)
        is_queued = call.waiting and not call.running
        if is_queued and call not in self._queued:
            self._queued[call] = place = (*_rank(call), next(self._arrivals), call)
            bisect.insort(self._queue, place)
        elif not is_queued and call in self._queued:
            del self._queue[bisect.bisect_left(self._queue, self._queued.pop(call))]

    def begin_step(self) -> list[CallQueue]:
        """Calls that have been passed over for long. The first that can run is served before all others.

        One is not enough, since the oldest may be waiting for the next oldest to get on.
        """
        self.step += 1
        for call in self.active:
            call.num_scheduled = 0
        calls = [] if self.step % AGING_STEPS else [*self.active, *islice(self._queued, 1)]
        aged = [call for call in calls if self.step - call.last_turn >= AGING_STEPS]
        aged.sort(key=lambda call: call.last_turn)
        self._aged = aged[0] if aged else None
        return aged

    def turns(self, free_slots: int, can_start: Callable[[CallQueue], bool]) -> Iterator[tuple[CallQueue, int]]:
        """The calls that want more of this step, each with how many of its priority are left to share the budget."""
        queued = filter(can_start, (place[-1] for place in self._queue))
        wanting = list(islice(queued, max(free_slots, 0) + SHORT_QUEUE))
        for call in self.active:
            if call.waiting or call.has_unscheduled:
                wanting.append(call)
            else:
                call.last_turn = self.step
        if len(wanting) == 1:
            yield wanting[0], 1
        elif wanting:
            wanting.sort(key=_rank)
            priorities = [call.priority for call in wanting]
            left = Counter(priorities)
            for call, priority in zip(wanting, priorities, strict=True):
                yield call, left[priority]
                left[priority] -= 1

    def note_admission(self, call: CallQueue) -> None:
        """Before the group starts."""
        call.is_new = False
        if not call.running:
            call.num_scheduled = 0
        if self._is_due_a_time_slice(call):
            self._last_time_slice = self.step

    def victim_for_growth(self, footprint: Footprint) -> SequenceGroup:
        """When a running group needs a page and none is free. It may be that group itself."""

        def expendability(call: CallQueue) -> tuple[bool, int, float]:
            return not call.running[-1].is_recovering, call.priority, sum(map(footprint, call.running))

        return max((call for call in reversed(self.active) if call.has_unscheduled), key=expendability).running[-1]

    def victims_for_admission(self, call: CallQueue, footprint: Footprint) -> Iterator[SequenceGroup]:
        """The groups that may give way to the call's next one, in order: each call's youngest first.

        A group gives way to a better priority, or if its call would still hold at least as much as the other. A call
        with nothing running can also claim room whatever the others hold, if it is new or has waited long.
        """
        priority, is_overdue = call.priority, self._is_due_a_time_slice(call)
        claims = is_overdue or (call.is_new and len(self._queued) <= SHORT_QUEUE)
        rivals = [
            other
            for other in self.active
            if other is not call and (is_overdue or other.priority >= priority)
            if claims or other.priority > priority or len(other.running) > 1
        ]
        if not rivals:
            return
        wanted = sum(map(footprint, [*call.running, call.waiting[0]]))
        # The worst priority, then the largest holder, and then the one that has had its room for longest.
        heap = [
            (
                -other.priority,
                -sum(map(footprint, other.running)),
                other.running[0].admission_step,
                index,
                [*other.running],
            )
            for index, other in enumerate(rivals)
        ]
        heapq.heapify(heap)
        while heap:
            minus_priority, minus_held, since, index, groups = heapq.heappop(heap)
            group = groups.pop()
            rest = -minus_held
            if not group.is_recovering:
                rest -= footprint(group)
                if not (claims or -minus_priority > priority or rest >= wanted):
                    continue
                yield group
            if groups:
                heapq.heappush(heap, (minus_priority, -rest, since, index, groups))

    def _is_due_a_time_slice(self, call: CallQueue) -> bool:
        has_waited = self.step - max(call.last_turn, self._last_time_slice) >= TIME_SLICE_STEPS
        return call is self._aged and has_waited and not call.running
