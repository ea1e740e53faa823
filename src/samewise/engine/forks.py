"""Carries the engines across a fork of the process."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class Forkable(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def restart_in_child(self) -> None: ...


_engines: weakref.WeakSet[Forkable] = weakref.WeakSet()
_paused: list[Forkable] = []
_forking = threading.Lock()


def register(engine: Forkable) -> None:
    with _forking:
        _engines.add(engine)


def _pause_all() -> None:
    _forking.acquire()
    for engine in list(_engines):
        _paused.append(engine)
        engine.pause()


def _resume_all(resume: Callable[[Forkable], None]) -> None:
    while _paused:
        resume(_paused.pop())
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_all,
        after_in_parent=lambda: _resume_all(lambda engine: engine.resume()),
        after_in_child=lambda: _resume_all(lambda engine: engine.restart_in_child()),
    )
