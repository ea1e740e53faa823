"""The order in which groups are served. No output depends on it."""

from collections import deque
from collections.abc import Iterable, Set

from samewise.engine.sequence_group import SequenceGroup


class FcfsPolicy:
    """First come, first served. It holds the groups that wait, and ranks those that run."""

    def __init__(self) -> None:
        self.waiting: deque[SequenceGroup] = deque()

    def rank(self, running: list[SequenceGroup]) -> list[SequenceGroup]:
        """The first is served first, and the last is preempted first. `running` is in the order of admission."""
        return running

    def add(self, groups: Iterable[SequenceGroup]) -> None:
        self.waiting += groups

    def add_preempted(self, group: SequenceGroup) -> None:
        self.waiting.appendleft(group)

    def peek(self) -> SequenceGroup:
        """The group to admit next."""
        return self.waiting[0]

    def pop(self) -> SequenceGroup:
        return self.waiting.popleft()

    def remove(self, groups: Set[SequenceGroup]) -> None:
        self.waiting = deque(group for group in self.waiting if group not in groups)
