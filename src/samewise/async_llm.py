"""The public API for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

from samewise.audio.recording import advance_scan, scan
from samewise.audio.sounds import as_recordings, to_sound
from samewise.checkpoint.named_weights import NamedWeights
from samewise.decoding.request import Request
from samewise.engine.control import ControlOp, wake_op
from samewise.errors import GenerationError
from samewise.frontend.async_call import Call, Inbox, Mailbox
from samewise.frontend.base_llm import BaseLLM, Loras, Priority
from samewise.frontend.input_processor import GivenParams, blaming
from samewise.frontend.lanes import ITEM_WEIGHT, MEDIUM, run_by_weight, run_in_lane, weight_of
from samewise.frontend.results import Converter, gather, to_beam_search_output, to_score_output
from samewise.frontend.speech.call import Piece, TranscriptionCall, gather_transcriptions
from samewise.frontend.speech.transcriber import Transcriber
from samewise.inputs import Audio, Conversation, Prompt, Prompts
from samewise.lora.request import LoRARequest
from samewise.outputs import BeamSearchOutput, RequestOutput, Transcription
from samewise.settings import BeamSearchParams, SamplingParams

__all__ = ["AsyncLLM"]

MakeRequests = Callable[..., list[Request]]


class AsyncLLM(BaseLLM):
    """`LLM` for asyncio: the same options, arguments and results. Cancelling a call stops its work.

    Making one loads the model, and blocks meanwhile. Requests are made on another thread, since tokenizing a long
    prompt or compiling a grammar would stall the loop. A small call never waits there for a large one.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, Mailbox] = WeakKeyDictionary()

    async def generate(
        self, prompts: Prompts | None = None, sampling_params: GivenParams = None, **settings: Any
    ) -> list[RequestOutput]:
        return await self._run(self._generate_requests, prompts, sampling_params, settings)

    async def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: GivenParams = None, **settings: Any
    ) -> list[RequestOutput]:
        return await self._run(self._chat_requests, messages, sampling_params, settings)

    async def beam_search(
        self, prompts: Prompts, params: BeamSearchParams, *, priority: Priority = None, lora_request: Loras = None
    ) -> list[BeamSearchOutput]:
        return await self._run(
            self._beam_requests, prompts, params, priority, lora_request, convert=to_beam_search_output
        )

    async def score(self, prompts: Prompts, targets: Prompts, **settings: Any) -> list[RequestOutput]:
        return await self._run(self._score_requests, prompts, targets, settings, convert=to_score_output)

    async def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **settings: Any
    ) -> AsyncIterator[RequestOutput]:
        _, call = await self._submit(self._stream_requests, prompt, sampling_params, settings, streams=True)
        with call:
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
        _, call = await self._submit(make, prompts, sampling_params, settings, streams=stream)
        return call

    async def transcribe(self, audio: Audio | Iterable[Audio], **settings: Any) -> list[Transcription]:
        transcribers = await self._transcribers(as_recordings(audio), settings)
        async with aclosing(self._pieces(transcribers)) as pieces:
            return gather_transcriptions([piece async for piece in pieces], len(transcribers))

    async def transcribe_stream(self, audio: Audio, **settings: Any) -> AsyncIterator[Transcription]:
        async with aclosing(self._pieces(await self._transcribers(self._one_recording(audio), settings))) as pieces:
            async for _, piece in pieces:
                if isinstance(piece, GenerationError):
                    raise piece
                yield piece

    async def update_weights(self, weights: NamedWeights, *, version: int | None = None, abort: bool = False) -> int:
        return int(await self._control(lambda: self._update_op(weights, version, abort)))

    async def sleep(self, level: int = 1, mode: str = "wait") -> None:
        await self._control(lambda: self._sleep_op(level, mode))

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

    async def _run(self, make: MakeRequests, *arguments: Any, convert: Converter | None = None) -> list[Any]:
        requests, call = await self._submit(make, *arguments, streams=False)
        with call:
            outcomes = await call._outcomes()
        if convert is None:
            return gather(requests, outcomes, None)
        weight = ITEM_WEIGHT * sum(len(request.prompt_ids) for request in requests)
        return await run_by_weight(weight, lambda: gather(requests, outcomes, convert))

    async def _submit(self, make: MakeRequests, *arguments: Any, streams: bool) -> tuple[list[Request], Call]:
        mailbox = self._mailbox()
        made: list[Call] = []  # As a future's result, a call that its caller drops would live on, and not be aborted.

        def prepare() -> list[Request]:
            requests = make(*arguments)
            made.append(Call(self, self._engine, mailbox, requests, streams))
            return requests

        requests = await run_in_lane(weight_of(*arguments), prepare, compiles=_may_take_long(arguments[1:]))
        return requests, made.pop()._start()

    async def _transcribers(
        self, recordings: list[Any], settings: dict[str, Any], most_seconds: float | None = None
    ) -> list[Transcriber]:
        """Recordings take turns in their lane, a few seconds of sound at a time, so a short one never waits long."""
        speech, transcribers = self._speech, []
        prepare = partial(speech.requests, len(recordings), settings)
        requests = await run_in_lane(weight_of(settings), prepare, compiles=_may_take_long(settings))
        for index, (given, request) in enumerate(zip(recordings, requests, strict=True)):
            with blaming("Recording", index, len(recordings)):
                steps = scan(await asyncio.to_thread(to_sound, given), speech.spectrogram, most_seconds)
                while (recording := await run_in_lane(MEDIUM, partial(advance_scan, steps))) is None:
                    self._engine.check_awake()  # A server that shuts down should not wait for a long scan.
                transcribers.append(speech.transcriber(request, recording))
        return transcribers

    async def _pieces(self, transcribers: Sequence[Transcriber]) -> AsyncGenerator[Piece, None]:
        inbox = Inbox()
        call = TranscriptionCall(self._engine, transcribers, partial(self._mailbox().post, inbox))
        try:
            while not call.is_over:
                work = call.start_another if call.can_start_another else partial(call.receive, *await inbox.get())
                for piece in await run_in_lane(MEDIUM, work):
                    yield piece
        finally:
            call.abort()

    def _mailbox(self) -> Mailbox:
        loop = asyncio.get_running_loop()
        return self._mailboxes.get(loop) or self._mailboxes.setdefault(loop, Mailbox(loop))


def _may_take_long(given: Any) -> bool:
    """Whether these arguments, however small, may have a grammar compiled or an adapter read."""
    if isinstance(given, list | tuple):
        are_ids = isinstance(next(iter(given), 0), int)
        return not are_ids and any(map(_may_take_long, given))
    if isinstance(values := vars(given) if isinstance(given, SamplingParams) else given, dict):
        has_grammar = any(values.get(name) is not None for name in ("structured_outputs", "tools"))
        return has_grammar or _may_take_long(values.get("lora_request"))
    return isinstance(given, LoRARequest)
