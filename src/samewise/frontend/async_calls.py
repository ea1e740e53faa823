"""Waits for jobs on an event loop."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Self

from samewise.engine import Engine, Progress
from samewise.errors import GenerationError
from samewise.frontend.work import Flight, Outcome, Work
from samewise.outputs import RequestOutput

Inbox = asyncio.Queue[tuple[int, Progress]]


class Mailbox:
    """Carries progress from the engine's thread to one loop, with one wake-up for all that comes at once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._letters: deque[tuple[Inbox, int, Progress]] = deque()
        self._is_waking = False
        self.turn = asyncio.Lock()

    def post(self, inbox: Inbox, index: int, progress: Progress) -> None:
        self._letters.append((inbox, index, progress))
        if not self._is_waking and (loop := self._loop()):
            self._is_waking = True
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_waking = False
        while self._letters:
            inbox, index, progress = self._letters.popleft()
            inbox.put_nowait((index, progress))


class Mailboxes:
    def __init__(self) -> None:
        self._by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Mailbox] = weakref.WeakKeyDictionary()

    def current(self) -> Mailbox:
        loop = asyncio.get_running_loop()
        return self._by_loop.get(loop) or self._by_loop.setdefault(loop, Mailbox(loop))


class Call:
    """Queued prompts. The engine never waits for whoever reads them."""

    def __init__(self, owner: object, engine: Engine, mailbox: Mailbox, work: Work, *, streams: bool) -> None:
        self._owner, self._work = owner, work  # Dropping the owner would close the engine.
        inbox: Inbox = asyncio.Queue()
        self._inbox = inbox
        self._ended: set[int] = set()
        ended = self._ended

        def hear(index: int, progress: Progress) -> None:
            if progress.finished:
                ended.add(index)
            mailbox.post(inbox, index, progress)

        self._flight = Flight(engine, work.jobs, hear, streams=streams)
        self.close = weakref.finalize(self, self._flight.stop)
        self._flight.start()

    @property
    def unfinished(self) -> int:
        """How many prompts the engine has yet to finish, whatever has been read."""
        return len(self._work.jobs) - len(self._ended)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aiter__(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Raises the first GenerationError."""
        while entry := await self._next():
            index, outcome = entry
            if isinstance(outcome, GenerationError):
                raise outcome
            yield index, outcome

    async def _results(self) -> list[Any]:
        outcomes = {}
        while entry := await self._next():
            outcomes[entry[0]] = entry[1]
        return self._work.results(outcomes)

    async def _next(self) -> tuple[int, Outcome] | None:
        while self._flight.pending:
            index, progress = await self._inbox.get()
            if outcome := self._flight.take(index, progress):
                return index, outcome
        return None
