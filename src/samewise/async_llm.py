"""The public API for asyncio."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

from samewise.checkpoint.named_weights import NamedWeights
from samewise.decoding.request import Request
from samewise.engine.control import ControlOp, sleep_op, update_op, wake_op
from samewise.frontend.async_call import Call, Mailbox
from samewise.frontend.base_llm import BaseLLM, Priority
from samewise.frontend.input_processor import GivenParams
from samewise.frontend.results import Converter, gather, to_beam_search_output, to_score_output
from samewise.inputs import Conversation, Prompt, Prompts
from samewise.outputs import BeamSearchOutput, RequestOutput
from samewise.settings import BeamSearchParams, SamplingParams

__all__ = ["AsyncLLM"]


class AsyncLLM(BaseLLM):
    """`LLM` for asyncio: the same options, arguments and results. Cancelling a call stops its work.

    Making one loads the model, and blocks meanwhile. Requests are made on another thread, since tokenizing a long
    prompt or compiling a grammar would stall the loop.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, Mailbox] = WeakKeyDictionary()

    async def generate(
        self, prompts: Prompts | None = None, sampling_params: GivenParams = None, **settings: Any
    ) -> list[RequestOutput]:
        return await self._run(lambda: self._generate_requests(prompts, sampling_params, settings))

    async def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: GivenParams = None, **settings: Any
    ) -> list[RequestOutput]:
        return await self._run(lambda: self._chat_requests(messages, sampling_params, settings))

    async def beam_search(
        self, prompts: Prompts, params: BeamSearchParams, *, priority: Priority = None
    ) -> list[BeamSearchOutput]:
        return await self._run(lambda: self._beam_requests(prompts, params, priority), to_beam_search_output)

    async def score(self, prompts: Prompts, targets: Prompts, **settings: Any) -> list[RequestOutput]:
        return await self._run(lambda: self._score_requests(prompts, targets, settings), to_score_output)

    async def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **settings: Any
    ) -> AsyncIterator[RequestOutput]:
        requests = await asyncio.to_thread(self._stream_requests, prompt, sampling_params, settings)
        with self._submit(requests, streams=True) as call:
            async for _, output in call:
                yield output

    async def submit(
        self,
        prompts: Any,
        sampling_params: GivenParams = None,
        *,
        chat: bool = False,
        stream: bool = False,
        **settings: Any,
    ) -> Call:
        """Checks and queues prompts, or with `chat` conversations, and returns before any has run.

        Iterate over the call for (index, output) pairs as they come, inside `with`, whose end stops what is left.
        """
        make = self._chat_requests if chat else self._generate_requests
        return self._submit(await asyncio.to_thread(make, prompts, sampling_params, settings), streams=stream)

    async def update_weights(self, weights: NamedWeights, *, version: int | None = None, abort: bool = False) -> int:
        return int(await self._control(lambda: update_op(weights, version, abort)))

    async def sleep(self, level: int = 1, mode: str = "wait") -> None:
        await self._control(lambda: sleep_op(level, mode))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._control(lambda: wake_op(tags))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _control(self, prepare: Callable[[], ControlOp]) -> Any:
        async with self._mailbox().control_lock:
            future = self._engine.submit_control(await asyncio.to_thread(prepare))
        result = asyncio.wrap_future(future)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            # One that has begun still reads the caller's tensors.
            if not future.cancel():
                await asyncio.wait([result])
            raise

    async def _run(self, make: Callable[[], list[Request]], convert: Converter | None = None) -> list[Any]:
        requests = await asyncio.to_thread(make)
        with self._submit(requests, streams=False) as call:
            return gather(requests, await call._outcomes(), convert)

    def _submit(self, requests: list[Request], *, streams: bool) -> Call:
        return Call(self, self._engine, self._mailbox(), requests, streams)

    def _mailbox(self) -> Mailbox:
        loop = asyncio.get_running_loop()
        return self._mailboxes.get(loop) or self._mailboxes.setdefault(loop, Mailbox(loop))
