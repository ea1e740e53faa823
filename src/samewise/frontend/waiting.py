"""Waits that Ctrl-C always ends.

Python runs a signal's handler between two bytecodes of the main thread. A signal that lands just before a wait on a
lock begins, or on another thread, does not wake that wait. So these waits return to Python several times a second.
"""

from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_WAKE_SECONDS = 0.05


def next_in(inbox: SimpleQueue[T]) -> T:
    while True:
        try:
            return inbox.get(timeout=_WAKE_SECONDS)
        except Empty:
            pass


def result_of(future: Future[T]) -> T:
    while not future.done():
        wait([future], _WAKE_SECONDS)
    return future.result()
