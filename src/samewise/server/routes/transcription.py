"""Serves one recording, from its first byte to the last of its transcript."""

import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samewise.audio.recording import TooLongError
from samewise.errors import GenerationError, InputError, brief
from samewise.frontend.lanes import HEAVY, run_by_weight, weight_of
from samewise.frontend.speech.call import joined
from samewise.frontend.speech.transcriber import Transcriber
from samewise.outputs import Transcription
from samewise.protocols.dialect import Json, encode, encode_in_turns
from samewise.protocols.openai import Completions
from samewise.protocols.transcriptions import TranscriptionExchange
from samewise.server.admission import Ticket
from samewise.server.bodies import STREAM_HEADERS, error_response
from samewise.server.hang_up import until_hang_up
from samewise.server.state import ServerState
from samewise.server.uploads import Upload, read_upload

_log = logging.getLogger("samewise.server")

_ENTRY_BYTES = 32
_END = b"data: [DONE]\n\n"


class TranscriptionRoute:
    """A route, as an ASGI app. Its errors have the form of OpenAI's other routes."""

    def __init__(self, state: ServerState, *, translates: bool) -> None:
        self._state, self._translates = state, translates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, admission = self._state, self._state.admission
        with admission.uploading() as held:
            try:
                if not state.takes_sound:
                    raise InputError(
                        f"{brief(state.model.names[0])} reads text, and no sound. "
                        "Serve a Whisper, such as openai/whisper-small."
                    )
                upload = await read_upload(Request(scope, receive), state.config, admission, held)
                exchange, ticket = await run_by_weight(weight_of(upload.fields), partial(self._read, upload))
                admission.check_room_for_recording(ticket)
            except Exception as error:
                await error_response(Completions, state.as_http_error(error))(scope, receive, send)
                return

            if state.config.log_prompts:
                prompt = brief(exchange.settings.get("prompt", ""))
                _log.info("%s %s %s", scope["request_id"], brief(upload.file_name), prompt)
            with admission.holding(ticket):
                await until_hang_up(self._answer(exchange, upload.content, scope, receive, send), receive)

    def _read(self, upload: Upload) -> tuple[TranscriptionExchange, Ticket]:
        exchange = TranscriptionExchange(self._state.model, upload.fields, translates=self._translates)
        return exchange, self._state.admission.check_settings(exchange.settings, 1, explains=exchange.explains)

    async def _answer(
        self, exchange: TranscriptionExchange, content: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        state, arrival = self._state, time.perf_counter()
        has_begun, unfinished, ending = False, 1, "abort"
        try:
            try:
                transcribers = await self._check(exchange, content)
            except Exception:
                unfinished = 0  # As on the other routes, what is refused is not counted.
                raise
            if exchange.streams:
                headers = [(b"content-type", b"text/event-stream"), *STREAM_HEADERS]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                has_begun = True
            result = await self._transcribe(exchange, transcribers, send)
            unfinished = 0
            state.metrics.finish_recording(result, time.perf_counter() - arrival)
            if exchange.streams:
                data = await _written(result, partial(exchange.done, result))
                await send({"type": "http.response.body", "body": _event(data) + _END})
            else:
                data = await _written(result, partial(exchange.reply, result))
                await Response(data, 200, exchange.headers(result), exchange.media_type)(scope, receive, send)
        except Exception as cause:
            error, ending = state.as_http_error(cause), "error"
            if has_begun:
                _, late_error = Completions.error(error.status, str(error))
                await send({"type": "http.response.body", "body": _event(encode(late_error)) + _END})
            else:
                await error_response(Completions, error)(scope, receive, send)
        finally:
            state.metrics.drop(unfinished, ending)

    async def _check(self, exchange: TranscriptionExchange, content: bytes) -> list[Transcriber]:
        """Decodes the whole file, so that a fault anywhere in it comes before the reply's status."""
        limit = self._state.config.max_audio_seconds
        try:
            return await self._state.llm._transcribers([content], exchange.keywords, limit)
        except TooLongError as error:
            raise InputError(
                f"The recording is longer than this server's limit of {limit} seconds (--max-audio-seconds). Split it."
            ) from error

    async def _transcribe(
        self, exchange: TranscriptionExchange, transcribers: list[Transcriber], send: Send
    ) -> Transcription:
        done, num_segments = list[Transcription](), 0
        async with aclosing(self._state.llm._pieces(transcribers)) as pieces:
            async for _, piece in pieces:
                if isinstance(piece, GenerationError):
                    raise piece
                if exchange.streams:
                    data = await _written(piece, partial(exchange.delta, piece, num_segments))
                    await send({"type": "http.response.body", "body": _event(data), "more_body": True})
                done.append(piece)
                num_segments += len(piece.segments)
        return joined(done)


async def _written(result: Transcription, content: Callable[[], Json | str]) -> bytes:
    """Makes the content, and writes it out, in the lane for the result's weight."""
    entries_each = 1 + (result.settings["logprobs"].value or 0)
    weight = _ENTRY_BYTES * entries_each * sum(len(segment.token_ids) for segment in result.segments)

    def write() -> bytes:
        if isinstance(made := content(), str):
            return made.encode()
        return encode(made) if weight < HEAVY else encode_in_turns(made)

    return await run_by_weight(weight, write)


def _event(data: bytes) -> bytes:
    return b"data: %s\n\n" % data
