"""One step of the engine: schedule, fill the plan, execute it, postprocess. Only the engine's thread calls this."""

import time
from collections import deque
from collections.abc import Collection

from samewise.backends.runner import AsyncRunner, Runner
from samewise.decoding.searches import ExternalSearch
from samewise.engine.async_scheduling import AsyncStepper
from samewise.engine.control import ControlOp, EngineState
from samewise.engine.faults import as_generation_error
from samewise.engine.scheduler import Scheduler
from samewise.engine.sequence_group import NextTokens, SequenceGroup
from samewise.engine.step import Stepper
from samewise.errors import GenerationError
from samewise.settings.options import EngineConfig


class EngineCore:
    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner, config)
        self.kv_cache = self.scheduler.kv_cache
        is_async = config.async_scheduling and isinstance(runner, AsyncRunner)
        self._stepper = (AsyncStepper if is_async else Stepper)(self.scheduler, runner)
        self.state = EngineState(runner, self.kv_cache)
        self.blocked: deque[ControlOp | list[SequenceGroup]] = deque()
        """A control operation that waits for the groups before it to finish, and the operations and calls after it."""
        self.num_steps = 0
        self.is_stalled = False
        """Whether the last step found nothing to do until a caller resumes its groups. Any command ends that."""

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.outputs or (not self.is_stalled and (not self._is_idle or self.blocked)))

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting) + sum(map(len, self._blocked_calls()))

    @property
    def _is_idle(self) -> bool:
        """A runner that is not paged holds a finished sequence's memory until a step tells it to release that."""
        has_groups = self.scheduler.running or self.scheduler.waiting
        return not (has_groups or self.kv_cache.next_plan.released or self._stepper.in_flight)

    def step(self) -> None:
        if self.blocked:
            self._unblock()
        start, was_in_flight = time.perf_counter(), bool(self._stepper.in_flight)
        try:
            scheduled, plan = self._stepper.plan()
            # Only now, so that the listeners' threads take the GIL while the runner has no need of it.
            self._send_outputs()
            self._stepper.run(scheduled, plan)
        except Exception as cause:
            # A failed step leaves pages half written, so their groups fail and nothing is found again.
            self._stepper.in_flight = None
            self.kv_cache.take_plan()
            self.kv_cache.reset_prefix_cache()
            self.scheduler.speculator.drop_step()
            # With none running, the fault lies with those that wait, and would come again at every step.
            self._fail([*(self.scheduler.running or self.scheduler.waiting)], as_generation_error(cause))
            return
        self.num_steps += bool(scheduled)
        seconds = time.perf_counter() - start - self.scheduler.speculator.seconds
        self.scheduler.pacer.observe(self.scheduler.budget.work_done, seconds)
        self.scheduler.speculator.finish_step(seconds)
        if not (scheduled or was_in_flight) and self.scheduler.queues.is_every_call_paused:
            self._stall()

    def add(self, groups: list[SequenceGroup]) -> None:
        """They are one call."""
        if self.blocked:
            self.blocked.append(groups.copy())
        else:
            self._enqueue(groups)

    def resume(self, choices: list[NextTokens]) -> None:
        for group, parents, tokens in choices:
            if self.scheduler.queues.paused.pop(group, None):  # Or else it has failed meanwhile.
                assert isinstance(group.search, ExternalSearch)
                group.search.extend(parents, tokens)
                if group in self.scheduler.running:
                    self.kv_cache.fork(group, parents)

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
        for call in self._blocked_calls():
            call[:] = [group for group in call if group not in aborted]
        if any(group in self.scheduler.running for group in groups):
            self.scheduler.speculator.is_first_answer = False
        self.scheduler.queues.remove(groups)

    def fail_all(self, error: GenerationError) -> None:
        blocked = [group for call in self._blocked_calls() for group in call]
        self.abort(blocked)
        self._fail([*self.scheduler.running, *self.scheduler.waiting, *blocked], error)

    def _stall(self) -> None:
        """A group in lockstep that has no room now would wait forever, since the paused ones wait for it."""
        queues = self.scheduler.queues
        if stuck := [group for group in queues.waiting if group.in_lockstep and group not in queues.paused]:
            advice = "Use a smaller one, or raise kv_cache_memory_bytes and max_num_seqs."
            self._fail(stuck, GenerationError(f"The batch does not fit the cache all at once. {advice}"))
        self.is_stalled = True

    def _blocked_calls(self) -> list[list[SequenceGroup]]:
        # A copy, since `num_waiting` is read from other threads.
        return [entry for entry in self.blocked.copy() if isinstance(entry, list)]

    def _unblock(self) -> None:
        while self.blocked:
            if isinstance(entry := self.blocked[0], list):
                self.blocked.popleft()
                self._enqueue(entry)
            elif entry.needs_idle_engine and not (self._is_idle or entry.future.cancelled()):
                return
            else:
                self.blocked.popleft()
                self._send_outputs()
                entry.execute(self.state)

    def _enqueue(self, groups: list[SequenceGroup]) -> None:
        if refusal := self.state.refusal:
            self._fail(groups, GenerationError(refusal))
            return
        for group in groups:
            group.weights_version = self.state.weights_version  # No update overtakes a group that waits or runs.
        self.scheduler.queues.add(groups)

    def _fail(self, groups: list[SequenceGroup], error: GenerationError) -> None:
        self.scheduler.fail(groups, error)
        self._send_outputs()

    def _send_outputs(self) -> None:
        while self.scheduler.outputs:
            group, output = self.scheduler.outputs.popleft()
            group.listener(output)
