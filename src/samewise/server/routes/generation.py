"""Serves one request for text, in any dialect, from its first byte to its last."""

import logging
from copy import copy
from functools import partial

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from samewise.errors import InputError, brief
from samewise.frontend.lanes import run_by_weight
from samewise.outputs import CompletionOutput, RequestOutput
from samewise.protocols.dialect import Dialect, Json, RequestBody
from samewise.server.admission import Ticket
from samewise.server.bodies import STREAM_HEADERS, error_response, parse_body, read_in_lane, weighed_response
from samewise.server.hang_up import until_hang_up
from samewise.server.state import ServerState

_log = logging.getLogger("samewise.server")

_ENTRY_BYTES, _SEQUENCE_BYTES = 32, 128


class GenerationRoute:
    """A route, as an ASGI app."""

    def __init__(self, state: ServerState, dialect: type[Dialect]) -> None:
        self._state, self._dialect = state, dialect

    def parse(self, request: Request, data: bytes) -> Json:
        return parse_body(data)

    def dialect_for(self, request: Request, body: Json) -> type[Dialect]:
        """The body is empty until it has been read."""
        return self._dialect

    def uses_events(self, request: Request) -> bool:
        return True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, config, request = self._state, self._state.config, Request(scope, receive)
        kind = self.dialect_for(request, {})

        def read(data: bytes) -> tuple[Dialect, Ticket]:
            nonlocal kind
            body = self.parse(request, data)
            kind = self.dialect_for(request, body)
            dialect = kind(state.model, RequestBody(body), scope["request_id"])
            dialect.uses_events = self.uses_events(request)
            dialect.body_bytes = len(data)
            return dialect, state.admission.check(dialect)

        try:
            if state.takes_sound:
                raise InputError(
                    f"{brief(state.model.names[0])} takes sound, and no text. "
                    "Send a recording to /v1/audio/transcriptions or /v1/audio/translations."
                )
            dialect, ticket = await read_in_lane(request, config.max_body_bytes, read)
            state.admission.check_room(ticket, dialect.overloaded_status)
        except Exception as error:
            await error_response(kind, state.as_http_error(error))(scope, receive, send)
            return

        if config.log_prompts:
            _log.info("%s %s", scope["request_id"], brief(dialect.request.prompts))
        with state.admission.holding(ticket):
            await until_hang_up(self._answer(dialect, ticket, scope, receive, send), receive)

    async def _answer(self, dialect: Dialect, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_begun = dialect.request, False
        results: dict[int, RequestOutput] = {}
        unfinished, ending, total_weight = 0, "abort", 0
        share_of_body = dialect.body_bytes if dialect.explains else dialect.body_bytes // len(request.prompts)
        try:
            keywords = {
                "chat": request.chat_style is not None,
                "stream": request.stream,
                "priority": dialect.priority,
                "lora_request": dialect.adapter,
                **request.settings,
                **(request.chat_style or {}),
            }
            with await self._state.llm.submit(request.prompts, **keywords) as call:
                ticket.call, unfinished = call, len(request.prompts)
                if request.stream:
                    media = b"text/event-stream" if dialect.uses_events else b"application/jsonlines"
                    headers = [(b"content-type", media), *STREAM_HEADERS]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    has_begun = True
                    if data := dialect.opening():
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                async for index, delta in call:
                    is_at_an_end = index not in results or any(output.finish_reason for output in delta.outputs)
                    results[index] = so_far = _joined(results.get(index), delta) if request.stream else delta
                    if delta.finished:
                        unfinished -= 1
                        self._state.metrics.finish(so_far)
                    if request.stream:
                        frames = map(dialect.frame, dialect.chunks(index, delta, so_far))
                        weight = _reply_weight(delta, share_of_body if is_at_an_end else 0)
                        data = await run_by_weight(weight, partial(b"".join, frames))
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                    else:
                        total_weight += _reply_weight(delta, share_of_body)
            ordered = [results[index] for index in range(len(request.prompts))]
            if request.stream:
                data = await run_by_weight(dialect.body_bytes, partial(dialect.closing, ordered))
                await send({"type": "http.response.body", "body": data})
            else:
                response = await weighed_response(total_weight, partial(dialect.reply, ordered))
                await response(scope, receive, send)
        except Exception as cause:
            error, ending = self._state.as_http_error(cause), "error"
            if has_begun:
                data = dialect.frame(dialect.late_error(error.status, str(error))) + dialect.closing([])
                await send({"type": "http.response.body", "body": data})
            else:
                await error_response(type(dialect), error)(scope, receive, send)
        finally:
            self._state.metrics.drop(unfinished, ending)


def _reply_weight(result: RequestOutput, repeated_bytes: int) -> int:
    """Each sequence may repeat that much of the request, and the prompt's logprobs. In mid-stream, none does."""
    entries = sum(len(output.token_ids) + sum(map(len, output.logprobs or ())) for output in result.outputs)
    if repeated_bytes:
        entries += len(result.outputs) * sum(map(len, filter(None, result.prompt_logprobs or ())))
    return _ENTRY_BYTES * entries + len(result.outputs) * (_SEQUENCE_BYTES + repeated_bytes)


def _joined(before: RequestOutput | None, delta: RequestOutput) -> RequestOutput:
    """Takes over `before`. Without logprobs, which a stream has sent already."""
    so_far = copy(delta) if before is None or delta.finished else before
    outputs = {output.index: output for output in (before.outputs if before else ())}
    for new in delta.outputs:
        whole = outputs.get(new.index) or outputs.setdefault(new.index, CompletionOutput(new.index, "", []))
        whole.text += new.text
        whole.token_ids += new.token_ids
        whole.finish_reason, whole.stop_reason, whole.score = new.finish_reason, new.stop_reason, new.score
    so_far.outputs = list(outputs.values())
    return so_far
