"""Serves one request for text, in any dialect, from its first byte to its last."""

import asyncio
import logging
from collections.abc import Callable
from copy import copy

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from samewise.errors import brief
from samewise.outputs import CompletionOutput, RequestOutput
from samewise.server.admission import Admission, Ticket
from samewise.server.bodies import as_http_error, error_response, json_response, read_body
from samewise.server.dialect import Dialect, Fields, Json, Site
from samewise.server.metrics import Metrics

_log = logging.getLogger("samewise.server")

STALL_SECONDS = 60.0
"""How long a client may read nothing of a finished stream."""
_LARGE_PIECE_TOKENS = 16


class Generation:
    """A route, as an ASGI app. With `choose` it is LMI's, and may pick another dialect once it has seen the body."""

    def __init__(
        self,
        site: Site,
        admission: Admission,
        metrics: Metrics,
        dialect: type[Dialect],
        choose: Callable[[Json], type[Dialect]] | None = None,
    ) -> None:
        self._site, self._admission, self._metrics = site, admission, metrics
        self._dialect, self._choose = dialect, choose

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        site, config, kind = self._site, self._site.config, self._dialect
        try:
            # LMI calls a lone model "model".
            if (name := scope["path_params"].get("model")) != "model":
                site.check_name(name)
            body = await read_body(Request(scope, receive), config.max_body_bytes)
            kind = self._choose(body) if self._choose else kind
            dialect = kind(site, Fields(body), scope["request_id"])
            dialect.uses_events = not self._choose or config.tgi_compat or config.output_formatter == "sse"
            ticket = self._admission.check(dialect)
        except Exception as error:
            return await error_response(kind, as_http_error(site, error))(scope, receive, send)

        if config.log_prompts:
            _log.info("%s %s", scope["request_id"], brief(dialect.ask.prompts))
        with self._admission.holding(ticket):
            tasks = list(
                map(asyncio.create_task, (self._answer(dialect, ticket, scope, receive, send), _hang_up(receive)))
            )
            try:
                while True:
                    sends = ticket.sends if dialect.ask.stream and not ticket.load else None
                    done, _ = await asyncio.wait(tasks, timeout=STALL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                    if done or sends == ticket.sends:
                        break
            finally:
                for task in tasks:
                    task.cancel()

    async def _answer(self, dialect: Dialect, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        ask, has_begun = dialect.ask, False
        results: dict[int, RequestOutput] = {}
        unfinished, ending = 0, "abort"
        try:
            with await self._site.llm.submit(ask.prompts, chat=ask.chat, stream=ask.stream, **ask.settings) as call:
                ticket.call, unfinished = call, len(ask.prompts)
                if ask.stream:
                    media = b"text/event-stream" if dialect.uses_events else b"application/jsonlines"
                    headers = [(b"content-type", media), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    has_begun = True
                async for index, piece in call:
                    is_large = _is_large(piece, is_first=index not in results)
                    results[index] = so_far = _joined(results.get(index), piece) if ask.stream else piece
                    if piece.finished:
                        unfinished -= 1
                        self._metrics.finish(so_far)
                    if ask.stream:
                        frames = map(dialect.frame, dialect.chunks(index, piece, so_far))
                        data = await asyncio.to_thread(b"".join, frames) if is_large else b"".join(frames)
                        await send({"type": "http.response.body", "body": data, "more_body": True})
                        ticket.sends += 1
            ordered = [results[index] for index in range(len(ask.prompts))]
            if ask.stream:
                await send({"type": "http.response.body", "body": dialect.closing(ordered)})
            else:
                response = await asyncio.to_thread(lambda: json_response(dialect.reply(ordered)))
                await response(scope, receive, send)
        except Exception as cause:
            error, ending = as_http_error(self._site, cause), "error"
            if has_begun:
                data = dialect.frame(dialect.late_error(error.status, str(error))) + dialect.closing([])
                await send({"type": "http.response.body", "body": data})
            else:
                await error_response(type(dialect), error)(scope, receive, send)
        finally:
            self._metrics.drop(unfinished, ending)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _is_large(piece: RequestOutput, *, is_first: bool) -> bool:
    """Whether writing it out would hold up the event loop."""
    return (is_first and piece.prompt_logprobs is not None) or len(piece.outputs[0].token_ids) > _LARGE_PIECE_TOKENS


def _joined(before: RequestOutput | None, piece: RequestOutput) -> RequestOutput:
    """Takes over `before`. Without logprobs, which a stream has sent already."""
    so_far = copy(piece) if before is None or piece.finished else before
    outputs = {output.index: output for output in (before.outputs if before else ())}
    for new in piece.outputs:
        whole = outputs.get(new.index) or outputs.setdefault(new.index, CompletionOutput(new.index, "", []))
        whole.text += new.text
        whole.token_ids += new.token_ids
        whole.finish_reason, whole.stop_reason, whole.score = new.finish_reason, new.stop_reason, new.score
    so_far.outputs = list(outputs.values())
    return so_far
