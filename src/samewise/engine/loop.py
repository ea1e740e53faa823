import os
import threading
import weakref
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from samewise.engine.group import Group, Progress
from samewise.engine.scheduler import Scheduler
from samewise.errors import GenerationError, InputError

Command = Callable[[Scheduler], None]


class Engine:
    """One thread owns the scheduler. The others post commands, and hear back through their groups' listeners."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._posting = threading.RLock()  # Reentrant, since the collector may close a stream anywhere.
        self._resumed = threading.Event()
        self._submitted: weakref.WeakSet[Group] = weakref.WeakSet()
        _ENGINES.add(self)

    def submit(self, groups: Sequence[Group]) -> None:
        with self._posting:
            if self._scheduler is None:
                raise InputError("This LLM is closed. Make a new one.")
            self._submitted.update(groups)
            self.post(lambda scheduler: scheduler.add(groups))

    def abort(self, groups: Sequence[Group]) -> None:
        self.post(lambda scheduler: scheduler.abort(groups))

    def post(self, command: Command) -> None:
        """It runs between two steps, after every earlier command. A closed engine drops it."""
        with self._posting:
            if self._scheduler is None:
                return
            self._commands.put(command)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, args=[self._scheduler], name="samewise", daemon=True)
                self._thread.start()

    def close(self) -> None:
        with self._posting:
            thread, self._thread, self._scheduler = self._thread, None, None
            self._commands.put(None)
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()

    def _run(self, scheduler: Scheduler) -> None:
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

    def _pause(self) -> None:
        """Holds the thread between two steps, so that a forked child copies no half-made one."""
        paused, resumed = threading.Event(), threading.Event()
        self._resumed = resumed

        def stand_still(_: Scheduler) -> None:
            paused.set()
            resumed.wait()

        with self._posting:
            if self._thread is None:
                return
            self._commands.put(stand_still)
        paused.wait()

    def _restart_in_child(self) -> None:
        """The child has no engine thread, and what was in flight belongs to the parent."""
        self._posting, self._commands, self._thread = threading.RLock(), SimpleQueue(), None
        groups = list(self._submitted)
        if self._scheduler:
            self._scheduler.abort(groups)
        for group in groups:
            group.listener(Progress([], True, GenerationError("The process forked during this request. Ask again.")))


_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()
_paused: list[Engine] = []
_forking = threading.Lock()


def _pause_all() -> None:
    _forking.acquire()
    for engine in list(_ENGINES):
        _paused.append(engine)
        engine._pause()


def _resume_all(resume: Callable[[Engine], None]) -> None:
    while _paused:
        resume(_paused.pop())
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_all,
        after_in_parent=lambda: _resume_all(lambda engine: engine._resumed.set()),
        after_in_child=lambda: _resume_all(Engine._restart_in_child),
    )
