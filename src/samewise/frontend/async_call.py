"""Waits for a submission on an event loop."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from samewise.decoding.request import Request
from samewise.engine.engine import Engine
from samewise.engine.sequence_group import EngineOutput
from samewise.errors import GenerationError
from samewise.frontend.results import Outcome
from samewise.frontend.submission import Submission
from samewise.outputs import RequestOutput

Inbox = asyncio.Queue[tuple[int, EngineOutput]]

_OUTPUTS_IN_A_TURN = 8


class Mailbox:
    """Carries outputs from the engine's thread to one loop, with one wake-up for all that comes at once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._undelivered: deque[tuple[Inbox, int, EngineOutput]] = deque()
        self._is_waking = False
        self.control_lock = asyncio.Lock()
        """Keeps this loop's control operations in the order of their calls."""

    def post(self, inbox: Inbox, index: int, output: EngineOutput) -> None:
        self._undelivered.append((inbox, index, output))
        if not self._is_waking and (loop := self._loop()):
            self._is_waking = True
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_waking = False
        while self._undelivered:
            inbox, index, output = self._undelivered.popleft()
            inbox.put_nowait((index, output))


class Call:
    """Queued prompts. The engine never waits for whoever reads them."""

    def __init__(self, owner: object, engine: Engine, mailbox: Mailbox, requests: list[Request], streams: bool) -> None:
        self._owner = owner  # Dropping it would close the engine.
        # The listener must not refer to `self`, or a call that was dropped would never be collected and aborted.
        self._inbox = inbox = Inbox()
        self._running = running = set(range(len(requests)))

        def listener(index: int, output: EngineOutput) -> None:
            if output.finished:
                running.discard(index)
            mailbox.post(inbox, index, output)

        self._submission = Submission(engine, requests, listener, streams=streams)
        self.close = weakref.finalize(self, self._submission.abort)

    def _start(self) -> Self:
        """The rest may be made on any thread. This is for the loop's, where no cancellation can lose the call."""
        self._submission.start()
        return self

    @property
    def unfinished(self) -> int:
        """How many prompts the engine has yet to finish, whatever has been read."""
        return len(self._running)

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

    async def _outcomes(self) -> dict[int, Outcome]:
        outcomes = {}
        while entry := await self._next():
            outcomes[entry[0]] = entry[1]
        return outcomes

    async def _next(self) -> tuple[int, Outcome] | None:
        while self._submission.unfinished:
            # Taking from a queue that holds something gives no other task a turn.
            if self._inbox.qsize() % _OUTPUTS_IN_A_TURN == _OUTPUTS_IN_A_TURN - 1:
                await asyncio.sleep(0)
            if self._inbox.empty():
                self._submission.resume()
            index, output = await self._inbox.get()
            if outcome := self._submission.receive(index, output):
                if index not in self._submission.unfinished:
                    self._running.discard(index)  # With callbacks, it is not the engine that ends it.
                return index, outcome
        return None
