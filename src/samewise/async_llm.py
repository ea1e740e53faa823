"""The public API for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from samewise.checkpoint.given import Given
from samewise.frontend.async_calls import Call, Mailboxes
from samewise.frontend.planner import Params
from samewise.frontend.service import Service
from samewise.frontend.work import Work
from samewise.outputs import BeamSearchOutput, RequestOutput
from samewise.prompts import Conversation, Prompt, SingletonPrompt
from samewise.settings import BeamSearchParams, SamplingParams

__all__ = ["AsyncLLM"]

T = TypeVar("T")


async def _in_own_thread(wait: Callable[[], T]) -> T:
    """A change may wait long for requests, which need the loop's shared threads. Cancelling does not stop it."""
    threads = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(threads.submit(wait))
    finally:
        threads.shutdown(wait=False)


class AsyncLLM(Service):
    """`LLM` for asyncio: the same options, arguments and results. Cancelling a call stops its work.

    Making one loads the model, and blocks meanwhile.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._mailboxes = Mailboxes()

    async def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None, **settings: Any
    ) -> list[RequestOutput]:
        return await self._complete(lambda: self._completions(prompts, sampling_params, settings))

    async def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: Params = None, **settings: Any
    ) -> list[RequestOutput]:
        return await self._complete(lambda: self._chats(messages, sampling_params, settings))

    async def beam_search(self, prompts: Prompt | Iterable[Prompt], params: BeamSearchParams) -> list[BeamSearchOutput]:
        return await self._complete(lambda: self._beams(prompts, params))

    async def score(
        self, prompts: Prompt | Iterable[Prompt], targets: SingletonPrompt | Iterable[SingletonPrompt], **settings: Any
    ) -> list[RequestOutput]:
        return await self._complete(lambda: self._scorings(prompts, targets, settings))

    async def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **settings: Any
    ) -> AsyncIterator[RequestOutput]:
        with await self._start(lambda: self._single(prompt, sampling_params, settings), streams=True) as call:
            async for _, output in call:
                yield output

    async def submit(
        self, prompts: Any, sampling_params: Params = None, *, chat: bool = False, stream: bool = False, **settings: Any
    ) -> Call:
        """Checks and queues prompts, or with `chat` conversations, and returns before any has run.

        Iterate over the call for (index, output) pairs as they come, inside `with`, whose end stops what is left.
        """
        plan = self._chats if chat else self._completions
        return await self._start(lambda: plan(prompts, sampling_params, settings), streams=stream)

    async def update_weights(self, weights: Given, *, version: int | None = None, abort: bool = False) -> int:
        return await _in_own_thread(lambda: self._update_weights(weights, version, abort))

    async def sleep(self, level: int = 1, *, abort: bool = False) -> None:
        await _in_own_thread(lambda: self._sleep(level, abort))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await _in_own_thread(lambda: self._wake_up(tags))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _start(self, plan: Callable[[], Work], *, streams: bool) -> Call:
        # Tokenizing a long prompt or compiling a grammar would stall the loop.
        work = await asyncio.to_thread(plan)
        return Call(self, self._engine, self._mailboxes.current(), work, streams=streams)

    async def _complete(self, plan: Callable[[], Work]) -> list[Any]:
        with await self._start(plan, streams=False) as call:
            return await call._results()
