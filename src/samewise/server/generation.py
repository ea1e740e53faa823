"""Serves one request for text, in any dialect, from its first byte to its last."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from samewise.errors import InputError, brief
from samewise.outputs import RequestOutput
from samewise.server.bodies import as_http_error, error_response, json_response, read_body
from samewise.server.config import Config
from samewise.server.dialect import Ask, Dialect, Fields, HttpError, Json, Site
from samewise.server.metrics import Metrics

_log = logging.getLogger("samewise.server")

_RETRY_SECONDS = 1


class Admission:
    """Counts the prompts that are running or waiting."""

    def __init__(self, limit: int) -> None:
        self.limit, self.prompts = limit, 0


class Generation:
    """A route, as an ASGI app. `choose` may pick another dialect once it has seen the body."""

    def __init__(
        self,
        site: Site,
        admission: Admission,
        metrics: Metrics,
        dialect: type[Dialect],
        choose: Callable[[Json], type[Dialect] | None] = lambda body: None,
    ) -> None:
        self._site, self._admission, self._metrics, self._dialect, self._choose = (
            site,
            admission,
            metrics,
            dialect,
            choose,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        site, admission, kind = self._site, self._admission, self._dialect
        try:
            # LMI calls a lone model "model".
            if (name := scope["path_params"].get("model")) != "model":
                site.check_name(name)
            body = await read_body(Request(scope, receive), site.config.max_body_bytes)
            kind = self._choose(body) or kind
            dialect = kind(site, Fields(body), scope["request_id"])
            _check_limits(dialect.ask, site.config)
            if admission.prompts + (count := len(dialect.ask.prompts)) > admission.limit:
                message = f"The queue is full, at {admission.limit} prompts. Try again shortly."
                raise HttpError(kind.overloaded_status, message, retry_after=_RETRY_SECONDS)
        except Exception as error:
            return await error_response(kind, as_http_error(site, error))(scope, receive, send)

        if site.config.log_prompts:
            _log.info("%s %s", scope["request_id"], brief(dialect.ask.prompts))
        admission.prompts += count
        answering, leaving = (
            asyncio.create_task(self._answer(dialect, scope, receive, send)),
            asyncio.create_task(_hang_up(receive)),
        )
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            admission.prompts -= count
            answering.cancel()
            leaving.cancel()

    async def _answer(self, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        ask, has_begun = dialect.ask, False
        results: dict[int, RequestOutput] = {}
        unfinished, ending = 0, "abort"
        try:
            with await self._site.llm.submit(ask.prompts, chat=ask.chat, stream=ask.stream, **ask.settings) as call:
                unfinished = len(ask.prompts)
                if ask.stream:
                    media = b"text/event-stream" if dialect.uses_events else b"application/jsonlines"
                    headers = [(b"content-type", media), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    has_begun = True
                async for index, piece in call:
                    results[index] = _joined(results.get(index), piece) if ask.stream else piece
                    if piece.finished:
                        unfinished -= 1
                        self._metrics.finish(results[index])
                    if ask.stream:
                        data = b"".join(map(dialect.frame, dialect.chunks(index, piece, results[index])))
                        await send({"type": "http.response.body", "body": data, "more_body": True})
            ordered = [results[index] for index in range(len(ask.prompts))]
            if ask.stream:
                await send({"type": "http.response.body", "body": dialect.closing(ordered)})
            else:
                await json_response(dialect.reply(ordered))(scope, receive, send)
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


def _joined(before: RequestOutput | None, piece: RequestOutput) -> RequestOutput:
    """Without logprobs, which a stream has sent already."""
    outputs = {output.index: output for output in (before.outputs if before else ())}
    for new in piece.outputs:
        old = outputs.get(new.index)
        outputs[new.index] = (
            replace(new, text=old.text + new.text, token_ids=old.token_ids + new.token_ids, logprobs=None)
            if old
            else new
        )
    return replace(piece, outputs=list(outputs.values()))


def _check_limits(ask: Ask, config: Config) -> None:
    settings = ask.settings
    sequences = max(settings.get("n", 1), settings.get("best_of", 1))
    for what, value, limit, flag in (
        ("The number of prompts", len(ask.prompts), min(config.max_prompts, config.max_queue), "max-prompts"),
        ("n or best_of", sequences, config.max_n, "max-n"),
        (
            "The number of beams",
            max(settings.get("num_beams", 1), sequences if settings.get("use_beam_search") else 1),
            config.max_beams,
            "max-beams",
        ),
        ("logprobs", settings.get("logprobs", 0), config.max_logprobs, "max-logprobs"),
        ("prompt_logprobs", settings.get("prompt_logprobs", 0), config.max_logprobs, "max-logprobs"),
    ):
        if not 0 <= value <= limit:
            raise InputError(f"{what} is {value}, and this server's limit is {limit} (--{flag}).")
