"""Serves one request for text, in any dialect, from its first byte to its last."""

import asyncio
import logging
from copy import copy

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from samewise.errors import brief
from samewise.outputs import CompletionOutput, RequestOutput
from samewise.protocols.dialect import Dialect, Json, RequestBody
from samewise.server.admission import Ticket
from samewise.server.bodies import error_response, json_response, read_body
from samewise.server.state import ServerState

_log = logging.getLogger("samewise.server")

STALL_SECONDS = 60.0
"""How long a client may read nothing of a finished stream."""
_LARGE_DELTA_TOKENS = 16


class GenerationRoute:
    """A route, as an ASGI app."""

    def __init__(self, state: ServerState, dialect: type[Dialect]) -> None:
        self._state, self._dialect = state, dialect

    async def read(self, request: Request) -> Json:
        return await read_body(request, self._state.config.max_body_bytes)

    def dialect_for(self, request: Request, body: Json) -> type[Dialect]:
        """The body is empty until it has been read."""
        return self._dialect

    def uses_events(self, request: Request) -> bool:
        return True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, config, request = self._state, self._state.config, Request(scope, receive)
        kind = self.dialect_for(request, {})
        try:
            body = await self.read(request)
            kind = self.dialect_for(request, body)
            dialect = kind(state.model, RequestBody(body), scope["request_id"])
            dialect.uses_events = self.uses_events(request)
            ticket = state.admission.check(dialect)
        except Exception as error:
            return await error_response(kind, state.as_http_error(error))(scope, receive, send)

        if config.log_prompts:
            _log.info("%s %s", scope["request_id"], brief(dialect.request.prompts))
        with state.admission.holding(ticket):
            answering = self._answer(dialect, ticket, scope, receive, send)
            tasks = [asyncio.create_task(answering), asyncio.create_task(_hang_up(receive))]
            try:
                while True:
                    sends = ticket.sends if dialect.request.stream and not ticket.load else None
                    done, _ = await asyncio.wait(tasks, timeout=STALL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                    if done or sends == ticket.sends:
                        break
            finally:
                for task in tasks:
                    task.cancel()

    async def _answer(self, dialect: Dialect, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_begun = dialect.request, False
        results: dict[int, RequestOutput] = {}
        unfinished, ending = 0, "abort"
        try:
            keywords = {
                "chat": request.chat_style is not None,
                "stream": request.stream,
                "priority": dialect.priority,
                **request.settings,
                **(request.chat_style or {}),
            }
            with await self._state.llm.submit(request.prompts, **keywords) as call:
                ticket.call, unfinished = call, len(request.prompts)
                if request.stream:
                    media = b"text/event-stream" if dialect.uses_events else b"application/jsonlines"
                    headers = [(b"content-type", media), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    has_begun = True
                async for index, delta in call:
                    is_large = _is_large(delta, is_first=index not in results)
                    results[index] = so_far = _joined(results.get(index), delta) if request.stream else delta
                    if delta.finished:
                        unfinished -= 1
                        self._state.metrics.finish(so_far)
                    if request.stream:
                        frames = map(dialect.frame, dialect.chunks(index, delta, so_far))
                        data = await asyncio.to_thread(b"".join, frames) if is_large else b"".join(frames)
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                        ticket.sends += 1
            ordered = [results[index] for index in range(len(request.prompts))]
            if request.stream:
                await send({"type": "http.response.body", "body": dialect.closing(ordered)})
            else:
                response = await asyncio.to_thread(lambda: json_response(dialect.reply(ordered)))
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


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _is_large(delta: RequestOutput, *, is_first: bool) -> bool:
    """Whether writing it out would hold up the event loop."""
    return (is_first and delta.prompt_logprobs is not None) or len(delta.outputs[0].token_ids) > _LARGE_DELTA_TOKENS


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
