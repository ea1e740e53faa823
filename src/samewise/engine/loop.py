import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from samewise.engine import forks
from samewise.engine.change import Change
from samewise.engine.group import Group, Progress
from samewise.engine.scheduler import Scheduler
from samewise.errors import AsleepError, GenerationError, InputError, first_line

_log = logging.getLogger("samewise")

Command = Callable[[Scheduler], None]


class Stats(NamedTuple):
    running: int
    waiting: int
    cache_usage: float
    """The share of the pages that requests hold."""
    preemptions: int


class Engine:
    """One thread owns the scheduler. The others post commands, and hear back through their groups' listeners."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._posting = threading.RLock()  # Reentrant, since the collector may close a stream anywhere.
        self._resumed = threading.Event()
        self._submitted: weakref.WeakSet[Group] = weakref.WeakSet()
        self._changes: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._end = "This LLM is closed, and takes no more requests."
        forks.register(self)

    def submit(self, groups: Sequence[Group]) -> None:
        with self._posting:
            if refusal := self.scheduler.lifecycle.refusal:
                raise AsleepError(refusal)
            self._submitted.update(groups)
            self.post(lambda scheduler: scheduler.add(groups))

    def abort(self, groups: Sequence[Group]) -> None:
        self.post(lambda scheduler: scheduler.abort(groups))

    def stats(self) -> Stats:
        """Read without waiting for a step, so the numbers may be from different moments."""
        if (scheduler := self._scheduler) is None:
            raise GenerationError(self._end)
        pool = scheduler.cache.pool
        return Stats(
            len(scheduler.running),
            len(scheduler.waiting) + len(scheduler.held),
            1 - pool.available / pool.size,
            scheduler.preemptions,
        )

    def post(self, command: Command) -> None:
        """It runs between two steps, after every earlier command. A closed engine drops it."""
        with self._posting:
            if self._scheduler is None:
                return
            self._commands.put(command)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, args=[self._scheduler], name="samewise", daemon=True)
                self._thread.start()

    def queue(self, change: Change) -> Future[Any]:
        """It is made once the requests so far have ended, and before any later one starts, unless it is cancelled."""
        future: Future[Any] = Future()
        with self._posting:
            if self._scheduler is None:
                raise InputError(self._end)
            self._changes.add(future)
            self.post(partial(change.take_place, future))
        future.add_done_callback(lambda done: self.post(Scheduler.drop_cancelled) if done.cancelled() else None)
        return future

    @property
    def scheduler(self) -> Scheduler:
        """Only to read."""
        if (scheduler := self._scheduler) is None:
            raise InputError(self._end)
        return scheduler

    def close(self) -> None:
        with self._posting:
            thread, self._thread, self._scheduler = self._thread, None, None
            self._commands.put(None)
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()

    def _run(self, scheduler: Scheduler) -> None:
        try:
            self._work(scheduler)
        except BaseException as cause:
            _log.exception("The engine has died.")
            with self._posting:
                self._scheduler = self._thread = None
                self._end = f"The engine has died ({type(cause).__name__}: {first_line(cause)}). Restart it."
                groups = list(self._submitted)
            _fail(groups, self._end)
        for future in list(self._changes):
            with suppress(InvalidStateError):
                future.set_exception(InputError(self._end))

    def _work(self, scheduler: Scheduler) -> None:
        commands = self._commands
        while True:
            if commands.empty() and scheduler.has_work:
                command: Command | None = Scheduler.step
            else:
                command = commands.get()
            if command is None:
                scheduler.fail_all(GenerationError("The LLM was closed before this request finished."))
                return
            command(scheduler)
            del command  # An idle engine holds on to no request.

    def pause(self) -> None:
        """Holds the thread between two steps, so that a forked child copies no half-made one."""
        paused, resumed = threading.Event(), threading.Event()
        self._resumed = resumed

        def stand_still(_: Scheduler) -> None:
            paused.set()
            resumed.wait()

        with self._posting:
            self.post(stand_still)
            thread = self._thread
        while thread and thread.is_alive() and not paused.wait(0.1):
            pass

    def resume(self) -> None:
        self._resumed.set()

    def restart_in_child(self) -> None:
        """The child has no engine thread, and what was in flight belongs to the parent."""
        self._posting, self._commands, self._thread = threading.RLock(), SimpleQueue(), None
        groups = list(self._submitted)
        if self._scheduler:
            self._scheduler.held.clear()
            self._scheduler.abort(groups)
        _fail(groups, "The process forked during this request. Ask again.")


def _fail(groups: Sequence[Group], message: str) -> None:
    for group in groups:
        group.listener(Progress([], True, GenerationError(message)))
