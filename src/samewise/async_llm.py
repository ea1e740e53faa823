"""The public API for asyncio."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Self

from samewise.checkpoint.given import Given
from samewise.engine import Change
from samewise.frontend import changes
from samewise.frontend.async_calls import Call, Mailboxes
from samewise.frontend.planner import Params
from samewise.frontend.service import Service
from samewise.frontend.work import Work
from samewise.outputs import BeamSearchOutput, RequestOutput
from samewise.prompts import Conversation, Prompt, SingletonPrompt
from samewise.settings import BeamSearchParams, SamplingParams

__all__ = ["AsyncLLM"]


class AsyncLLM(Service):
    """`LLM` for asyncio: the same options, arguments and results. Cancelling a call stops its work.

    Making one loads the model, and blocks meanwhile.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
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
        return int(await self._make(lambda: changes.update(weights, version, abort)))

    async def sleep(self, level: int = 1, mode: str = "wait") -> None:
        await self._make(lambda: changes.sleep(level, mode))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._make(lambda: changes.wake_up(tags))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _make(self, prepare: Callable[[], Change]) -> Any:
        async with self._mailboxes.current().turn:  # Changes queue in the order of their calls.
            future = self._engine.queue(await asyncio.to_thread(prepare))
        result = asyncio.wrap_future(future)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            # One that has begun still reads the caller's tensors.
            if not future.cancel():
                await asyncio.wait([result])
            raise

    async def _start(self, plan: Callable[[], Work], *, streams: bool) -> Call:
        # Tokenizing a long prompt or compiling a grammar would stall the loop.
        work = await asyncio.to_thread(plan)
        return Call(self, self._engine, self._mailboxes.current(), work, streams=streams)

    async def _complete(self, plan: Callable[[], Work]) -> list[Any]:
        with await self._start(plan, streams=False) as call:
            return await call._results()
