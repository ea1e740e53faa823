"""The groups that were submitted together. The engine is shared fairly between calls, whatever their sizes."""

from collections import deque
from collections.abc import Iterable

from samewise.engine.sequence_group import SequenceGroup


class CallQueue:
    """Within a call, groups go by priority and then in order. So only its last running group can be in its prefill."""

    def __init__(self, groups: Iterable[SequenceGroup], step: int) -> None:
        self.waiting = deque(sorted(groups, key=lambda group: group.request.priority))
        self.running: list[SequenceGroup] = []
        self.num_scheduled = 0
        """How many of the running groups, from the first, have a part in the step that is being planned."""
        self.last_turn = step
        """The last step in which it got a share of the budget, or wanted none."""
        self.last_preemption = -1
        self.is_new = True
        """Until its first group is admitted."""

    @property
    def priority(self) -> int:
        return (self.running or self.waiting)[0].request.priority

    @property
    def has_unscheduled(self) -> bool:
        return self.num_scheduled < len(self.running)

    @property
    def demand(self) -> int:
        """About how many tokens it could run now."""
        tokens = len(self.running)
        if self.running and self.running[-1].is_prefilling:
            tokens += self.running[-1].num_tokens
        return tokens + (len(self.waiting) * self.waiting[0].num_tokens if self.waiting else 0)
