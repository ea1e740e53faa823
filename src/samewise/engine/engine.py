"""The engine's thread, and how other threads reach it."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from samewise.engine.control import ControlOp
from samewise.engine.core import EngineCore
from samewise.engine.sequence_group import EngineOutput, NextTokens, SequenceGroup
from samewise.errors import AsleepError, GenerationError, InputError, first_line

_log = logging.getLogger("samewise")

Command = Callable[[EngineCore], None]


class Stats(NamedTuple):
    running: int
    waiting: int
    cache_usage: float
    """The share of the pages that requests hold."""
    preemptions: int


class Engine:
    """One thread owns the core. The others post commands, and hear back through their groups' listeners."""

    def __init__(self, core: EngineCore) -> None:
        self._core: EngineCore | None = core
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # Reentrant, since the collector may close a stream anywhere.
        self._resumed = threading.Event()
        self._submitted: weakref.WeakSet[SequenceGroup] = weakref.WeakSet()
        self._control_futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._closed_message = "This LLM is closed, and takes no more requests."
        with _fork_lock:
            _engines.add(self)

    def submit(self, groups: list[SequenceGroup]) -> None:
        with self._lock:
            self.check_awake()
            self._submitted.update(groups)
            self.post(lambda core: core.add(groups))

    def check_awake(self) -> None:
        if refusal := self.core.state.refusal:
            raise AsleepError(refusal)

    def abort(self, groups: list[SequenceGroup]) -> None:
        self.post(lambda core: core.abort(groups))

    def resume_groups(self, choices: list[NextTokens]) -> None:
        self.post(lambda core: core.resume(choices))

    def stats(self) -> Stats:
        """Read without waiting for a step, so the numbers may be from different moments."""
        if (core := self._core) is None:
            raise GenerationError(self._closed_message)
        pool, scheduler = core.kv_cache.pool, core.scheduler
        return Stats(
            len(scheduler.running), core.num_waiting, 1 - pool.available / pool.size, scheduler.num_preemptions
        )

    def post(self, command: Command) -> None:
        """It runs between two steps, after every earlier command. A closed engine drops it."""
        with self._lock:
            if self._core is None:
                return
            self._commands.put(command)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, args=[self._core], name="samewise", daemon=True)
                self._thread.start()

    def submit_control(self, op: ControlOp) -> Future[Any]:
        with self._lock:
            if self._core is None:
                raise InputError(self._closed_message)
            self._control_futures.add(op.future)
            self.post(lambda core: core.add_control(op))
        return op.future

    @property
    def core(self) -> EngineCore:
        """Only to read."""
        if (core := self._core) is None:
            raise InputError(self._closed_message)
        return core

    def close(self) -> None:
        with self._lock:
            thread, self._thread, self._core = self._thread, None, None
            self._commands.put(None)
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()

    def _run(self, core: EngineCore) -> None:
        try:
            self._busy_loop(core)
        except BaseException as cause:
            _log.exception("The engine has died.")
            with self._lock:
                self._core = self._thread = None
                self._closed_message = f"The engine has died ({type(cause).__name__}: {first_line(cause)}). Restart it."
                groups = list(self._submitted)
            _fail_directly(groups, self._closed_message)
        for future in list(self._control_futures):
            with suppress(InvalidStateError):
                future.set_exception(InputError(self._closed_message))

    def _busy_loop(self, core: EngineCore) -> None:
        commands = self._commands
        while True:
            if commands.empty() and core.has_work:
                command: Command | None = EngineCore.step
            else:
                command, core.is_stalled = commands.get(), False
            if command is None:
                core.fail_all(GenerationError("The LLM was closed before this request finished."))
                return
            command(core)
            del command  # An idle engine holds on to no request.

    def pause(self) -> None:
        """Holds the thread between two steps, so that a forked child copies no half-made one."""
        paused, resumed = threading.Event(), threading.Event()
        self._resumed = resumed

        def stand_still(_: EngineCore) -> None:
            paused.set()
            resumed.wait()

        with self._lock:
            self.post(stand_still)
            thread = self._thread
        while thread and thread.is_alive() and not paused.wait(0.1):
            pass

    def resume(self) -> None:
        self._resumed.set()

    def restart_in_child(self) -> None:
        """The child has no engine thread, and what was in flight belongs to the parent."""
        self._lock, self._commands, self._thread = threading.RLock(), SimpleQueue(), None
        groups = list(self._submitted)
        if self._core:
            self._core.blocked.clear()
            self._core.abort(groups)
        _fail_directly(groups, "The process forked during this request. Ask again.")


def _fail_directly(groups: list[SequenceGroup], message: str) -> None:
    """For when the engine's thread is gone."""
    for group in groups:
        group.listener(EngineOutput([], True, GenerationError(message)))


# A fork of the process waits until every engine is between two steps.
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_paused: list[Engine] = []
_fork_lock = threading.Lock()


def _pause_all() -> None:
    _fork_lock.acquire()
    for engine in list(_engines):
        _paused.append(engine)
        engine.pause()


def _resume_all(resume: Callable[[Engine], None]) -> None:
    while _paused:
        resume(_paused.pop())
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_all,
        after_in_parent=lambda: _resume_all(Engine.resume),
        after_in_child=lambda: _resume_all(Engine.restart_in_child),
    )
