"""One step of the engine: schedule, fill the plan, execute it, postprocess. Only the engine's thread calls this."""

from collections import deque
from collections.abc import Collection

from samewise.backends.runner import Runner, StepPlan
from samewise.engine.control import ControlOp, EngineState
from samewise.engine.policy import FcfsPolicy
from samewise.engine.scheduler import ScheduledGroup, Scheduler, as_generation_error
from samewise.engine.sequence_group import SequenceGroup
from samewise.errors import GenerationError
from samewise.settings.options import EngineConfig


class EngineCore:
    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner, config, FcfsPolicy())
        self.kv_cache = self.scheduler.kv_cache
        self.state = EngineState(runner, self.kv_cache)
        self.blocked: deque[ControlOp | SequenceGroup] = deque()
        """A control operation that waits for the groups before it to finish, and everything that came after it."""
        self.num_steps = 0

    @property
    def has_work(self) -> bool:
        return bool(not self._is_idle or self.blocked or self.scheduler.outputs)

    @property
    def _is_idle(self) -> bool:
        """A runner that is not paged holds a finished sequence's memory until a step tells it to release that."""
        return not (self.scheduler.running or self.scheduler.waiting or self.kv_cache.next_plan.released)

    def step(self) -> None:
        if self.blocked:
            self._unblock()
        try:
            scheduled = self.scheduler.schedule()
            plan = fill_plan(scheduled, self.kv_cache.take_plan())
            # Only now, so that the listeners' threads take the GIL while the runner has no need of it.
            self._send_outputs()
            results = self.runner.execute(plan) if scheduled or plan.released else []
        except Exception as cause:
            # A failed step leaves pages half written, so their groups fail and nothing is found again.
            self.kv_cache.take_plan()
            self.kv_cache.reset_prefix_cache()
            # With none running, the fault lies with those that wait, and would come again at every step.
            self._fail([*(self.scheduler.running or self.scheduler.waiting)], as_generation_error(cause))
            return
        self.num_steps += bool(scheduled)
        self.scheduler.postprocess(scheduled, results)

    def add(self, groups: list[SequenceGroup]) -> None:
        if self.blocked:
            self.blocked += groups
        else:
            self._enqueue(groups)

    def add_control(self, op: ControlOp) -> None:
        if not self._is_idle:
            op.refuse_early(self.state)
        if op.future.done():
            return
        if op.abort_message:
            self.fail_all(GenerationError(op.abort_message))
        self.blocked.append(op)

    def abort(self, groups: Collection[SequenceGroup]) -> None:
        aborted = set(groups)
        self.blocked = deque(entry for entry in self.blocked if entry not in aborted)
        self.scheduler.abort(aborted)

    def fail_all(self, error: GenerationError) -> None:
        blocked = [entry for entry in self.blocked if isinstance(entry, SequenceGroup)]
        self.abort(blocked)
        self._fail([*self.scheduler.running, *self.scheduler.waiting, *blocked], error)

    def _unblock(self) -> None:
        while self.blocked:
            entry = self.blocked[0]
            if (
                isinstance(entry, ControlOp)
                and entry.needs_idle_engine
                and not (self._is_idle or entry.future.cancelled())
            ):
                return
            self.blocked.popleft()
            if isinstance(entry, ControlOp):
                self._send_outputs()
                entry.execute(self.state)
            else:
                self._enqueue([entry])

    def _enqueue(self, groups: list[SequenceGroup]) -> None:
        if refusal := self.state.refusal:
            self._fail(groups, GenerationError(refusal))
            return
        for group in groups:
            group.weights_version = self.state.weights_version  # No update overtakes a group that waits or runs.
        self.scheduler.policy.add(groups)

    def _fail(self, groups: list[SequenceGroup], error: GenerationError) -> None:
        self.scheduler.fail(groups, error)
        self._send_outputs()

    def _send_outputs(self) -> None:
        while self.scheduler.outputs:
            group, output = self.scheduler.outputs.popleft()
            group.listener(output)


def fill_plan(scheduled: list[ScheduledGroup], plan: StepPlan) -> StepPlan:
    """Adds the groups' tokens to a plan that has the step's page operations, and asks each search what to sample."""
    decoder, samples, row = plan.decoder, plan.samples, 0
    for each in scheduled:
        group, search, first_sample = each.group, each.group.search, len(samples.rows)
        if each.encodes_source and group.source:
            plan.encoder.add(group.source.id, 0, group.request.source_ids or [], group.source.pages)
        for index, start, end in each.ranges:
            table = group.page_tables[index]
            tokens = search.tokens(index, start, end) + each.draft
            decoder.add(table.sequence_id, start, tokens, table.pages, group.source)
            if search.prompt_logprobs is not None:
                each.num_prompt_results += search.request_prompt_logprobs(samples, start, end, row)
            last_row = row + end - start - 1
            if not each.is_partial_prefill:
                search.request_next_token(samples, index, last_row)
            if each.draft:
                search.request_after_draft(samples, each.draft, last_row)
            row += len(tokens)
        each.num_results = len(samples.rows) - first_sample
    return plan
