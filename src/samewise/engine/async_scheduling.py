"""Plans each step while the device runs the last, with placeholders for the tokens that it has yet to choose.

A sequence that turns out to have ended has then run one token too many, whose result is dropped. Its pages may go to
another at once, since the device runs the steps in order.
"""

from dataclasses import dataclass

from samewise._native import SampleResult
from samewise.backends.runner import AsyncRunner, StepPlan, SubmittedStep, placeholder
from samewise.decoding.sequence import Sequence
from samewise.engine.scheduler import ScheduledGroup
from samewise.engine.sequence_group import SequenceGroup
from samewise.engine.step import Stepper, postprocess


@dataclass(slots=True)
class GroupInFlight:
    scheduled: ScheduledGroup
    first_result: int
    sequences: list[Sequence]
    """Those that it had when the step was planned."""
    ran_placeholders: bool

    @property
    def results(self) -> list[int]:
        """The indices of its results in the step, without those of sequences that have ended since."""
        indices = range(self.first_result, self.first_result + self.scheduled.num_results)
        if not self.ran_placeholders:
            return list(indices)
        left = self.scheduled.group.search.sequences
        return [index for index, sequence in zip(indices, self.sequences, strict=False) if sequence in left]


@dataclass(slots=True)
class StepInFlight:
    groups: list[GroupInFlight]
    submitted: SubmittedStep

    @property
    def can_be_followed(self) -> bool:
        """Beams, grammars and callbacks need the results. If they sat steps out, they would run at half the speed."""
        choosing = (each.scheduled.group for each in self.groups if not each.scheduled.is_partial_prefill)
        return self.submitted.has_tokens_on_device and all(group.search.takes_placeholders for group in choosing)


class AsyncStepper(Stepper):
    in_flight: StepInFlight | None
    _ahead: frozenset[SequenceGroup] = frozenset()
    """Those that had placeholders when the last plan was made."""

    def plan(self) -> tuple[list[ScheduledGroup], StepPlan]:
        ahead = []
        for each in filter(self._is_wanted, self.in_flight.groups if self.in_flight else ()):
            group = each.scheduled.group
            if each.scheduled.fault or group.source_encoding or not self._can_go_on(each):
                self._scheduler.sitting_out.add(group)
            elif not each.scheduled.is_partial_prefill:
                ahead.append(group)
                _add_placeholders(group, each.results[each.scheduled.num_prompt_results :])
        try:
            return super().plan()
        finally:
            self._scheduler.sitting_out.clear()
            self._ahead = frozenset(ahead)
            for group in ahead:
                _remove_placeholders(group)

    def run(self, scheduled: list[ScheduledGroup], plan: StepPlan) -> None:
        last, step = self.in_flight, self._submit(scheduled, plan) if scheduled else None
        self.in_flight, self._ahead = step, frozenset()
        if last:
            self._collect(last)
        if not step:
            return
        # The tokens are known now, so the pages that they fill can be hashed.
        for each in step.groups:
            if each.ran_placeholders and self._is_wanted(each):
                group = each.scheduled.group
                for index in range(len(group.page_tables)):
                    self._scheduler.kv_cache.mark_computed(group, index, group.search.length)
        if not step.can_be_followed:
            self.in_flight = None
            self._collect(step)

    def _submit(self, scheduled: list[ScheduledGroup], plan: StepPlan) -> StepInFlight:
        assert isinstance(self._runner, AsyncRunner)
        groups, first = [], 0
        for each in scheduled:
            groups.append(GroupInFlight(each, first, each.group.search.sequences.copy(), each.group in self._ahead))
            first += each.num_results
        return StepInFlight(groups, self._runner.submit(plan))

    def _collect(self, step: StepInFlight) -> None:
        results: list[SampleResult] = step.submitted.collect()
        wanted = [(each.scheduled, each.results) for each in step.groups if self._is_wanted(each)]
        for scheduled, indices in wanted:
            scheduled.num_results = len(indices)
        kept = [results[index] for _, indices in wanted for index in indices]
        postprocess(self._scheduler, [scheduled for scheduled, _ in wanted], kept)

    def _is_wanted(self, each: GroupInFlight) -> bool:
        """Not if its search has ended or been aborted since the step was planned."""
        group, scheduler = each.scheduled.group, self._scheduler
        is_queued = group in scheduler.running or group in scheduler.waiting
        return is_queued and any(sequence in each.sequences for sequence in group.search.sequences)

    def _can_go_on(self, each: GroupInFlight) -> bool:
        """Not if the tokens in flight are its last, if it branches at them, or if they take it past rope's switch."""
        group = each.scheduled.group
        if each.scheduled.is_partial_prefill:
            return True
        sequences, num_tokens = group.search.sequences, len(each.results) - each.scheduled.num_prompt_results
        return (
            num_tokens == len(sequences)
            and len(sequences[0].token_ids) + 1 < group.search.request.max_tokens
            and self._scheduler.kv_cache.is_long(group.search.length + 1) == group.page_tables[0].is_long
        )


def _add_placeholders(group: SequenceGroup, results: list[int]) -> None:
    group.has_placeholders = True
    for sequence, index in zip(group.search.sequences, results, strict=True):
        sequence.token_ids.append(placeholder(index))


def _remove_placeholders(group: SequenceGroup) -> None:
    group.has_placeholders = False
    for sequence in group.search.sequences:
        sequence.token_ids.pop()
