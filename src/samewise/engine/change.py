from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from samewise.engine.lifecycle import Lifecycle
from samewise.engine.scheduler import Pending, Scheduler
from samewise.errors import GenerationError


class Change(NamedTuple):
    """An update, a sleep or a waking."""

    make: Callable[[Lifecycle], Any]
    check: Callable[[Lifecycle], None] | None = None
    """May refuse before the wait."""
    abort: str | None = None
    """If set, the requests before it fail with this message."""
    disturbs_requests: bool = True
    """If not, it waits only for earlier changes."""

    def take_place(self, future: Future[Any], scheduler: Scheduler) -> None:
        try:
            if self.check and (scheduler.running or scheduler.waiting):
                self.check(scheduler.lifecycle)
        except Exception as error:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
            return
        if self.abort and not future.cancelled():
            scheduler.fail_all(GenerationError(self.abort))
        if self.disturbs_requests or scheduler.held:
            scheduler.held.append(Pending(partial(self._run, future, scheduler.lifecycle), future.cancelled))
        else:
            self._run(future, scheduler.lifecycle)

    def _run(self, future: Future[Any], lifecycle: Lifecycle) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self.make(lifecycle))
            except Exception as error:
                future.set_exception(error)
